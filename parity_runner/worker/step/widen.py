"""Keeping a float64 reference in float64, where the model's code asks for less."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence
from unittest.mock import patch

import torch

from ..base import compat
from ..base.frames import is_called_by_us
from ..observe.custom_functions import around_custom_functions

_NARROW = {getattr(torch, name) for name in ("float32", "float16", "bfloat16") if hasattr(torch, name)}


class Widening:
    """An op handler. It leaves custom functions alone: their kernels may read raw float32 memory."""

    def __init__(self, was_float32: Callable[[torch.Tensor], bool]) -> None:
        """`was_float32` says whether the candidate's counterpart of a tensor had that dtype."""
        self._was_float32 = was_float32
        self._inside_custom_function = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _default_dtype(torch.float64), around_custom_functions(self._as_written), self._casts_in_place():
            yield

    @contextlib.contextmanager
    def _casts_in_place(self) -> Iterator[None]:
        """A float32 candidate's `x.float()` is x itself, so overwriting it changes x. Ours must be too."""

        def replacement(name: str, method: Any) -> Any:
            def cast(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                asked = [torch.float32] if name == "float" else [*args, *kwargs.values()]
                asked = [
                    each for each in asked if not (isinstance(each, torch.device) and each == tensor.device)
                ]
                is_same = len(asked) == 1 and asked[0] is torch.float32 and tensor.dtype == torch.float64
                is_the_models = not (self._inside_custom_function or is_called_by_us())
                if is_same and is_the_models and self._was_float32(tensor):
                    return tensor
                return method(tensor, *args, **kwargs)

            return cast

        with contextlib.ExitStack() as undo:
            for name in ("float", "to", "type") if compat.CAN_WATCH_OPS else ():
                undo.enter_context(
                    patch.object(torch.Tensor, name, replacement(name, getattr(torch.Tensor, name)))
                )
            yield

    def _as_written(self, cls: type, phase: str, run: Callable[[], Any], args: Any) -> Any:
        self._inside_custom_function += 1
        try:
            with _default_dtype(torch.float32):
                return run()
        finally:
            self._inside_custom_function -= 1

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if self._inside_custom_function or compat.op_writes(op) or op.is_view:
            return proceed(op, args, kwargs)
        if kwargs.get("dtype") in _NARROW:
            kwargs = {**kwargs, "dtype": torch.float64}
        return proceed(op, [_widened(arg) for arg in args], kwargs)


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
