"""A module as the program that the set-up's `execution` makes of it."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

from ..base import nest
from ..protocol.errors import SetupError
from ..protocol.executions import EXECUTIONS


class Program:
    """Converts a module when it is first called. Only the whole model has to be convertible."""

    def __init__(self, module: torch.nn.Module, setup: dict[str, Any], is_whole: bool) -> None:
        self._module, self._setup, self._is_whole = module, setup, is_whole
        self._execution = EXECUTIONS[setup["execution"]]
        self._converted: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shapes = None
        if self._execution.keeps_shapes:
            bound = inspect.signature(self._module.forward).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
            shapes = tuple(tuple(tensor.shape) for _, tensor in nest.tensors_in((args, kwargs)))
        if shapes not in self._converted:
            self._converted[shapes] = self._convert(args, kwargs)
        return self._converted[shapes](*args, **kwargs)

    def _convert(self, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        def example() -> Any:
            return nest.mapped((args, kwargs), lambda name, tensor: tensor.clone())

        try:
            return self._execution.convert(self._module, self._setup, example)
        except Exception as error:
            if not self._is_whole:
                return self._module
            message = f"execution={self._setup['execution']} cannot take this model: {error}"
            raise SetupError(message.strip()) from None
