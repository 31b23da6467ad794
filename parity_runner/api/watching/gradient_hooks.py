"""Wrappers for what torch offers between a backward pass and an update: a scaler, and clipping."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...worker.base import nest
from ...worker.training.optimizers import weights_of
from .gradient_path import GradientPath
from .steps import Steps


class GradientHooks:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._scaler: Any = None

    @property
    def wrappers(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        return [
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "get_scale", self._get_scale),
            (torch.amp.GradScaler, "unscale_", self._unscale),
            (torch.nn.utils, "clip_grad_norm_", self._clip_norm),
            (torch.nn.utils, "get_total_norm", self._total_norm),
            (torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm),
            (torch.nn.utils, "clip_grad_value_", self._clip_value),
        ]

    def scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler, scaled = scaler, original(scaler, *args, **kwargs)
        tape = self._steps.interception.tape
        if self._steps.interception.records and tape.is_thorough and scaler.is_enabled():
            with self._steps.own_work():
                tape.note_scaled((tensor for _, tensor in nest.tensors_in(scaled)), scaler.get_scale())
        return scaled

    def _get_scale(self, original: Any, scaler: Any) -> Any:
        if self._steps.chosen and not self._steps.has_ended:
            self._steps.chosen.path.knows_scale = True
        return original(scaler)

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> Any:
        run = functools.partial(original, scaler, optimizer)
        if not scaler.is_enabled():
            return run()
        return self._checked(
            run, lambda path, run: path.unscale(run, weights_of(optimizer), scaler.get_scale())
        )

    def _clip_norm(
        self, original: Any, parameters: Any, max_norm: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any
    ) -> Any:
        weights = _as_list(parameters)
        run = functools.partial(original, weights, max_norm, norm_type, *args, **kwargs)
        return self._checked(
            run, lambda path, run: path.clip(run, weights, float(max_norm), float(norm_type))
        )

    def _total_norm(
        self, original: Any, tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any
    ) -> Any:
        """Unlike clipping, its ops stay on the tape: the loop may use the norm to clip by hand."""
        tensors, steps = _as_list(tensors), self._steps
        total = original(tensors, norm_type, *args, **kwargs)
        if steps.chosen and steps.interception.records:
            with steps.own_work():
                steps.chosen.path.check_norm(tensors, float(norm_type), float(total.detach()))
        return total

    def _clip_with_norm(
        self, original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        weights = _as_list(parameters)
        run = functools.partial(original, weights, max_norm, total_norm, *args, **kwargs)
        return self._checked(
            run, lambda path, run: path.clip(run, weights, float(max_norm), 2.0, float(total_norm))
        )

    def _clip_value(self, original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
        weights = _as_list(parameters)
        run = functools.partial(original, weights, clip_value, *args, **kwargs)
        return self._checked(run, lambda path, run: path.clip(run, weights, float(clip_value), None))

    def _checked(
        self, run: Callable[[], Any], check: Callable[[GradientPath, Callable[[], bool]], None]
    ) -> Any:
        """Call `run` exactly once, from inside `check` if this step is chosen.

        `check` gets a function that makes the call, and returns whether it succeeded. Even if `check` itself
        fails, the loop gets the result or the exception of `run`.
        """
        steps = self._steps
        if not (steps.chosen and steps.interception.records):
            return run()

        @functools.cache
        def outcome() -> tuple[Any, Exception | None]:
            try:
                return run(), None
            except Exception as error:
                return None, error

        with steps.own_work():
            check(steps.chosen.path, lambda: outcome()[1] is None)
        result, error = outcome()
        if error:
            raise error
        return result


def _as_list(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
