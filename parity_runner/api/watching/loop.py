"""Following a loop's calls, backward passes and updates, and having the chosen steps checked."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel

from ...judge.updates import UPDATE
from ...wording import first_few
from ...worker.base import compat, nest
from ...worker.base.frames import describe_error
from ...worker.training.optimizers import weights_of
from ..report import Report
from .backward_pass import BackwardPass
from .choice import Choice
from .finite import are_finite
from .interception import Interception
from .optimizer_state import KeptState
from .seen_update import SeenUpdate
from .step_check import StepCheck, has_spoilt_outputs, is_distributed
from .tape import STEPS_KEPT, Entry
from .update_hooks import UpdateHooks

_SAMPLED_WEIGHTS = 8
_IN_BACKWARD = (
    "The optimizer steps inside the backward pass, where it cannot be checked. Call `step` after it."
)
_CLOSURE_AGAIN = "It calls its closure more than once. Compare whole runs in float32 and float64 to test it."
_NOTHING_MOVED = "No update moved the weights, so the optimizer was not put to the test. Watch more steps."


class Watch:
    """Nothing is attached to the model, so the loop may copy, save or compile it as ever."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        steps: set[int] | None,
        non_finite: bool,
        output_dir: Path | None,
        keys: dict[str, Any],
    ) -> None:
        self._model, self._optimizer, self._choice = (
            model,
            optimizer,
            Choice(model, steps, optimizer is not None),
        )
        self._seeks_non_finite, self._output_dir, self._keys = non_finite, output_dir, keys
        self._interception = Interception(model, self._direct_forward)
        self._reports: dict[int, Report] = {}
        self._step, self._has_ended, self._had_backward, self._sees_calls = 0, True, False, False
        self._knows_optimizer = optimizer is not None
        self._has_one_optimizer: bool | None = None  # that trains all of the model
        self._weights_sample: list[torch.Tensor] = []
        self._check: StepCheck | None = None
        self._idle: StepCheck | None = None  # the default's first, if its update moved nothing
        self._updates: dict[Any, SeenUpdate] = {}  # by the optimizer
        self._kept_state = KeptState()
        # Calls of a chosen step whose backward pass is yet to come, perhaps after another optimizer's update.
        self._awaited: weakref.WeakKeyDictionary[Entry, StepCheck] = weakref.WeakKeyDictionary()
        self._spoilt: Entry | None = None  # by a NaN, and awaiting its backward pass
        self._is_update_kept = self._is_in_backward = self._has_updated = self._is_open = False
        self._scaler: Any = None

    @property
    def reports(self) -> list[Report]:
        """One for each step that has been checked so far."""
        return list(self._reports.values())

    def __enter__(self) -> "Watch":
        self._names = {id(module): name for name, module in self._model.named_modules()}
        self._undo = UpdateHooks(self._trains_model, self._before_update, self._after_update)
        scaler, utils = torch.amp.GradScaler, torch.nn.utils
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.nn.Module, "__call__", self._call),
            (*compat.functional_call_site(), self._functional_call),
            (torch.autograd, "backward", self._backward),
            (scaler, "scale", self._scale),
            (scaler, "get_scale", self._get_scale),
            (scaler, "unscale_", self._unscale),
            (scaler, "step", self._scaler_step),
            (utils, "clip_grad_norm_", self._clip_norm),
            (utils, "clip_grad_value_", self._clip_value),
        ]
        for owner, name, around in wrappers:
            self._undo.enter_context(patch.object(owner, name, self._wrapped(getattr(owner, name), around)))
        self._undo.enter_context(self._interception.noting_new_functions())
        self._is_open = True
        self._set_tape()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._undo.close()
        try:
            if error is None or isinstance(error, Exception):
                self._check_dropped()
                self._end_by_hand()
                self._give_up_on_idle()
        finally:
            self._interception.disengage()
            self._is_open, self._updates, self._check, self._idle, self._spoilt = False, {}, None, None, None
            self._kept_state.clear()
            self._awaited.clear()
        missed = first_few([f"{step:,}" for step in sorted(self._choice.steps - set(self._reports))], 3)
        if error is None and not (self._step and (self._reports or missed or not self._choice.is_default)):
            warnings.warn(
                "watch checked nothing: it saw no backward pass of the model. "
                "It cannot see one inside a compiled function.",
                stacklevel=2,
            )
        elif error is None and missed:
            warnings.warn(
                f"watch saw {self._step:,} steps, and did not check step {', '.join(missed)}.", stacklevel=2
            )

    def _wrapped(self, original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
        interception = self._interception

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_open:
                return original(*args, **kwargs)
            if not interception.is_busy:
                return around(original, *args, **kwargs)
            if interception.is_in_function and args and isinstance(args[0], torch.nn.Module):
                with interception.inner_call(args[0]):
                    return original(*args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Whatever goes wrong in it must not end the training, nor let the step pass."""
        try:
            with self._interception.paused():
                yield
        except Exception as error:
            message = f"watch could not check all of step {self._step:,}.\n{describe_error(error)}"
            warnings.warn(message, stacklevel=1)
            if self._check:
                self._check.findings.gap(message)
                with contextlib.suppress(Exception), self._interception.paused():
                    self._publish(self._check)

    # Steps

    @property
    def _is_chosen(self) -> bool:
        return self._step in self._choice.steps or (self._check is not None and self._check.is_chosen)

    def _begin_step(self) -> None:
        self._end_by_hand()
        self._step += 1
        self._has_ended = self._had_backward = False
        self._check = None
        if self._choice.includes(self._step):
            with self._own_work():
                self._step_check().is_chosen = True
                if self._choice.is_searching and self._step > 1:
                    self._step_check().defer()
        else:
            self._kept_state.clear()
        self._set_tape()

    def _end_step(self) -> None:
        self._has_ended = self._knows_optimizer = True
        self._set_tape()

    def _set_tape(self) -> None:
        """With several optimizers, a step may use what the steps just before it have computed."""
        step, choice = self._step + self._has_ended, self._choice
        is_thorough = choice.includes(step) or (self._is_chosen and not self._has_ended)
        if not (is_thorough or self._has_one_optimizer):
            is_awaited = any(entry.step > step - STEPS_KEPT for entry in self._awaited)
            is_thorough = (
                is_awaited or self._is_chosen or not choice.steps.isdisjoint(range(step, step + STEPS_KEPT))
            )
        if is_thorough or self._seeks_non_finite:
            self._interception.engage(step, is_thorough)
        else:
            self._interception.disengage()

    def _note_call_with_gradients(self) -> None:
        if self._has_ended:
            self._begin_step()
        elif self._had_backward and not self._knows_optimizer:
            with self._interception.paused():
                was_updated = self._was_updated()
            if was_updated:
                self._begin_step()

    def _was_updated(self) -> bool:
        """Where no optimizer tells: whether the weights moved, or the gradients were cleared."""
        sample = self._sample_weights()
        has_moved = len(sample) != len(self._weights_sample) or not all(
            map(torch.equal, sample, self._weights_sample)
        )
        return has_moved or not any(
            p.grad is not None and bool(p.grad.any()) for p in self._model.parameters()
        )

    def _sample_weights(self) -> list[torch.Tensor]:
        trained = [p for p in self._model.parameters() if p.grad is not None]
        return [p.detach().reshape(-1)[:1024].clone() for p in trained[-_SAMPLED_WEIGHTS:]]

    def _end_by_hand(self) -> None:
        if self._check and self._is_chosen and self._had_backward and not self._knows_optimizer:
            self._choice.is_searching = False
            with self._own_work():
                self._check.path.after_update_by_hand()
                self._publish(self._check)

    # Calls

    def _call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_own = id(module) in self._names or id(compat.compiled_module_in(module)) in self._names
        if is_own and torch.is_grad_enabled() and not compat.is_in_func_transform():
            self._sees_calls = True
            self._note_call_with_gradients()
        if not self._interception.records:
            if not is_own:
                return original(module, *args, **kwargs)
            self._interception.is_busy = True  # its layers' calls are part of this one
            try:
                return original(module, *args, **kwargs)
            finally:
                self._interception.is_busy = False
        self._interception.listen(True)
        run = functools.partial(original, module, *args, **kwargs)
        return self._record(module, run, module, (args, kwargs), is_own)

    def _direct_forward(self, module: torch.nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if id(module) in self._names and torch.is_grad_enabled():
            self._note_call_with_gradients()
        return self._record(module, run, module, (args, kwargs), id(module) in self._names)

    def _functional_call(self, original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, module, *args, **kwargs)
        if not self._interception.records:
            return run()
        if id(module) in self._names and torch.is_grad_enabled():
            self._note_call_with_gradients()
        return self._record(module, run, original, ((module, *args), kwargs), id(module) in self._names)

    def _record(
        self, module: torch.nn.Module, run: Callable[[], Any], function: Any, arguments: Any, is_own: bool
    ) -> Any:
        with self._interception.paused():
            compat.materialise(module, *arguments)
            is_whole = self._interception.records and self._is_one_entry(module, arguments, is_own)
        if not is_whole:
            return run()
        output, entry = self._interception.call(module, run, function, arguments)
        if entry and is_own and entry.op and entry.op.grad_enabled:
            with self._own_work():
                if self._step in self._choice.steps:
                    self._awaited[entry] = self._step_check()
                if self._seeks_non_finite and not self._spoilt and has_spoilt_outputs(entry):
                    self._spoilt = entry
        return output

    def _is_one_entry(self, module: torch.nn.Module, arguments: Any, is_own: bool) -> bool:
        """Or else its own code is recorded as the loop's is, and the modules that it calls one by one."""
        # A copy of DDP's wrapper would wait for the other ranks, and a lazy layer has nothing to copy yet.
        if isinstance(compat.compiled_module_in(module), DistributedDataParallel):
            return False
        state = [*module.parameters(), *module.buffers()]
        if any(map(torch.nn.parameter.is_lazy, state)):
            return False
        if is_own:
            return True
        if any(id(each) in self._names for each in module.modules()):  # a trainer's wrapper
            return False
        is_model = any(isinstance(each, torch.nn.Parameter) for each in state)  # and no transform of the data
        return is_model or self._interception.tape.takes_part(
            tensor for _, tensor in nest.tensors_in(arguments)
        )

    def _check_dropped(self) -> None:
        """A loop that guards against NaNs skips the backward pass. The weights have not moved since."""
        call, self._spoilt = self._spoilt, None
        if call and self._seeks_non_finite:
            with self._own_work():
                self._step_check().of_dropped(call)
                self._publish(self._step_check())

    # Backward passes

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if not self._sees_calls:
            self._note_call_with_gradients()
        seen = None
        if self._interception.records and (self._is_chosen or self._awaited or self._seeks_non_finite):
            with self._own_work():
                seen = self._before_backward(
                    tensors, grad_tensors, kwargs.get("inputs", args[3] if len(args) > 3 else None)
                )
        was_busy, self._interception.is_busy, self._is_in_backward = self._interception.is_busy, True, True
        try:
            with (
                seen or contextlib.nullcontext(),
                self._interception.paused() if self._interception.is_engaged else contextlib.nullcontext(),
            ):
                original(tensors, grad_tensors, *args, **kwargs)
        finally:
            self._interception.is_busy, self._is_in_backward = was_busy, False
        if seen:
            with self._own_work():
                self._after_backward(seen)
        self._had_backward = True
        if not self._knows_optimizer:
            with self._interception.paused():
                self._weights_sample = self._sample_weights()

    def _before_backward(self, tensors: Any, seeds: Any, only: Any) -> BackwardPass | None:
        """None for one that has nothing to do with the model."""
        seen = BackwardPass(self._interception.tape, self._model, tensors, seeds, only)
        is_called = any(
            id(compat.compiled_module_in(state.module)) in self._names for state in seen.excerpt.states
        )
        if not is_called and set(seen.leaves or seen.excerpt.leaves).isdisjoint(self._model.parameters()):
            seen.__exit__()
            return None
        if self._is_chosen:
            self._step_check().path.before_backward(seen)
        return seen

    def _after_backward(self, seen: BackwardPass) -> None:
        if self._spoilt in seen.excerpt.entries:
            self._spoilt = None
        self._check_dropped()
        awaited = [
            self._awaited.pop(e)
            for e, has_graph in seen.excerpt.entries.items()
            if has_graph and e in self._awaited
        ]
        is_finite = are_finite([*seen.losses, *(parameter.grad for parameter in self._model.parameters())])
        is_new_nan = self._seeks_non_finite and not is_finite
        if not (self._is_chosen or is_new_nan or awaited):
            return
        check = self._step_check() if self._is_chosen or is_new_nan else awaited[0]
        scale = self._scaler.get_scale() if self._scaler else 1.0
        if self._is_chosen:
            is_summed = is_distributed() and torch.distributed.get_world_size() > 1
            check.path.after_backward(seen, scale if seen.is_scaled else 1.0, is_summed)
            if not self._knows_optimizer:
                check.path.follow_weights()
        if self._interception.failure:
            check.findings.gap(f"watch could not record all of this step.\n{self._interception.failure}")
            self._interception.failure = None
        check.of_backward(seen, self._interception.tape.calls_taken_out(), is_finite, scale)
        if is_new_nan or (not is_finite and scale <= 1):
            check.catch_up()
        self._publish(check)

    # From the gradients to the update

    def _along_the_path(
        self, run: Callable[[], Any], follow: Callable[[StepCheck, Callable[[], Any]], Any]
    ) -> Any:
        """`follow` calls `run` in the midst of its checks. If those fail, the loop still gets its result."""
        if not (self._is_chosen and self._interception.records):
            return run()
        outcome: list[tuple[Any, Exception | None]] = []

        def once() -> Any:
            if not outcome:
                try:
                    outcome.append((run(), None))
                except Exception as error:
                    outcome.append((None, error))
            return outcome[0][1] is None

        with self._own_work():
            follow(self._step_check(), once)
        once()
        if outcome[0][1]:
            raise outcome[0][1]
        return outcome[0][0]

    def _clip_norm(
        self, original: Any, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any
    ) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        run = functools.partial(original, weights, max_norm, norm_type, *args, **kwargs)
        return self._along_the_path(
            run, lambda check, run: check.path.clip(run, weights, float(max_norm), float(norm_type))
        )

    def _clip_value(self, original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        run = functools.partial(original, weights, clip_value, *args, **kwargs)
        return self._along_the_path(
            run, lambda check, run: check.path.clip(run, weights, float(clip_value), None)
        )

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler, scaled = scaler, original(scaler, *args, **kwargs)
        if self._interception.records and scaler.is_enabled():
            self._interception.tape.note_scaled(tensor for _, tensor in nest.tensors_in(scaled))
        return scaled

    def _get_scale(self, original: Any, scaler: Any) -> Any:
        if self._check and not self._has_ended:
            self._check.path.knows_scale = True
        return original(scaler)

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> Any:
        run = functools.partial(original, scaler, optimizer)
        if not scaler.is_enabled():
            return run()
        return self._along_the_path(
            run, lambda check, run: check.path.unscale(run, weights_of(optimizer), scaler.get_scale())
        )

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips is a step all the same."""
        self._has_updated = False
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            if not self._has_updated and self._trains_model(optimizer):
                if self._check and self._is_chosen:
                    with self._own_work():
                        self._kept_state.check(optimizer, self._check.findings)
                        self._kept_state.keep(optimizer)
                        self._close_update(self._check, optimizer, is_skipped=True)
                self._end_step()

    # Updates

    def _trains_model(self, optimizer: Any) -> bool:
        if self._interception.is_busy and not self._is_in_backward:
            return False
        if self._optimizer is not None:  # it may be a trainer's wrapper
            is_wanted = optimizer.param_groups is self._optimizer.param_groups
        else:
            is_wanted = not set(map(id, weights_of(optimizer))).isdisjoint(map(id, self._model.parameters()))
        if is_wanted and self._is_in_backward and self._check:
            self._check.findings.gap(_IN_BACKWARD, UPDATE)
        return is_wanted and not self._is_in_backward

    def _before_update(self, optimizer: Any, closure_calls: int) -> None:
        if not (self._sees_calls or self._had_backward) and self._has_ended and not self._step:
            self._begin_step()
        self._knows_optimizer = self._has_updated = True
        self._interception.listen(False)
        self._check_dropped()
        self._is_update_kept = self._is_chosen or self._seeks_non_finite
        if not self._is_update_kept:
            return
        update = self._updates.setdefault(optimizer, SeenUpdate())
        update.obstacle = _CLOSURE_AGAIN if closure_calls > 1 else "It cannot be copied."
        if closure_calls > 1:
            return
        with self._own_work():
            update.keep_start(optimizer, with_gradients=self._is_chosen)
            if self._check and self._is_chosen:
                self._check.path.before_update(weights_of(optimizer), update.unscales_by)
                self._kept_state.check(optimizer, self._check.findings)
                is_skipped = not update.obstacle and update.is_skipped
                if self._choice.would_show_something(optimizer) and not is_skipped:
                    self._check.catch_up()

    def _after_update(self, optimizer: Any) -> None:
        is_kept, self._is_update_kept = self._is_update_kept, False
        if is_kept:
            with self._own_work():
                self._check_update(self._updates[optimizer], optimizer)
        if self._has_one_optimizer is None:
            held = set(weights_of(optimizer))
            trained = (weight for weight in self._model.parameters() if weight.requires_grad)
            self._has_one_optimizer = self._optimizer is not None or held.issuperset(trained)
        if not self._seeks_non_finite:
            self._updates.clear()
        self._end_step()

    def _check_update(self, update: SeenUpdate, optimizer: Any) -> None:
        is_skipped = not update.obstacle and update.is_skipped
        if self._is_chosen:
            check = self._step_check()
            check.has_moved_weights = False
            if is_skipped or not check.is_deferred:
                check.of_update(update, optimizer)
            self._close_update(check, optimizer, is_skipped)
            if self._choice.includes(self._step + 1):
                self._kept_state.keep(optimizer)
        elif not are_finite(weights_of(optimizer)):
            self._step_check().of_update(update, optimizer)
            self._publish(self._step_check())

    def _close_update(self, check: StepCheck, optimizer: Any, is_skipped: bool) -> None:
        has_shown = check.has_moved_weights and not is_skipped
        if self._choice.is_searching:
            if has_shown and self._idle:
                self._drop_idle(but=check)
            elif not has_shown and check.step == 1 and not self._choice.has_seen_an_update:
                self._idle = check
            if not is_skipped:
                self._choice.note_update(optimizer, has_shown)
        self._publish(check)

    def _drop_idle(self, but: StepCheck) -> None:
        idle, self._idle = self._idle, None
        if idle and idle is not but and self._reports[idle.step].passed:
            del self._reports[idle.step]

    def _give_up_on_idle(self) -> None:
        if self._idle and not (self._idle.has_fault or self._idle.has_non_finite):
            with self._own_work():
                self._idle.findings.gap(_NOTHING_MOVED, UPDATE)
                self._publish(self._idle)

    # Reports

    def _step_check(self) -> StepCheck:
        if self._check is None:
            self._check = StepCheck(
                self._model, self._step, self._interception.tape, self._output_dir, self._keys
            )
        return self._check

    def _publish(self, check: StepCheck) -> None:
        if check.has_non_finite:
            self._seeks_non_finite = False
        if check.has_fault or check.has_non_finite:
            self._choice.is_searching = False
            if self._idle is not check:
                self._drop_idle(but=check)
        is_wanted = check.is_chosen and not check.is_deferred and not check.is_empty
        if is_wanted or check.has_non_finite or check.has_fault:
            self._reports[check.step] = check.report()
            check.write(self._reports[check.step])
        check.tidy_up()
