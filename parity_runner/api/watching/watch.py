"""Following a loop's model calls, backward passes and updates, and choosing which to check."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...config.validate import ConfigError
from ...wording import first_few
from ...worker.base import compat
from ...worker.protocol.errors import SetupError
from ...worker.step.subclasses import refuse_sharded
from ...worker.training.optimizers import weights_of
from ..options import job_from
from ..report import Report
from .backward_pass import BackwardPass
from .finite import are_finite
from .seen_call import SeenCall
from .seen_update import SeenUpdate
from .step_check import StepCheck

_KEYS = ("tolerance", "reference", "repeats", "derivatives", "derivatives_exempt", "keep", "max_trace_gb")
_SAMPLED_WEIGHTS = 8


def watch(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    at_steps: Iterable[int] | None = None,
    non_finite: bool = False,
    output_dir: str | PathLike[str] | None = None,
    **keys: Any,
) -> "Watch":
    """A context in which some steps of your own training loop are checked. Its `reports` has one for each.

    `at_steps` are counted from 1, and default to the first. `non_finite` also checks the first step with
    a NaN or an infinity. The optimizer is found when it first steps, so name it only to leave others out.
    `keys` are those of the config that say how to judge, such as `tolerance`.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"watch needs a torch.nn.Module, not {type(model).__name__}.")
    try:
        refuse_sharded(model)
    except SetupError as error:
        raise ConfigError(str(error)) from None
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules()):
        raise ConfigError(
            "SyncBatchNorm cannot be watched: each rank checks for itself, and it needs them all."
        )
    own = set(map(id, model.parameters()))
    if optimizer is not None and not (
        hasattr(optimizer, "param_groups") and own & set(map(id, weights_of(optimizer)))
    ):
        raise ConfigError(
            "The optimizer must be a torch.optim.Optimizer that holds some of the model's parameters."
        )
    if unknown := sorted(set(keys) - set(_KEYS)):
        raise ConfigError(
            f"watch has no argument {unknown[0]}. Of the config's keys it takes {', '.join(_KEYS)}."
        )
    job_from(keys, "", has_reference_model=False)  # a bad value is refused now, and not hours into the loop
    steps = _steps_from(at_steps, non_finite)
    return Watch(model, optimizer, steps, non_finite, None if output_dir is None else Path(output_dir), keys)


def _steps_from(at_steps: Any, non_finite: bool) -> set[int]:
    if at_steps is None:
        return set() if non_finite else {1}
    steps = list(at_steps) if isinstance(at_steps, Iterable) else [at_steps]
    if not all(isinstance(step, numbers.Integral) and int(step) >= 1 for step in steps):
        raise ConfigError(f"at_steps={at_steps!r} is not valid: it must list whole numbers, counted from 1.")
    return set(steps)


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
        self._updates: dict[int, SeenUpdate] = {}
        self._scaler: Any = None
        self._is_busy = False  # inside a call or a backward pass that has been seen, or in a check
        self._after_first_call = 0  # the number of the next node, since the last backward pass

    @property
    def reports(self) -> list[Report]:
        """One for each step that has been checked so far."""
        return list(self._reports.values())

    def __enter__(self) -> "Watch":
        self._names = {id(module): name for name, module in self._model.named_modules()}
        self._undo = contextlib.ExitStack()
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.nn.Module, "__call__", self._call),
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaler_step),
        ]
        for owner, name, around in wrappers:
            self._undo.enter_context(patch.object(owner, name, self._wrapped(getattr(owner, name), around)))
        self._undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_update).remove)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._undo.close()
        self._updates, self._check = {}, None
        missed = first_few([f"{step:,}" for step in sorted(self._steps - set(self._reports))], 3)
        if error is None and not self._step:
            warnings.warn(
                "watch checked nothing: it saw no call of the model with gradients on. "
                "It cannot see one inside a compiled function.",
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
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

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
            if not torch.is_grad_enabled():
                return original(module, *args, **kwargs)
            if self._has_ended or (self._had_backward and not self._knows_optimizer and self._was_updated()):
                self._begin_step()
            if not (self._is_chosen or self._seeks_non_finite):
                return original(module, *args, **kwargs)
            seen = SeenCall(self, name, inner, args, kwargs)
            output = original(module, *args, **kwargs)
            seen.finish(output)
            self._after_first_call = self._after_first_call or seen.nodes.stop
            return output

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
            if self._has_ended or not (self._is_chosen or self._seeks_non_finite):
                original(tensors, grad_tensors, *args, **kwargs)
            else:
                oldest = 0 if self._is_chosen else self._after_first_call
                with BackwardPass(self, tensors, grad_tensors, oldest) as seen:
                    original(tensors, grad_tensors, *args, **kwargs)
                self._after_backward(seen)
            self._had_backward, self._after_first_call = True, 0
            if not self._knows_optimizer:
                self._weights_sample = self._sample_weights()

    def _after_backward(self, seen: BackwardPass) -> None:
        if not seen.calls:
            return
        is_finite = are_finite([*seen.losses, *(parameter.grad for parameter in self._model.parameters())])
        if self._is_chosen or not is_finite:
            scale = self._scaler.get_scale() if self._scaler else 1.0
            self._step_check().of_backward(seen, is_finite, scale)
            self._publish()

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
        if self._optimizer is not None:  # it may be a trainer's wrapper
            return optimizer.param_groups is self._optimizer.param_groups
        own = self._model.parameters()
        return not set(map(id, weights_of(optimizer))).isdisjoint(map(id, own))

    def _before_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self._is_busy or not self._trains_model(optimizer):
            return None
        self._knows_optimizer = True
        update = self._updates.setdefault(id(optimizer), SeenUpdate())
        if not update.enter():
            return None
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def keep() -> None:
            if self._is_chosen or self._seeks_non_finite:
                update.keep_start(optimizer, with_gradients=self._is_chosen)

        def closure_then_keep() -> Any:
            loss = closure()
            keep()
            return loss

        if not callable(closure):
            return keep()
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_keep}
        return (args[0], closure_then_keep, *args[2:]), kwargs

    def _after_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or self._is_busy or id(optimizer) not in self._updates:
            return
        update, self._has_ended = self._updates[id(optimizer)], True
        if not update.leave():
            return
        with self._busy():
            is_finite = not self._seeks_non_finite or are_finite(weights_of(optimizer))
            if update.has_start and (self._is_chosen or not is_finite):
                self._step_check().of_update(update, optimizer)
                self._publish()
        if not self._seeks_non_finite:
            del self._updates[id(optimizer)]

    def _step_check(self) -> StepCheck:
        if self._check is None:
            self._check = StepCheck(self._model, self._step, self._output_dir, self._keys)
        return self._check

    def _publish(self) -> None:
        check = self._step_check()
        if check.has_non_finite:
            self._seeks_non_finite = False
        if self._is_chosen or check.has_non_finite or check.has_fault:
            self._reports[self._step] = check.report()
        check.tidy_up()
