"""The reference makes an update again, from the candidate's gradients, weights and optimizer state."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from ..base import compat, devices
from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dense, dtype_name, is_real, on_cpu, overwrite, random_like
from ..protocol.formats import FORMATS, Precision, narrowest
from ..protocol.keys import Key
from ..protocol.measurements import UpdateRow
from ..protocol.messages import ReplayUpdate, UpdateReplayed
from ..step.workload import joined, load_into, state_key
from .allowance import Change, Roundings
from .optimizers import copy_of, weights_of
from .trainer import Trainer
from .update_record import BEFORE, CLIPPED, GRADIENT, STATE_AFTER, STATE_BEFORE, class_of, update_key
from .update_script import save_update

# An element that is sensitive to round-off must be moved far enough by one of these, among millions.
_JITTER_PAIRS = 6
_WIDE_JITTER, _NARROW_JITTER = 16.0, 3.0  # units
_FEWEST_WRITES = 2  # another kernel for the same formula may decay a weight in a step of its own
_CLIPPING_ROUNDINGS = 4  # each tensor's norm, their norm, the factor, and the product
_ORDER_MARGIN = 1.5  # over the error of adding a norm's squares one by one

Disturb = Callable[[torch.Tensor], torch.Tensor]


class UpdateReplay:
    def __init__(self, trainer: Trainer, request: ReplayUpdate) -> None:
        self._trainer, self._request = trainer, request
        self._recording = recording = Recording(request.folder)
        self._header = recording.update_header
        self._names = [name for name in trainer.weights if update_key(name, BEFORE) in recording.entries]
        # Another optimizer may mean something else by the same names, so it keeps its own state.
        self._shares_state = class_of(trainer.optimizer).name == self._header.optimizer.name
        self._given = CLIPPED if any(key.role == CLIPPED for key in recording.entries) else GRADIENT
        self._ops = _OpNotes()
        self.reply = UpdateReplayed(self._header, shares_state=self._shares_state)

    def run(self) -> None:
        """It leaves the optimizer's own state, and the schedule, one step further."""
        trainer, reply = self._trainer, self.reply
        self._load(trainer, GRADIENT)
        if not self._header.is_skipped and trainer.prepare_gradients():
            clipped = dict(self._clipped_gradients()) if self._given == CLIPPED else {}
            reply.rows = [self._row(key, change) for key, change in clipped.items()]
            if clipped:
                self._load(trainer, CLIPPED)
            self._replay_step(reply)
        trainer.advance_schedule()

    def _replay_step(self, reply: UpdateReplayed) -> None:
        trainer = self._trainer
        self._unstepped = copy_of(trainer.optimizer, {id(w): w for w in weights_of(trainer.optimizer)})
        device = devices.of(weights_of(trainer.optimizer)[0].device)
        random_state = device.random_state()
        with compat.handling_ops([self._ops]):
            trainer.optimizer.step()
        reply.draws = device.random_state() != random_state
        if not self._header.complete:  # the candidate raised, and all that was asked is whether we do
            return
        rows, suspects = {}, {}
        for key, change, lost in self._changes():
            rows[key] = replace(self._row(key, change), lost=lost)
            if change.beyond or rows[key].statistics.non_finite:
                suspects[key] = change
        self._allow_for_conditioning(suspects)
        rounded = self._with_each_op_rounded(suspects)
        for key, change in suspects.items():
            rows[key] = replace(self._row(key, change), lost=rows[key].lost, comes_of_rounding=key in rounded)
        reply.rows += rows.values()
        dtypes = {self._recording.entries[state_key(name)]["dtype"] for name in self._names}
        is_own_choice = narrowest(self._own_dtype, *dtypes, self._ops.narrowest) not in (
            self._own_dtype,
            *dtypes,
        )
        reply.computes_in = self._ops.narrowest if is_own_choice else None
        wrong = [key for key, row in rows.items() if row.beyond or row.statistics.non_finite]
        if wrong and self._request.data_path:
            reply.script = save_update(
                self._recording, self._given, wrong[0], suspects[wrong[0]], self._request.data_path
            )

    def _load(self, trainer: Trainer, role: str, disturb: Disturb = lambda values: values) -> None:
        for name, parts in trainer.weights.items():
            before, gradient = (self._recording.get(update_key(name, each)) for each in (BEFORE, role))
            if before is not None:
                load_into(name, parts, disturb(before))
            gradients = [torch.zeros_like(part.data) for part in parts]
            if gradient is not None:
                load_into(name, gradients, disturb(gradient))
            sparse_dims = self._recording.entries.get(update_key(name, role), {}).get("sparse_dims")
            for part, own in zip(parts, gradients):
                part.grad = None if gradient is None else own.to_sparse(sparse_dims) if sparse_dims else own
            for slot, own in trainer.state_of(name).items():
                theirs = (
                    self._recording.get(update_key(name, STATE_BEFORE, slot)) if self._shares_state else None
                )
                values = dense(own) if theirs is None or theirs.shape != dense(own).shape else theirs
                overwrite(own, disturb(values) if own.dim() and is_real(values) else values)

    def _clipped_gradients(self) -> Iterator[tuple[Key, Change]]:
        keys = [key for key in self._recording.entries if key.role == CLIPPED and key.module in self._names]
        of_norm = self._error_of_plainest_norm() if self._trainer.clip_grad_norm else 0.0
        for key in keys:
            stored, parts = self._recording[key], self._trainer.weights[key.module]
            true = _values(joined(key.module, [dense(part.grad) for part in parts if part.grad is not None]))
            precision = self._precision(stored, parts[0])
            roundings = Roundings(
                precision, 2, _CLIPPING_ROUNDINGS * precision.unit + _ORDER_MARGIN * of_norm
            )
            yield key, Change(stored, true.view(stored.shape), None, roundings)

    def _error_of_plainest_norm(self) -> float:
        """torch's CPU kernels come near it: a long sum of squares loses its smallest terms."""
        lost = total = 0.0
        for key in (key for key in self._recording.entries if key.role == GRADIENT):
            stored = self._recording[key]
            squares = (stored.double() / (self._trainer.loss_scale or 1)).reshape(-1).numpy() ** 2
            is_wide = {dtype_name(stored), self._own_dtype} == {"float64"}
            with np.errstate(all="ignore"):
                plain = np.cumsum(squares, dtype=np.float64 if is_wide else np.float32)[-1:].sum()
            lost, total = lost + abs(float(plain) - squares.sum()), total + squares.sum()
        return float(lost / total / 2) if 0 < total < math.inf and lost < math.inf else 0.0

    @property
    def _own_dtype(self) -> str:
        return dtype_name(dense(weights_of(self._trainer.optimizer)[0]))

    def _precision(self, stored: torch.Tensor, own: torch.Tensor) -> Precision:
        return Precision.of(narrowest(dtype_name(stored), dtype_name(dense(own)), self._ops.narrowest))

    def _changes(self) -> Iterator[tuple[Key, Change, int]]:
        """Each weight, with how many of its elements lost their update, and then its state."""
        recording = self._recording
        slots = {
            name: list(keys)
            for name, keys in itertools.groupby(
                (key for key in recording.entries if key.role == STATE_AFTER), lambda key: key.module
            )
        }
        for name in self._names:
            weight, stored = self._trainer.weights[name][0], recording[state_key(name)]
            if not stored.numel():
                continue
            precision = self._precision(stored, weight)
            sides = 2 if FORMATS[dtype_name(dense(weight))].unit >= FORMATS[dtype_name(stored)].unit else 1
            # Each write but the last is a product with a constant, which is rounded too.
            writes = max(self._ops.writes[weight.data_ptr()], _FEWEST_WRITES)
            factor = precision.accumulator_unit * _longest_memory(
                recording.entries[update_key(name, BEFORE)]["settings"]
            )
            roundings = Roundings(precision, sides * (2 * writes - 1), factor)
            true = self._result(self._trainer, state_key(name))
            change = Change(stored, true, recording[update_key(name, BEFORE)], roundings)
            keepers = [
                key
                for key in slots.get(name, ())
                if change.is_kept_in(recording[key], recording.get(key._replace(role=STATE_BEFORE)))
            ]
            yield state_key(name), change, 0 if keepers else int(change.lost().sum())
            own = self._trainer.state_of(name) if self._shares_state else {}
            for key in (key for key in slots.get(name, ()) if key.name in own and key not in keepers):
                stored = recording[key]
                if is_real(stored) and stored.numel() and stored.shape == dense(own[key.name]).shape:
                    true = self._result(self._trainer, key)
                    yield (
                        key,
                        Change(
                            stored, true, None, replace(roundings, precision=self._precision(stored, weight))
                        ),
                        0,
                    )

    def _result(self, trainer: Trainer, key: Key) -> torch.Tensor:
        if key.role == STATE_AFTER:
            return _values(trainer.state_of(key.module)[key.name])
        whole = joined(key.name, trainer.weights[key.name])
        return _values(whole).view(self._recording.entries[key]["shape"])

    def _again(self, disturb: Disturb = lambda values: values) -> Trainer:
        """As the trainer was before its step. It moves the same weights, which the next step loads anew."""
        optimizer = copy_of(self._unstepped, {id(w): w for w in weights_of(self._unstepped)})
        trainer = replace(self._trainer, optimizer=optimizer)
        self._load(trainer, self._given, disturb)
        return trainer

    def _allow_for_conditioning(self, suspects: dict[Key, Change]) -> None:
        """Where terms cancel, or a sign is taken near zero, the operands' last digits matter."""
        dtypes = [
            self._recording.entries[key]["dtype"] for key in suspects if self._recording.entries[key]["shape"]
        ]
        precision = Precision.of(narrowest(self._own_dtype, self._ops.narrowest, *dtypes))
        size = (_NARROW_JITTER if precision.is_narrow else _WIDE_JITTER) * precision.unit
        for seed, sign in itertools.product(range(_JITTER_PAIRS), (1, -1)):
            waiting = {key: change for key, change in suspects.items() if change.beyond}
            if not waiting:
                return
            trainer = self._again(_jitter(sign * size, seed))
            starts = {key: self._result(trainer, key) for key in waiting if key.role != STATE_AFTER}
            trainer.optimizer.step()
            for key, change in waiting.items():
                change.allow_for(self._result(trainer, key) - starts.get(key, 0))

    def _with_each_op_rounded(self, suspects: dict[Key, Change]) -> list[Key]:
        """Those that come again if each op's result is rounded, as where float16 loses Adam's epsilon."""
        narrow = [key for key in suspects if self._recording.entries[key]["dtype"] == "float16"]
        if not narrow or not compat.CAN_WATCH_OPS:
            return []

        def round_result(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
            result = proceed(op, args, kwargs)
            for output in filter(is_real, () if compat.op_moves_no_data(op) else compat.op_results(result)):
                overwrite(output, output.half())
            return result

        trainer = self._again()
        with compat.handling_ops([round_result]):
            trainer.optimizer.step()
        return [key for key in narrow if suspects[key].is_near(self._result(trainer, key))]

    def _row(self, key: Key, change: Change) -> UpdateRow:
        stored, is_weight = self._recording[key], key.role not in (CLIPPED, STATE_AFTER)
        error, allowance = change.worst()
        statistics = measure(stored, change.true, dtype_name(stored), self._request.closeness)
        return UpdateRow(
            weight=key.name if is_weight else key.module,
            role="update" if is_weight else "clipped_grad" if key.role == CLIPPED else "optimizer_state",
            slot="" if is_weight else key.name,
            shape=list(stored.shape),
            dtype=dtype_name(stored),
            statistics=statistics,
            error=error,
            allowance=allowance,
            beyond=change.beyond,
            visible=change.smallest_visible_fault(),
            moving=int((change.change != 0).sum()) if is_weight else 0,
            pattern=change.pattern() if change.beyond or statistics.non_finite else None,
        )


class _OpNotes:
    """An op handler. It counts the writes to each tensor, and finds the narrowest dtype in use."""

    def __init__(self) -> None:
        self.writes: Counter[int] = Counter()
        self.narrowest = "float64"

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = proceed(op, args, kwargs)
        for output in filter(is_real, compat.op_results(result)):
            self.writes[output.data_ptr()] += bool(compat.op_writes(op))
            # torch counts steps in float32, whatever the weights have.
            if output.dim() and dtype_name(output) in FORMATS:
                self.narrowest = narrowest(self.narrowest, dtype_name(output))
        return result


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return on_cpu(tensor).double().clone().contiguous()


def _jitter(size: float, seed: int) -> Disturb:
    generator = np.random.RandomState(seed)
    return lambda values: values.double() * (1 + random_like(values, generator).double() * size)


def _longest_memory(settings: dict[str, Any]) -> float:
    """1 / (1 - beta), for the rate nearest 1. Rounding beta makes 1 - beta wrong by so many units."""
    numbers = [n for value in settings.values() for n in (value if isinstance(value, list) else [value])]
    return max((1 / (1 - n) for n in numbers if isinstance(n, float) and 0 < n < 1), default=1.0)
