"""Counts the loop's steps, switches the tape on for those that need it, and collects their reports."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...judge.updates import UPDATE
from ...worker.base.frames import describe_error
from ...worker.protocol import thresholds
from ...worker.training.optimizers import weights_of
from ..report import Report
from .choice import Choice
from .entry import Entry
from .interception import Interception
from .optimizer_state import KeptState
from .step_check import StepCheck

_SAMPLED_WEIGHTS = 8
_NOTHING_MOVED = "No update moved the weights, so the optimizer was not put to the test. Watch more steps."


class Steps:
    def __init__(
        self,
        model: torch.nn.Module,
        choice: Choice,
        non_finite: bool,
        output_dir: Path | None,
        keys: dict[str, Any],
    ) -> None:
        self.model, self.choice, self.seeks_non_finite = model, choice, non_finite
        self._output_dir, self._keys = output_dir, keys
        self.interception, self.kept_state = Interception(model), KeptState()
        self.reports: dict[int, Report] = {}
        self.number, self.has_ended, self.knows_optimizer = 0, True, choice.has_named_optimizer
        self.check: StepCheck | None = None
        # Calls of a chosen step whose backward pass is yet to come, perhaps after another optimizer's update.
        self.awaited: weakref.WeakKeyDictionary[Entry, StepCheck] = weakref.WeakKeyDictionary()
        self._had_backward = self._had_gradients = False
        self._has_one_optimizer: bool | None = None  # whether one optimizer trains all of the model
        self._weights_sample: list[torch.Tensor] = []
        self._idle: StepCheck | None = None  # step 1's check, if it was chosen by default and moved no weight
        self._by_hand: StepCheck | None = None  # one that ended the search, as no optimizer had stepped

    @property
    def chosen(self) -> StepCheck | None:
        """This step's check if the step was chosen. None if it is unchecked, or checked only for a NaN."""
        return self.check if self.check and self.check.is_chosen else None

    def any_check(self) -> StepCheck:
        if self.check is None:
            self.check = StepCheck(
                self.model, self.number, self.interception.tape, self._output_dir, self._keys
            )
        return self.check

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """A context for checking. An error in it becomes a warning and a gap, and training goes on."""
        try:
            with self.interception.paused(unpatches=True):  # a reproducer pickles the user's classes
                yield
        except Exception as error:
            message = f"watch could not check all of step {self.number:,}.\n{describe_error(error)}"
            warnings.warn(message, stacklevel=1)
            if self.check:
                self.check.findings.gap(message)
                with contextlib.suppress(Exception), self.interception.paused():
                    self.publish(self.check)

    # From one step to the next

    def note_work(self) -> None:
        """The model is about to run with gradients on, which may begin a step."""
        if self.has_ended or (self._had_backward and not self.knows_optimizer and self._was_updated()):
            self._begin()

    def note_backward(self) -> None:
        self._had_backward = True
        if self.chosen:
            with self.own_work():
                self.chosen.path.check_weights(is_the_update=False)  # as they were moved for this pass
                self.chosen.path.follow_weights()
        if not self.knows_optimizer:
            self._weights_sample, self._had_gradients = self._sample_weights(), self._has_gradients()

    def end(self, optimizer: Any) -> None:
        if self._has_one_optimizer is None:
            has_all = set(weights_of(optimizer)).issuperset(self.choice.trained_weights())
            self._has_one_optimizer = self.choice.has_named_optimizer or has_all
        if self.interception.tape.is_thorough:  # the update is not on the tape
            self.interception.tape.forget(weights_of(optimizer))
        by_hand, self._by_hand = self._by_hand, None
        if by_hand and not (by_hand.has_fault or by_hand.has_non_finite):  # that was no update, as in SAM
            self.choice.is_searching, self._idle = True, by_hand
        self.has_ended = self.knows_optimizer = True
        self.set_tape()

    def _begin(self) -> None:
        self._end_by_hand()
        self.number += 1
        self.has_ended, self._had_backward, self.check = False, False, None
        self.choice.note_step()
        if self.choice.includes(self.number):
            with self.own_work():
                self.any_check().is_chosen = True
                if self.choice.is_searching and self.number > 1:
                    self.any_check().defer()
        else:
            self.kept_state.clear()
        self.set_tape()

    def set_tape(self) -> None:
        """Decide how much to record from here on.

        With several optimizers, as in a GAN, a step may use tensors from the steps just before it. So the
        steps that lead up to a chosen one are recorded in full too.
        """
        step = self.number + self.has_ended
        is_thorough = self.choice.includes(step) or bool(self.chosen and not self.has_ended)
        if not (is_thorough or self._has_one_optimizer):
            is_awaited = any(entry.step > step - thresholds.STEPS_KEPT for entry in self.awaited)
            is_near = not self.choice.steps.isdisjoint(range(step, step + thresholds.STEPS_KEPT))
            is_thorough = is_awaited or is_near or bool(self.chosen)
        is_thorough |= bool(self.chosen and self.chosen.path.has_gradients)  # for another optimizer
        if is_thorough or self.seeks_non_finite:
            self.interception.engage(step, is_thorough)
        else:
            self.interception.disengage()

    def _was_updated(self) -> bool:
        """For a loop without an optimizer: whether the weights have moved, or the gradients were cleared."""
        sample = self._sample_weights()
        with self.interception.paused():
            has_moved = not all(map(torch.equal, sample, self._weights_sample))
        return has_moved or (self._had_gradients and not self._has_gradients())

    def _has_gradients(self) -> bool:
        with self.interception.paused():
            return any(p.grad is not None and bool(p.grad.any()) for p in self.model.parameters())

    def _sample_weights(self) -> list[torch.Tensor]:
        with self.interception.paused():
            trained = [
                p for p in self.model.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p)
            ]
            spread = trained[:: len(trained) // _SAMPLED_WEIGHTS + 1] + trained[-_SAMPLED_WEIGHTS:]
            return [p.detach().reshape(-1)[:1024].clone() for p in spread]

    def _end_by_hand(self) -> None:
        """End a step of a loop that updates its weights itself, without an optimizer."""
        check = self.chosen
        if not (check and self._had_backward and not self.knows_optimizer):
            return
        with self.own_work():
            check.of_taken_out(self.interception.tape.calls_taken_out())
            has_moved = check.path.check_weights(is_the_update=True)
            check.path.forget_gradients()
            if self.choice.is_searching:
                self.choice.note_update_by_hand(has_moved)
                if has_moved:
                    check.catch_up()
                    self._drop_idle(but=check)
                    self._by_hand = check
                elif check.step == 1:
                    self._idle = check
            self.publish(check)

    def finish(self) -> None:
        """Complete the reports once the loop is over."""
        if self.number == 1 and not self.knows_optimizer:
            self.choice.is_searching = (
                False  # one step with no optimizer may be meant for its gradients alone
            )
        self._end_by_hand()
        if self.choice.is_searching and self.number == 1 and self._had_backward and not self.has_ended:
            self._idle = self.chosen  # the optimizer never stepped
        if self._idle and not (self._idle.has_fault or self._idle.has_non_finite):
            with self.own_work():
                self._idle.findings.gap(_NOTHING_MOVED, UPDATE)
                self.publish(self._idle)

    def release(self) -> None:
        self.interception.disengage()
        self.kept_state.clear()
        self.awaited.clear()
        self.check = self._idle = self._by_hand = None

    # Reports

    def close_update(self, check: StepCheck, optimizer: Any, is_skipped: bool) -> None:
        has_shown = check.has_moved_weights and not is_skipped
        if self.choice.is_searching:
            if has_shown:
                self._drop_idle(but=check)
            elif check.step == 1 and not self.choice.has_seen_an_update:
                self._idle = check
            if not is_skipped:
                self.choice.note_update(optimizer, has_shown)
        if self.choice.includes(self.number + 1):
            self.kept_state.keep(optimizer)
        self.publish(check)

    def _drop_idle(self, but: StepCheck) -> None:
        """Drop the passing report of a first step that moved nothing, now that a later one says more."""
        idle, self._idle = self._idle, None
        if idle and idle is not but and idle.step in self.reports and self.reports[idle.step].passed:
            del self.reports[idle.step]

    def publish(self, check: StepCheck) -> None:
        self.seeks_non_finite &= not check.has_non_finite
        has_failed = check.has_fault or check.has_non_finite
        if has_failed:
            self.choice.is_searching = False
            self._drop_idle(but=check)
        if has_failed or (check.is_chosen and not check.is_deferred and not check.is_empty):
            self.reports[check.step] = check.report()
            check.write(self.reports[check.step])
        check.tidy_up()
