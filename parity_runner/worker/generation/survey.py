"""A plain pass for each prompt, beside the steps of decoding, and the recording that it writes of those."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import torch

from ..arithmetic.unquantized import Unquantized
from ..base import compat
from ..base.recording import Writer
from ..base.tensors import is_inexact, is_strided, on_cpu, overwrite
from ..observe.calls import Call
from ..observe.observer import Listener
from ..pairing.flow import Flow
from ..passes.merged_calls import merged_record
from ..passes.replayer import recorded_epsilon_dtype
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import ROOT, ROUNDS_TO_INTEGERS, CallId, Key
from ..protocol.records import Failure
from ..protocol.tokens import Continuation
from ..step.failure import failure_of
from ..step.scoring import MASK, prompts_in, rows_in
from ..step.step import Stepper
from .joins import Joined, Place, joins
from .pieces import SCORES, Pieces


@dataclass(eq=False)
class Row:
    """One tensor of a plain pass that the steps have too."""

    key: Key
    owner: CallId
    continuation: int  # its place in the header's list
    distance: float  # relative, at the token where it is largest
    token: int  # the first at which its error stands out
    integers: list[int]  # as in `Slip`
    is_float: bool
    is_by_prompt: bool  # it has a dimension for the batch, so its shape did not fit by chance
    node: int | None = None  # in the `Flow`
    is_table: bool = False  # as in `Node`
    is_taken: bool = False


class Survey(Listener):
    """The passes go on from the steps' values wherever `takes` says so, and from their own elsewhere."""

    wants_gradients = False

    def __init__(self, pieces: Pieces, takes: Callable[[Row], bool]) -> None:
        self.pieces, self._takes = pieces, takes

    def run(self, stepper: Stepper, into: str | None = None, with_scores: bool = False) -> Failure | None:
        prompts = prompts_in(stepper.placed.model, *stepper.placed.batch[:2])
        self._unit = FORMATS[
            self.pieces.call(CallId(ROOT, 0)).autocast or self.pieces.header.dtype or "float32"
        ].unit
        self.places = [self._place_of(prompts, row) for row in range(len(self.pieces.header.continuations))]
        for each in stepper.ways_to_follow(self.pieces):
            with contextlib.ExitStack() as stack:
                limit = stepper.placed.job.max_trace_gb
                self._writer = stack.enter_context(Writer(into, limit)) if into else None
                following = replace(each, announce=self._begin_pass)
                failure = failure_of(following, lambda: self._run(following, with_scores))  # noqa: B023
            if not failure:
                break
        return failure

    def _place_of(self, prompts: dict[str, Any], row: int) -> Place:
        own, chosen = self.pieces.header.continuations[row], self.pieces.decoded.chosen
        mask = prompts[MASK][own.prompt] if "input_ids" in prompts else torch.zeros(0)
        rows = {rows_in(prompts): own.prompt, len(chosen): row}
        return Place(rows, len(mask), mask.nonzero().view(-1), len(own.tokens), len(chosen[0]))

    def _run(self, stepper: Stepper, with_scores: bool) -> None:
        self.flow, self._continuation = Flow(), -1
        self.rows: list[Row] = []
        self._counts: Counter[str] = Counter()
        self._ordinals: dict[CallId, int] = {}  # among the calls of its module in its own pass
        self._taken: set[Key] = set()
        self._undecided: set[CallId] = set()  # the calls with a decision that the steps' is not known for
        observer = stepper.observer(self, ())
        handlers: list[compat.OpHandler] = [self.flow, *[Unquantized()] * self.pieces.decoded.is_unquantized]
        results = stepper.run_step(observer, handlers=handlers, with_state=False)
        self.calls = {call.id: call for call in observer.calls}
        self.true_scores = on_cpu(results.tensors[SCORES])
        self.scores = self.rows_of_scores(self.pieces)
        if self._writer:
            self._finish(self._writer, with_scores)

    def rows_of_scores(self, pieces: Pieces) -> list[Row]:
        """One for each prompt."""
        counts = [place.tokens for place in self.places]
        sides = zip(pieces[SCORES].split(counts), self.true_scores.split(counts))
        return [
            self._row_of(SCORES, CallId(ROOT, 0), number, Joined(theirs, 0), ours)
            for number, (theirs, ours) in enumerate(sides)
        ]

    def _begin_pass(self, continuation: Continuation) -> None:
        self._continuation += 1
        self._counts.clear()

    def watches(self, call: CallId) -> bool:
        return call.module in self.pieces.modules

    def started(self, call: Call) -> None:
        self._ordinals[call.id] = self._counts[call.id.module]
        self._counts[call.id.module] += 1

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self.pieces, call)

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key.role == "buffer" or isinstance(tensor, torch.nn.Parameter):
            return
        self.flow.cross(key, tensor, owner.id, seen_as)
        if key.module != ROOT and not self._passes_on(key, seen_as):
            self._anchor(key, tensor, owner.id)
        if key.role == "input" and key not in self._taken and self._writer:
            self._writer.add(key, tensor, is_own=True)  # an experiment needs all of a call's inputs

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        if not (isinstance(tensor, torch.nn.Parameter) or self._passes_on(key, seen_as) or seen_as):
            self._anchor(key, tensor, owner.id)
        if key not in self._taken and not isinstance(tensor, torch.nn.Parameter):
            self._undecided.add(owner.id)

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:
        found = self._nearest(key, indices, owner.id)
        if found is None:
            self._undecided.add(owner.id)
            return None
        self._keep(key, found[1])  # whoever takes them checks that they are as good
        return found[1].to(indices.device)

    def _of_first_step(self, key: Key) -> Key:
        return key._replace(number=self._ordinals[key.call])

    def _passes_on(self, key: Key, seen_as: Key | None) -> bool:
        """Whether the steps, too, only hand on a tensor that has been taken."""
        if seen_as is None or seen_as not in self._taken:
            return False
        memory = self.pieces.memory_of(self._of_first_step(key))
        if memory and memory != self.pieces.memory_of(self._of_first_step(seen_as)):
            return False
        self._taken.add(key)
        if self._writer:
            self._writer.alias(key, seen_as, requires_grad=False)
        return True

    def _anchor(self, key: Key, tensor: torch.Tensor, owner: CallId) -> None:
        found = self._nearest(key, tensor, owner)
        if found is None:
            return
        row, values = found
        row.node = self.flow.numbers.get(key)
        row.is_table = row.node is not None and self.flow.nodes[row.node].is_table
        row.is_taken = self._takes(row)
        self.rows.append(row)
        if row.is_taken:
            self._keep(key, values)
            if is_strided(tensor):
                overwrite(tensor, values)

    def _keep(self, key: Key, values: torch.Tensor) -> None:
        self._taken.add(key)
        if self._writer:
            self._writer.add(key, values, requires_grad=False)

    def _nearest(self, key: Key, tensor: torch.Tensor, owner: CallId) -> tuple[Row, torch.Tensor] | None:
        truth, stacks = on_cpu(tensor), self.pieces.stacks_of(self._of_first_step(key))
        fits = (
            (self._row_of(key, owner, self._continuation, joined, truth), joined.values)
            for joined in joins(stacks, truth.shape, self.places[self._continuation])
            if joined.values.is_floating_point() == is_inexact(tensor) and truth.numel()
        )
        return min(fits, key=lambda fit: fit[0].distance, default=None)

    def _row_of(self, key: Key, owner: CallId, continuation: int, joined: Joined, truth: torch.Tensor) -> Row:
        theirs, ours = (_by_token(side, joined.axis) for side in (joined.values, truth))
        errors = _errors_in(theirs, ours)
        distance = float(errors.max())
        # Halfway, in digits, between round-off and the worst error.
        stands_out = min(distance, math.sqrt(min(distance, 1.0) * self._unit))
        first = int((errors >= stands_out).nonzero()[0])
        token = (
            1 if joined.axis is None else max(1, first + 1 - len(errors) + self.places[continuation].tokens)
        )
        is_float = truth.is_floating_point()
        wrong = [] if is_float else (theirs[first] != ours[first]).nonzero().view(-1).tolist()[:1]
        integers = [int(side[first, place]) for place in wrong for side in (theirs, ours)]
        is_by_prompt = truth.dim() > 2 and 1 in truth.shape
        return Row(key, owner, continuation, distance, token, integers, is_float, is_by_prompt)

    def _finish(self, writer: Writer, with_scores: bool) -> None:
        if with_scores:
            scores = self.pieces[SCORES]
            if self.pieces.header.dtype == "float64":  # generate() rounds any model's scores to float32
                scores = torch.where(self.true_scores.to(scores.dtype) == scores, self.true_scores, scores)
            writer.add(SCORES._replace(module=ROOT), scores, requires_grad=False)
            writer.alias(SCORES, SCORES._replace(module=ROOT), owner=CallId(ROOT, 0))
        self._write_calls(writer, list(self.calls.values()))
        writer.note(**vars(replace(self.pieces.header, is_aligned=True, is_assembled=True, has_results=True)))

    def _write_calls(self, writer: Writer, calls: Sequence[Call]) -> None:
        """A call whose outputs were not taken is left out, and so counts as part of its caller."""
        kept = {key.call for key in self._taken if key.role == "output"} | {CallId(ROOT, 0)}
        members: dict[CallId, list[CallId]] = defaultdict(list)
        standing_for: dict[CallId, CallId] = {}
        for call in calls:
            standing_for[call.id] = (
                standing_for[call.parent.id] if call.parent and call.id not in kept else call.id
            )
            members[standing_for[call.id]].append(call.id)
        for call in (call for call in calls if call.id in kept):
            record = merged_record([self.pieces.call(each) for each in members[call.id]])
            record.hides_ops |= not self._undecided.isdisjoint(members[call.id])
            if self.pieces.decoded.recomputes and self.pieces.quantizes and not call.is_leaf:
                record.ops.append(ROUNDS_TO_INTEGERS)  # the positions that it mixes were rounded anew
            parent = standing_for[call.parent.id] if call.parent else None
            # With is_leaf=None, a replay does not miss the outputs that were not taken.
            writer.note(**vars(replace(record, call=call.id, parent=parent, is_leaf=None)))


def _by_token(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
    rows = tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)
    return rows.reshape(len(rows), -1)


def _errors_in(theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    """For each row, relative to its own size. Integers are right or wrong."""
    if not ours.is_floating_point():
        return (theirs != ours).any(1).double()
    gaps, sizes = (theirs.double() - ours).norm(dim=1), ours.double().norm(dim=1)
    if not math.isfinite(float(gaps.sum() + sizes.sum())):
        is_same = (theirs == ours) | (theirs.isnan() & ours.isnan())
        gaps = (theirs.double() - ours).masked_fill(is_same, 0).norm(dim=1)
        sizes = ours.double().nan_to_num(0, 0, 0).norm(dim=1)
    errors = gaps / sizes.clamp(min=thresholds.LEAST_SIZE * float(sizes.max()))
    return errors.masked_fill(gaps == 0, 0).nan_to_num(math.inf, math.inf)
