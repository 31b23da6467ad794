"""Following a loop's model calls, backward passes and updates, and choosing which to check."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel

from ...wording import first_few
from ...worker.base import compat
from ...worker.base.frames import describe_error
from ...worker.training.optimizers import weights_of
from ..report import Report
from .backward_pass import BackwardPass
from .finite import are_finite
from .random_state import generators_named_by
from .seen_call import SeenCall
from .seen_update import SeenUpdate
from .step_check import StepCheck
from .update_hooks import UpdateHooks

_SAMPLED_WEIGHTS = 8


class Watch:
    """Nothing is attached to the model, so the loop may copy, save or compile it as ever."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        steps: set[int],
        non_finite: bool,
        output_dir: Path | None,
        keys: dict[str, Any],
    ) -> None:
        self._model, self._optimizer, self._steps = model, optimizer, steps
        self._seeks_non_finite, self._output_dir, self._keys = non_finite, output_dir, keys
        self._reports: dict[int, Report] = {}
        self._step, self._has_ended, self._had_backward = 0, True, False
        self._knows_optimizer = optimizer is not None
        self._weights_sample: list[torch.Tensor] = []
        self._check: StepCheck | None = None
        self._updates: dict[Any, SeenUpdate] = {}  # by the optimizer
        # Calls of a chosen step whose backward pass is yet to come, perhaps after another optimizer's update.
        self._awaited: weakref.WeakKeyDictionary[SeenCall, StepCheck] = weakref.WeakKeyDictionary()
        self._spoilt: SeenCall | None = None  # by a NaN, and awaiting its backward pass
        self._is_update_kept = False
        self._scaler: Any = None
        self._is_busy = False  # inside a call or a backward pass that has been seen, or in a check
        self._after_first_call = 0  # the number of the next node, since the last backward pass

    @property
    def reports(self) -> list[Report]:
        """One for each step that has been checked so far."""
        return list(self._reports.values())

    def __enter__(self) -> "Watch":
        self._names = {id(module): name for name, module in self._model.named_modules()}
        self._generators = generators_named_by(self._model)
        self._undo = UpdateHooks(self._trains_model, self._before_update, self._after_update)
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.nn.Module, "__call__", self._call),
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaler_step),
        ]
        for owner, name, around in wrappers:
            self._undo.enter_context(patch.object(owner, name, self._wrapped(getattr(owner, name), around)))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._undo.close()
        if error is None or isinstance(error, Exception):
            self._check_dropped()
        self._updates, self._check, self._spoilt = {}, None, None
        missed = first_few([f"{step:,}" for step in sorted(self._steps - set(self._reports))], 3)
        if error is None and not self._step:
            warnings.warn(
                "watch checked nothing: it saw no call of the model with gradients on. "
                "It cannot see one inside a compiled function or a reentrant checkpoint.",
                stacklevel=2,
            )
        elif error is None and missed:
            warnings.warn(
                f"watch saw {self._step:,} steps, and did not check step {', '.join(missed)}.", stacklevel=2
            )

    def _wrapped(self, original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_busy:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Whatever goes wrong in it must not end the training."""
        try:
            with self._busy():
                yield
        except Exception as error:
            warnings.warn(
                f"watch could not check all of step {self._step:,}.\n{describe_error(error)}", stacklevel=1
            )

    @property
    def _is_chosen(self) -> bool:
        return self._step in self._steps

    def _call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Of the model, or of any part of it that the loop calls itself."""
        inner = module if id(module) in self._names else compat.compiled_module_in(module)
        name = self._names.get(id(inner))
        # A copy of DDP's wrapper would wait for the other ranks.
        if name is None or isinstance(inner, DistributedDataParallel):
            return original(module, *args, **kwargs)
        with self._busy():
            if not torch.is_grad_enabled() or compat.is_in_func_transform():
                return original(module, *args, **kwargs)
            if self._has_ended or (self._had_backward and not self._knows_optimizer and self._was_updated()):
                self._begin_step()
            if not (self._is_chosen or self._seeks_non_finite):
                return original(module, *args, **kwargs)
            seen = None
            with self._own_work():
                seen = SeenCall(self, name, inner, (args, kwargs), self._generators)
                if self._is_chosen:
                    seen.keep_weights()
            output = original(module, *args, **kwargs)
            if seen:
                with self._own_work():
                    self._after_call(seen, output)
            return output

    def _after_call(self, seen: SeenCall, output: Any) -> None:
        seen.finish(output)
        self._after_first_call = self._after_first_call or seen.nodes.stop
        if self._is_chosen:
            self._awaited[seen] = self._step_check()
        if self._seeks_non_finite and not self._spoilt and seen.is_spoilt:
            self._spoilt = seen

    def _check_dropped(self) -> None:
        """A loop that guards against NaNs skips the backward pass. The weights have not moved since."""
        call, self._spoilt = self._spoilt, None
        if call and self._seeks_non_finite:
            with self._own_work():
                self._step_check().of_dropped(call)
                self._publish(self._step_check())

    def _begin_step(self) -> None:
        self._step += 1
        self._has_ended = self._had_backward = False
        self._check = None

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

    def _backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        with self._busy():
            seen = None
            if self._awaited or (not self._has_ended and (self._is_chosen or self._seeks_non_finite)):
                with self._own_work():
                    oldest = 0 if self._is_chosen or self._awaited else self._after_first_call
                    seen = BackwardPass(self, tensors, grad_tensors, oldest)
            with seen or contextlib.nullcontext():
                original(tensors, grad_tensors, *args, **kwargs)
            if seen and seen.calls:
                with self._own_work():
                    self._after_backward(seen)
            self._had_backward, self._after_first_call = True, 0
            if not self._knows_optimizer:
                self._weights_sample = self._sample_weights()

    def _after_backward(self, seen: BackwardPass) -> None:
        if self._spoilt in seen.calls:
            self._spoilt = None
        self._check_dropped()
        awaited = {call: self._awaited.pop(call) for call in seen.calls if call in self._awaited}
        is_finite = are_finite([*seen.losses, *(parameter.grad for parameter in self._model.parameters())])
        if self._is_chosen or (self._seeks_non_finite and not is_finite):
            check, calls = self._step_check(), seen.calls
        elif awaited:
            check, calls = next(iter(awaited.values())), list(awaited)
        else:
            return
        check.of_backward(seen, calls, is_finite, self._scaler.get_scale() if self._scaler else 1.0)
        self._publish(check)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler = scaler
        return original(scaler, *args, **kwargs)

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips is a step all the same."""
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            if self._trains_model(optimizer):
                self._has_ended = self._knows_optimizer = True

    def _trains_model(self, optimizer: Any) -> bool:
        if self._is_busy:
            return False
        if self._optimizer is not None:  # it may be a trainer's wrapper
            return optimizer.param_groups is self._optimizer.param_groups
        own = self._model.parameters()
        return not set(map(id, weights_of(optimizer))).isdisjoint(map(id, own))

    def _before_update(self, optimizer: Any, closure_calls: int) -> None:
        self._knows_optimizer = True
        self._check_dropped()
        self._is_update_kept = self._is_chosen or self._seeks_non_finite
        if self._is_update_kept:
            update = self._updates.setdefault(optimizer, SeenUpdate())
            update.obstacle = (
                "It calls its closure more than once." if closure_calls > 1 else "It cannot be copied."
            )
            if closure_calls <= 1:
                with self._own_work():
                    update.keep_start(optimizer, with_gradients=self._is_chosen)

    def _after_update(self, optimizer: Any) -> None:
        is_kept, self._is_update_kept, self._has_ended = self._is_update_kept, False, True
        with self._own_work():
            if is_kept and (self._is_chosen or not are_finite(weights_of(optimizer))):
                self._step_check().of_update(self._updates[optimizer], optimizer)
                self._publish(self._step_check())
        if not self._seeks_non_finite:
            self._updates.clear()

    def _step_check(self) -> StepCheck:
        if self._check is None:
            self._check = StepCheck(self._model, self._step, self._output_dir, self._keys)
        return self._check

    def _publish(self, check: StepCheck) -> None:
        if check.has_non_finite:
            self._seeks_non_finite = False
        if check.step in self._steps or check.has_non_finite or check.has_fault:
            self._reports[check.step] = check.report()
        check.tidy_up()
