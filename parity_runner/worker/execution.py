"""Turning a module into the program that the set-up asks for: compiled, scripted or traced."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

from . import compat, nest
from .errors import SetupError

_MOST_COMPILED_LAYERS = 4096


def warm_up_runs(setup: dict[str, Any]) -> int:
    """TorchScript profiles first and optimises on its third run; CUDA graphs also record first."""
    if setup["execution"] in ("script", "trace"):
        return 3
    return 2 if setup["execution"] == "compile" and setup["compile"]["mode"] else 0


class Program:
    """Converts a module when it is first called. Only the whole model has to be convertible."""

    def __init__(self, module: torch.nn.Module, setup: dict[str, Any], is_whole: bool) -> None:
        self._module, self._setup, self._is_whole = module, setup, is_whole
        self._converted: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        execution, variant = self._setup["execution"], None
        if execution == "eager":
            return self._module(*args, **kwargs)
        if execution == "trace":  # it takes no keywords, and keeps the shapes that it saw
            bound = inspect.signature(self._module.forward).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
            variant = tuple(tuple(tensor.shape) for _, tensor in nest.tensors_in((args, kwargs)))
        if variant not in self._converted:
            try:
                self._converted[variant] = self._convert(args, kwargs)
            except Exception as error:
                if self._is_whole:
                    raise SetupError(
                        f"execution={execution} cannot take this model: {error}".strip()
                    ) from None
                self._converted[variant] = self._module
        return self._converted[variant](*args, **kwargs)

    def _convert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        if self._setup["execution"] == "script":
            return torch.jit.script(self._module)
        if self._setup["execution"] == "compile":
            compat.allow_many_compiles(_MOST_COMPILED_LAYERS)
            # Layers share code but not shapes, which would otherwise be taken for dynamic ones.
            shapes: dict[str, Any] = {} if self._is_whole else {"dynamic": False}
            return torch.compile(self._module, **self._setup["compile"], **shapes)
        options: dict[str, Any] = {"check_trace": False}
        if "strict" in inspect.signature(torch.jit.trace).parameters:
            options["strict"] = False  # admits dict outputs
        args, kwargs = nest.mapped((args, kwargs), lambda name, tensor: tensor.clone())
        if not kwargs:
            return torch.jit.trace(self._module, args, **options)
        named = dict(inspect.signature(self._module.forward).bind(*args, **kwargs).arguments)
        return torch.jit.trace(self._module, example_kwarg_inputs=named, **options)
