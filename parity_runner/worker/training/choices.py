"""The decompositions inside an optimizer's step, and the sorts that order their vectors.

The candidate's are recorded. The reference goes on from each one that is right to within round-off, so that
the update and the state are judged from the same choice.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import torch

from ..algebra.cutoffs import WITH_CUTOFF, with_cutoff_of
from ..algebra.decomposition import DECOMPOSITIONS, Decomposition, Theirs, distance, round_off_of
from ..algebra.stored import Stored, find_stored, has_stored
from ..base import compat
from ..base.recording import Recording, Writer
from ..base.tensors import dtype_name, on_cpu, overwrite
from ..protocol import thresholds
from ..protocol.formats import Precision, narrowest
from ..protocol.keys import ROOT, Key

_OPS = (*DECOMPOSITIONS, "sort", "sort.stable")


class _Counting:
    """An op handler that numbers the ops with a choice, and passes the others on."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        found = Decomposition.of_op(proceed, op, args, kwargs) if compat.op_family(op) in _OPS else None
        if found is None or not found.has_values:
            return proceed(op, args, kwargs)
        self._counts[found.family] += 1
        self._run(Key(ROOT, 0, "decision", f"{found.family}#{self._counts[found.family]}"), found)
        return found.returned

    def _run(self, key: Key, op: Decomposition) -> None:
        raise NotImplementedError


class SeenChoices(_Counting):
    """The candidate's. Its other ops are not watched, so that it keeps its fused and compiled kernels."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[Key, torch.Tensor] = {}

    def watching(self) -> ContextManager[None]:
        return compat.interposed(_OPS, self)

    def _run(self, key: Key, op: Decomposition) -> None:
        self._tensors[key.decomposed] = on_cpu(op.operand).clone()
        op.run()
        self._tensors.update({key.factor(i): on_cpu(result).clone() for i, result in enumerate(op.results)})

    def write(self, writer: Writer) -> None:
        for key, tensor in self._tensors.items():
            writer.add(key, tensor)


class _Taken(NamedTuple):
    operand: torch.Tensor
    results: Theirs
    error: float | None  # of the candidate's operand: None if it is round-off, and 0 if none was found


class FollowedChoices(_Counting):
    """The reference's."""

    def __init__(self, recording: Recording, dtype: str) -> None:
        """`dtype` is the narrowest of the candidate's weights."""
        super().__init__()
        self._recording, self._dtype = recording, dtype
        self.taken: dict[Key, _Taken] = {}
        self.unseen: set[Key] = set()  # the decompositions of a kind that the candidate was not seen to make
        self.has_cutoff = False

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return super().__call__(proceed, op, *self.with_cutoff(op, args, kwargs))

    def with_cutoff(self, op: Any, args: Sequence[Any], kwargs: Any) -> tuple[Sequence[Any], Any]:
        if compat.op_family(op) not in WITH_CUTOFF or self._dtype == "float64":
            return args, kwargs
        self.has_cutoff = True
        return with_cutoff_of("float32", op, args, kwargs)

    def _run(self, key: Key, op: Decomposition) -> None:
        operand, stored = on_cpu(op.operand).clone(), find_stored(self._recording, key, op)
        is_same = stored is not None and stored.distance <= self._round_off_before(op, stored)
        if stored and is_same and op.family == "sort":
            op.run()
            _take_order(op, stored)
        elif stored and is_same:
            op.run(stored.operand)
            _take_if_right(op, stored)
        else:
            op.run()
            if stored:
                op.match(stored.results)
            elif op.family != "sort" and not has_stored(self._recording, key):
                self.unseen.add(key)
        error = None if is_same else stored.distance if stored else 0.0
        self.taken[key] = _Taken(operand, [on_cpu(result).clone() for result in op.results], error)

    def _round_off_before(self, op: Decomposition, stored: Stored) -> float:
        """How far the optimizer's earlier ops may have moved the operand."""
        precision = Precision.of(narrowest(self._dtype, dtype_name(stored.operand)))
        if precision.is_narrow:
            return thresholds.NARROW_CHANGE * precision.unit
        return round_off_of(op.operand, precision.dtype)


class RepeatedChoices(_Counting):
    """For a trial of the update, which must show round-off's effect and not that of choosing again."""

    def __init__(self, first: FollowedChoices, otherwise: int | None = None) -> None:
        """With `otherwise`, the choices that the candidate was not seen to make are made in another way."""
        super().__init__()
        self._first, self._otherwise = first, otherwise

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return super().__call__(proceed, op, *self._first.with_cutoff(op, args, kwargs))

    def _run(self, key: Key, op: Decomposition) -> None:
        op.run()
        taken = self._first.taken.get(key)
        if taken is None or taken.operand.shape != on_cpu(op.operand).shape:
            return
        # If the candidate's operand is as far off as this trial's, its results may be so too.
        if taken.error is not None and taken.error <= thresholds.MARGIN * distance(taken.operand, op.operand):
            op.match(taken.results)
        elif op.family == "sort":
            _reorder(op, taken.results[1])
        else:
            for _, earlier, own in op.pairs_with(taken.results):
                overwrite(own, earlier)
        if self._otherwise is not None and key in self._first.unseen:
            op.choose_otherwise(self._otherwise)


def _take_if_right(op: Decomposition, stored: Stored) -> None:
    """Results that are not taken leave their error in the update."""
    pairs = op.pairs_with(stored.results)
    if op.move_to_nearest(stored.results) and pairs:
        limit = round_off_of(op.operand, dtype_name(pairs[0][1]))
        if all(distance(theirs, own) <= limit for _, theirs, own in pairs):
            for _, theirs, own in pairs:
                overwrite(own, theirs)


def _take_order(op: Decomposition, stored: Stored) -> None:
    """Take the candidate's order if it sorts the candidate's operand. Values near zero tie in any order."""
    order, dim = stored.results[1], op.options.get("dim", -1)
    if order is None or not torch.equal(order.sort(dim)[0], on_cpu(op.results[1]).sort(dim)[0]):
        return
    wanted = stored.operand.sort(dim, op.options.get("descending", False))[0]
    if torch.equal(stored.operand.gather(dim, order), wanted):
        _reorder(op, order)


def _reorder(op: Decomposition, order: Any) -> None:
    overwrite(op.results[0], on_cpu(op.operand).gather(op.options.get("dim", -1), order))
    overwrite(op.results[1], order)
