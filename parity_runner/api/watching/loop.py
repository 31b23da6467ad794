"""The context around a loop, and what it does at each backward pass and each update."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any
from unittest.mock import patch

import torch

from ...judge.updates import UPDATE
from ...wording import first_few
from ...worker.base import compat
from ...worker.training.choices import SeenChoices
from ...worker.training.optimizers import weights_of
from ..report import Report
from .backward_pass import BackwardPass
from .calls import Calls
from .finite import are_finite
from .gradient_hooks import GradientHooks
from .other_ranks import OtherRanks
from .seen_update import SeenUpdate
from .step_check import is_distributed
from .steps import Steps
from .update_hooks import UpdateHooks

_IN_BACKWARD = "The optimizer steps inside the backward pass, and was not checked. Call `step` after that."
_CLOSURE_AGAIN = "It calls its closure more than once. Compare whole runs in float32 and float64 to test it."


class Watch:
    """What `watch` returns. It patches torch and not the model, which may still be copied or saved."""

    def __init__(self, steps: Steps, optimizer: Any) -> None:
        self._steps, self._model, self._optimizer = steps, steps.model, optimizer
        self._interception, self._gradient_hooks = steps.interception, GradientHooks(steps)
        self._other_ranks = OtherRanks(steps.model, steps.choice)
        self._updates: dict[Any, SeenUpdate] = {}  # by the optimizer
        self._own_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # this is asked often in each step
        self._stepped_in_backward: Any = None
        self._in_update = contextlib.ExitStack()  # a step that raises leaves it open
        self._is_open = self._is_in_backward = self._has_updated = self._is_update_kept = False

    @property
    def reports(self) -> list[Report]:
        """One for each step that has been checked so far."""
        return list(self._steps.reports.values())

    def __enter__(self) -> "Watch":
        self._calls = Calls(self._steps)
        self._interception.on_forward = self._calls.forward
        self._interception.on_gradients = self._steps.note_backward
        self._undo = UpdateHooks(self._is_wanted, self._before_update, self._after_update)
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.nn.Module, "__call__", self._calls.call),
            (*compat.functional_call_site(), self._calls.functional_call),
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "step", self._scaler_step),
            *self._gradient_hooks.wrappers,
        ]
        for owner, name, around in wrappers:
            self._undo.enter_context(patch.object(owner, name, self._wrapped(getattr(owner, name), around)))
        self._undo.enter_context(self._interception.noting_new_functions())
        self._is_open = True
        self._steps.set_tape()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        steps = self._steps
        self._undo.close()
        self._in_update.close()
        try:
            if error is None or isinstance(error, Exception):
                self._calls.check_dropped()
                steps.finish()
        finally:
            steps.release()
            self._is_open, self._updates, self._calls.spoilt = False, {}, None
        missed = first_few([f"{step:,}" for step in sorted(steps.choice.steps - set(steps.reports))], 3)
        if error is None and (not steps.number or (steps.choice.is_default and not steps.reports)):
            warnings.warn(
                "watch checked nothing: it saw no backward pass of the model. "
                "It cannot see one inside a compiled function.",
                stacklevel=2,
            )
        elif error is None and missed:
            warnings.warn(
                f"watch saw {steps.number:,} steps, and did not check step {', '.join(missed)}.", stacklevel=2
            )

    def _wrapped(self, original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
        interception = self._interception

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_open:
                return original(*args, **kwargs)
            if not interception.is_busy:
                return around(original, *args, **kwargs)
            if interception.running and args and isinstance(args[0], torch.nn.Module):
                with interception.inner_call(args[0]):
                    return original(*args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    # Backward passes

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        steps, interception, seen = self._steps, self._interception, None
        if steps.has_ended or not self._calls.are_seen:
            steps.note_work()
        if interception.records and (steps.chosen or steps.awaited or steps.seeks_non_finite):
            with steps.own_work():
                only = args[3] if len(args) > 3 else kwargs.get("inputs")
                seen = self._before_backward(
                    BackwardPass(interception.tape, self._model, tensors, grad_tensors, only)
                )
        self._is_in_backward = True
        try:
            with seen or contextlib.nullcontext(), interception.paused():
                original(tensors, grad_tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        if seen:
            with steps.own_work():
                self._after_backward(seen)
        steps.note_backward()
        optimizer, self._stepped_in_backward = self._stepped_in_backward, None
        if optimizer is not None:
            steps.choice.is_searching = False
            if steps.chosen:
                with steps.own_work():
                    steps.chosen.findings.gap(_IN_BACKWARD, UPDATE)
                    steps.publish(steps.chosen)
            steps.end(optimizer)

    def _before_backward(self, seen: BackwardPass) -> BackwardPass | None:
        """Returns `seen`, or None if this backward pass has nothing to do with the watched model."""
        is_called = any(
            self._calls.is_own(state.module) for each in seen.excerpt.entries for state in each.states
        )
        if not is_called and set(seen.leaves or seen.excerpt.leaves).isdisjoint(self._model.parameters()):
            seen.close()
            return None
        path = self._steps.chosen.path if self._steps.chosen else None
        if path:
            path.before_backward(seen)
        seen.note_held_gradients(path.copies if path else {})
        return seen

    def _after_backward(self, seen: BackwardPass) -> None:
        steps, entries = self._steps, seen.excerpt.entries
        if self._calls.spoilt in entries:
            self._calls.spoilt = None
        self._calls.check_dropped()
        awaited = [steps.awaited.pop(each) for each in entries if entries[each] and each in steps.awaited]
        is_finite = are_finite([*seen.losses, *(parameter.grad for parameter in self._model.parameters())])
        is_own = steps.chosen or (steps.seeks_non_finite and not is_finite)
        if not (is_own or awaited):
            return
        check, scale = steps.any_check() if is_own else awaited[0], self._gradient_hooks.scale()
        if steps.chosen:
            is_summed = is_distributed() and torch.distributed.get_world_size() > 1
            check.path.after_backward(seen, is_summed)
        if self._interception.failure:
            check.findings.gap(f"watch could not record all of this step.\n{self._interception.failure}")
            self._interception.failure = None
        check.of_backward(seen, self._interception.tape.calls_taken_out(), is_finite, scale)
        if not is_finite and (steps.seeks_non_finite or scale <= 1):
            check.catch_up()
        steps.publish(check)

    # Updates

    def _is_wanted(self, optimizer: Any) -> bool:
        """Whether to check this optimizer's update.

        One that holds none of the model's weights, such as a criterion's, is checked if it uses this step's
        gradients. Its update does not end the step.
        """
        if self._trains_model(optimizer):
            return True
        check = None if self._interception.is_busy or self._optimizer is not None else self._steps.chosen
        with self._interception.paused():
            return check is not None and any(map(check.path.leads_to, weights_of(optimizer)))

    def _trains_model(self, optimizer: Any) -> bool:
        if self._interception.is_busy and not self._is_in_backward:
            return False
        if self._optimizer is not None:  # it may be a trainer's wrapper
            is_wanted = optimizer.param_groups is self._optimizer.param_groups
        elif not (is_wanted := optimizer in self._own_optimizers):
            is_wanted = not set(map(id, weights_of(optimizer))).isdisjoint(map(id, self._model.parameters()))
            self._own_optimizers.update([optimizer] if is_wanted else [])
        if is_wanted and self._is_in_backward:
            self._stepped_in_backward = optimizer
        return is_wanted and not self._is_in_backward

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps `GradScaler.step`, so that an update that the scaler skips still ends the step."""
        steps, self._has_updated = self._steps, False
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            if not self._has_updated and self._trains_model(optimizer):
                if steps.chosen:
                    with steps.own_work():
                        steps.kept_state.check(optimizer, steps.chosen.findings)
                        steps.close_update(steps.chosen, optimizer, is_skipped=True)
                steps.end(optimizer)

    def _before_update(self, optimizer: Any, closure_calls: int) -> None:
        steps = self._steps
        self._in_update.close()
        if not steps.number:  # the gradients come from code that we did not see
            steps.note_work()
        is_own, self._has_updated = self._trains_model(optimizer), True
        steps.knows_optimizer |= is_own
        self._interception.listen(False)
        self._calls.check_dropped()
        self._is_update_kept = bool(steps.chosen) or steps.seeks_non_finite
        if not self._is_update_kept:
            return
        update = self._updates.setdefault(optimizer, SeenUpdate())
        update.obstacle = _CLOSURE_AGAIN if closure_calls > 1 else "It cannot be copied."
        if closure_calls > 1:
            return
        with steps.own_work():
            update.keep_start(optimizer, with_gradients=bool(steps.chosen))
            if steps.chosen:
                steps.chosen.of_taken_out(self._interception.tape.calls_taken_out())
                if is_own:
                    steps.chosen.path.check_weights(is_the_update=False)
                steps.chosen.path.before_update(weights_of(optimizer), update.unscales_by)
                steps.kept_state.check(optimizer, steps.chosen.findings)
                self._other_ranks.compare(steps.number, weights_of(optimizer), steps.chosen.findings)
                if is_own and steps.choice.would_show_something(optimizer) and not update.is_skipped:
                    steps.chosen.catch_up()
        update.choices = SeenChoices()
        if steps.chosen:
            self._in_update.enter_context(update.choices.watching())

    def _after_update(self, optimizer: Any) -> None:
        self._in_update.close()
        steps, is_kept, self._is_update_kept = self._steps, self._is_update_kept, False
        is_own = self._trains_model(optimizer)
        if is_kept:
            with steps.own_work():
                self._check_update(self._updates[optimizer], optimizer, is_own)
        if not steps.seeks_non_finite:
            self._updates.clear()
        if is_own:
            steps.end(optimizer)
        else:
            steps.set_tape()

    def _check_update(self, update: SeenUpdate, optimizer: Any, is_own: bool) -> None:
        steps = self._steps
        if check := steps.chosen:
            check.has_moved_weights = False
            if update.is_skipped or not check.is_deferred:
                check.of_update(update, optimizer)
            if is_own:
                steps.close_update(check, optimizer, update.is_skipped)
            else:
                steps.publish(check)
        elif not are_finite(weights_of(optimizer)):
            steps.any_check().of_update(update, optimizer)
            steps.publish(steps.any_check())
