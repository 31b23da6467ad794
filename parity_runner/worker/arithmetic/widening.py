"""Keeping a float64 reference in float64, where the model's code asks for less."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, Sequence
from unittest.mock import patch

import torch

from ..base import compat
from ..base.frames import is_called_by_us
from ..base.patching import setting
from ..observe.custom_functions import around_custom_functions
from ..protocol.keys import Phase
from .point import Arithmetic

_NARROW = {getattr(torch, name) for name in ("float32", "float16", "bfloat16") if hasattr(torch, name)}


class Widening(Arithmetic):
    """Runs each op in float64, but for those in custom functions, whose kernels may read raw float32."""

    changes_results = False

    def __init__(self, was_float32: Callable[[torch.Tensor], bool]) -> None:
        """`was_float32` says whether the candidate's counterpart of a tensor had that dtype."""
        super().__init__()
        self._was_float32 = was_float32
        self._inside_custom_function = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _default_dtype(torch.float64), around_custom_functions(self._as_written), self.casts_in_place():
            yield

    def casts_in_place(self) -> ContextManager[Any]:
        """For a float32 candidate `x.float()` is x itself, and writing to it changes x. Make it so here."""

        def replacement(name: str) -> Any:
            method = getattr(torch.Tensor, name)

            def cast(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                is_cast = name == "float" or any(each is torch.float32 for each in (*args, *kwargs.values()))
                is_the_models = not (self._inside_custom_function or is_called_by_us())
                if is_cast and is_the_models and tensor.dtype == torch.float64 and self._was_float32(tensor):
                    if name == "float":
                        return tensor
                    args = tuple(map(_widened, args))
                    kwargs = {key: _widened(each) for key, each in kwargs.items()}
                return method(tensor, *args, **kwargs)

            return cast

        casts = {name: replacement(name) for name in ("float", "to", "type")}
        return patch.multiple(torch.Tensor, **casts) if compat.CAN_WATCH_OPS else contextlib.nullcontext()

    def _as_written(self, cls: type, phase: Phase, run: Callable[[], Any], args: Any) -> Any:
        self._inside_custom_function += 1
        try:
            with _default_dtype(torch.float32):
                return run()
        finally:
            self._inside_custom_function -= 1

    def covers(self, op: Any) -> bool:
        return not (self._inside_custom_function or compat.op_writes(op) or op.is_view)

    def operands(self, op: Any, args: Sequence[Any]) -> list[Any]:
        return [
            arg.double() if isinstance(arg, torch.Tensor) and arg.dtype in _NARROW else arg for arg in args
        ]

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**kwargs, "dtype": torch.float64} if kwargs.get("dtype") in _NARROW else kwargs


def _default_dtype(dtype: torch.dtype) -> ContextManager[None]:
    return setting(torch.get_default_dtype, torch.set_default_dtype, dtype)


def _widened(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
