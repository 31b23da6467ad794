"""Turning a module into the program that the set-up asks for: compiled, scripted or traced."""

from __future__ import annotations

import inspect
import itertools
import types
from typing import Any, Callable

import torch

from ..base import nest
from ..protocol.errors import SetupError

_entries = itertools.count()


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
            return torch.compile(
                self._module if self._is_whole else _entry_to(self._module), **self._setup["compile"]
            )
        options: dict[str, Any] = {"check_trace": False}
        if "strict" in inspect.signature(torch.jit.trace).parameters:
            options["strict"] = False  # admits dict outputs
        args, kwargs = nest.mapped((args, kwargs), lambda name, tensor: tensor.clone())
        if not kwargs:
            return torch.jit.trace(self._module, args, **options)
        named = dict(inspect.signature(self._module.forward).bind(*args, **kwargs).arguments)
        return torch.jit.trace(self._module, example_kwarg_inputs=named, **options)


def _entry_to(module: torch.nn.Module) -> Callable[..., Any]:
    """A function that calls the module, with a code object of its own.

    Dynamo keeps its state by code object, and all of torch's layers enter it through one. After eight
    variants, or one layer with no ops, it would run every later layer eagerly without a word.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"layer_{next(_entries)}")
    return types.FunctionType(code, entry.__globals__, closure=entry.__closure__)
