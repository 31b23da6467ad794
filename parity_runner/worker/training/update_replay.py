"""The reference makes an update again, from the candidate's gradients, weights and optimizer state."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

import torch

from ..base import compat, devices
from ..base.statistics import measure
from ..base.tensors import dense, dtype_name, is_real
from ..protocol import thresholds
from ..protocol.formats import FORMATS, Precision, narrowest
from ..protocol.keys import Key
from ..protocol.measurements import UpdateRow
from ..protocol.messages import ReplayUpdate, UpdateReplayed
from .allowance import Change, Roundings
from .choices import FollowedChoices
from .clipping import clipped_gradients
from .masters import rounds_to
from .optimizers import weights_of
from .recorded_update import RecordedUpdate
from .trainer import Trainer
from .update_record import AFTER, BEFORE, CLIPPED, GRADIENT, STATE_BEFORE, update_key
from .update_script import save_update
from .update_trials import UpdateTrials, copier_of


class UpdateReplay:
    def __init__(
        self, trainer: Trainer, request: ReplayUpdate, unstepped: Callable[[], Trainer] | None = None
    ) -> None:
        """`unstepped` makes the trainer anew, if the caller can do that better than a copy would."""
        self._unstepped = unstepped
        self._trainer, self._request, self._ops = trainer, request, _OpNotes()
        self._recorded = RecordedUpdate(request.folder, request.has_gradient)
        self._choices = FollowedChoices(self._recorded, self._recorded.narrowest_dtype)
        self._lost_if_restarted: dict[Key, int] = {}
        shares_state = self._recorded.shares_state_with(trainer)
        self.reply = UpdateReplayed(self._recorded.update_header, shares_state=shares_state)
        self.reply.lone_zeros = self._recorded.lone_zeros

    def run(self) -> None:
        """Make the update and fill in `reply`. This advances the optimizer's state and schedule by a step."""
        trainer, recorded, reply = self._trainer, self._recorded, self.reply
        recorded.load(trainer, GRADIENT)
        if not reply.header.is_skipped and trainer.prepare_gradients():
            if recorded.given == CLIPPED:
                reply.rows += [self._row(key, change) for key, change in clipped_gradients(recorded, trainer)]
                recorded.load(trainer, CLIPPED)
            trials = UpdateTrials(recorded, self._unstepped or copier_of(trainer), self._choices)
            self._step()
            if reply.header.complete:  # if the candidate raised, we only test whether we do too
                self._compare(trials)
        trainer.advance_schedule()

    def _step(self) -> None:
        device = devices.of(weights_of(self._trainer.optimizer)[0].device)
        random_state = device.random_state()
        with compat.handling_ops([self._ops, self._choices]):
            self._trainer.step_as_reference()
        self.reply.draws = device.random_state() != random_state

    def _compare(self, trials: UpdateTrials) -> None:
        recorded, rows, suspects = self._recorded, {}, {}
        for key, change in self._changes():
            rows[key] = self._row(key, change)
            if _is_wrong(rows[key]):
                suspects[key] = change
        asked = {
            self._trainer.dtype,
            *(recorded.entries[key]["dtype"] for key in recorded.keys_by_role[AFTER]),
        }
        coarsest = narrowest(*asked, self._ops.narrowest)
        self.reply.computes_in = None if coarsest in asked else coarsest
        if suspects and not self.reply.draws and trials.comes_out_otherwise(suspects):
            self.reply.keeps_state_outside, suspects = True, {}  # each trial would only show that again
        trials.allow_for_conditioning(suspects)
        rounded = trials.repeated_by_rounding(suspects)
        narrowed = trials.within_float32_constants(suspects, self._memory_of)
        self.reply.unshared_choices = trials.explained_by_choice(suspects)
        for key, change in suspects.items():
            row = rows[key] = self._row(key, change)
            row.comes_of_rounding, row.suits_float32 = key in rounded, key in narrowed
        for key in trials.starting_from_weights([key for key, n in self._lost_if_restarted.items() if n]):
            rows[key].lost = self._lost_if_restarted[key]
        self.reply.rows += rows.values()
        shown = (key for key in suspects if key.module not in recorded.lone_zeros)
        wrong = next((key for key in shown if _is_wrong(rows[key])), None)
        if wrong and self._request.data_path:
            self.reply.script = save_update(recorded, wrong, suspects[wrong], self._request.data_path)

    def _changes(self) -> Iterator[tuple[Key, Change]]:
        """Yield the change of each weight, followed by those of its optimizer state."""
        recorded, trainer = self._recorded, self._trainer
        for key in recorded.keys_by_role[AFTER]:
            stored, before = recorded[key], recorded[key._replace(role=BEFORE)]
            if not stored.numel():
                continue
            roundings = self._roundings_of(key)
            change = Change(stored, recorded.counterpart(trainer, key), before, roundings)
            slots = recorded.state_after[key.module]
            keepers = [slot for slot in slots if self._keeps(slot, key, change)]
            change.is_kept = bool(keepers)
            yield key, change
            own = trainer.state_of(key.module) if self.reply.shares_state else {}
            for slot in (slot for slot in slots if slot.name in own and slot not in keepers):
                state = recorded[slot]
                if is_real(state) and state.numel() and state.shape == dense(own[slot.name]).shape:
                    precision = Precision.of(narrowest(dtype_name(state), roundings.precision.dtype))
                    true = recorded.counterpart(trainer, slot)
                    yield slot, Change(state, true, None, replace(roundings, precision=precision))

    def _keeps(self, slot: Key, key: Key, change: Change) -> bool:
        recorded = self._recorded
        state, earlier = recorded[slot], recorded.get(slot._replace(role=STATE_BEFORE))
        if change.is_kept_in(state, torch.zeros_like(state), earlier):
            self._lost_if_restarted[key] = 0
            return True
        if not change.is_kept_in(state, recorded[key]):
            return False
        # What the master held before is still in it only if the true change started from the master.
        was_master = earlier is not None and rounds_to(earlier, recorded[key._replace(role=BEFORE)])
        self._lost_if_restarted.setdefault(key, int(change.lost().sum()) if was_master else 0)
        return True

    def _roundings_of(self, key: Key) -> Roundings:
        weight, dtype = self._trainer.weights[key.module][0], self._recorded.entries[key]["dtype"]
        own_dtype = dtype_name(dense(weight))
        precision = Precision.of(narrowest(dtype, own_dtype, self._ops.narrowest))
        sides_that_round = 2 if narrowest(own_dtype, dtype) == own_dtype else 1
        # Each write but the last is a product with a constant, which is rounded too.
        stores = 2 * max(self._ops.writes[weight.data_ptr()], thresholds.FEWEST_WRITES) - 1
        factor = precision.accumulator_unit * self._memory_of(key)
        return Roundings(precision, sides_that_round * stores, factor)

    def _memory_of(self, key: Key) -> float:
        return _longest_memory(self._recorded.entries[update_key(key.module, BEFORE)]["settings"])

    def _row(self, key: Key, change: Change) -> UpdateRow:
        return row_of(key, self._recorded[key], change, self._request.closeness)


def row_of(key: Key, stored: torch.Tensor, change: Change, closeness: Sequence[Sequence[float]]) -> UpdateRow:
    error, allowance = change.worst()
    row = UpdateRow(
        weight=key.module,
        role=key.role,
        slot=key.name,
        shape=list(stored.shape),
        dtype=dtype_name(stored),
        statistics=measure(stored, change.true, dtype_name(stored), closeness),
        error=error,
        allowance=allowance,
        visible=change.smallest_visible_fault(),
    )
    if key.role == AFTER:
        row.moving = int((change.change != 0).sum())
        row.lost = 0 if change.is_kept else int(change.lost().sum())
    return replace(row, pattern=change.pattern()) if _is_wrong(row) else row


def _is_wrong(row: UpdateRow) -> bool:
    return row.error > row.allowance or row.statistics.non_finite > 0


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


def _longest_memory(settings: dict[str, Any]) -> float:
    """1 / (1 - beta), for the rate nearest 1. Rounding beta makes 1 - beta wrong by so many units."""
    numbers = [n for value in settings.values() for n in (value if isinstance(value, list) else [value])]
    return max((1 / (1 - n) for n in numbers if isinstance(n, float) and 0 < n < 1), default=1.0)
