"""The round-off of ordinary kernels in a narrower dtype, while the model itself sees only float64."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..base import compat
from ..base.recording import Recording
from ..base.tensors import is_real, overwrite
from ..protocol.records import CallRecord
from .jitter import rounds
from .point import Arithmetic

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


class OrdinaryKernels(Arithmetic):
    """Products are summed by torch's float32 kernels, and each op's result is rounded.

    A call that the candidate ran partly in float32, such as a norm, keeps float32 inside.
    """

    def __init__(self, recording: Recording, dtype: str, is_autocast: bool) -> None:
        super().__init__()
        self._recording, self._dtype, self._is_autocast = recording, dtype, is_autocast

    def covers(self, op: Any) -> bool:
        return super().covers(op) and rounds(op)

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if not self.covers(op) or compat.op_family(op) not in _PRODUCTS or compat.op_writes(op):
            return super().__call__(proceed, op, args, kwargs)
        is_cast = self._is_autocast and self._theirs().largest_parameter
        dtype = getattr(torch, self._dtype) if is_cast else torch.float32
        given = [arg.to(dtype).float() if is_real(arg) else arg for arg in args]
        result = proceed(op, given, kwargs).to(args[0].dtype)
        self.change_result(op, args, result)
        return result

    def change_result(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> None:
        is_narrow = "float32" not in (self._theirs().dtypes or ["float32"])
        overwrite(result, result.to(getattr(torch, self._dtype) if is_narrow else torch.float32))

    def _theirs(self) -> CallRecord:
        assert self.observer and self.observer.current
        return self._recording.call(self.observer.current.id)
