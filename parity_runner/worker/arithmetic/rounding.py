"""Rounding to a narrower dtype: of values, so that every side can hold them, and of each op's result."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch

from ..base import compat
from ..base.frames import source_line
from ..base.tensors import is_real, is_strided, overwrite
from ..protocol.formats import FORMATS, narrowest, nominal
from ..protocol.keys import CallId
from .point import Arithmetic


def dtype_for(built: str, of_sides: Sequence[str]) -> str:
    return narrowest(*(nominal(dtype, [built]) for dtype in of_sides))


def rounded(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = tensor.detach().cpu().to(torch.float64 if dtype == "float64" else torch.float32)
    if dtype in ("float32", "float64") or not values.numel() or not is_strided(values):
        return values
    largest = FORMATS[dtype].largest
    if not -largest <= float(values.min()) <= float(values.max()) <= largest:
        # A mask of float32's lowest value should stay finite, as one made in this dtype would.
        values = torch.where(values.abs() < np.inf, values.clamp(-largest, largest), values)
    if dtype == "float16" or compat.RELEASE >= (1, 10):
        return values.to(getattr(torch, dtype))
    bits = values.contiguous().view(-1).numpy().view(np.uint32)  # this release cannot round to bfloat16
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return torch.from_numpy(nearest.view(np.float32)).view(values.shape)


class Rounding(Arithmetic):
    def __init__(self, call: CallId | None, dtype: str) -> None:
        super().__init__(call)
        self._dtype = getattr(torch, dtype)
        self.overflow: dict[str, Any] | None = None  # the first op with a value that is too large

    def operands(self, op: Any, args: Sequence[Any]) -> list[Any]:
        """Let an operand overflow as autocast's cast would make it. The reference makes no such cast."""
        return [
            arg.to(self._dtype).to(arg.dtype) if is_real(arg) and self._overflows(op, arg) else arg
            for arg in args
        ]

    def change_result(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> None:
        self._overflows(op, result)
        overwrite(result, result.to(self._dtype))

    def _overflows(self, op: Any, values: torch.Tensor) -> bool:
        is_too_large = bool(((values.to(self._dtype).abs() == math.inf) & (values.abs() < 1e300)).any())
        if is_too_large and not self.overflow:
            current = self.observer.current if self.observer else None
            self.overflow = {
                "op": compat.op_name(op),
                "source": source_line() or (current and current.source),
            }
        return is_too_large
