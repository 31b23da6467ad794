"""Computing the ATen ops that have no float64 kernel, or an inexact one, for a reference."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, Callable, Sequence

import torch

from ..base import compat, nest
from ..base.recording import Recording
from ..protocol.schema import Job

_REFUSES_FLOAT64 = re.compile(r"\b(double|float\d*|dtype)\b", re.IGNORECASE)
# The kernels whose 1/6 is a float32 constant in every dtype. torch's decompositions of them are exact.
_INEXACT_ON_CPU = ("hardsigmoid_backward",)
_INEXACT_ELSEWHERE = (*_INEXACT_ON_CPU, "hardsigmoid", "hardswish")
_DISTANCES: dict[str, Callable[..., Any]] = {
    "_cdist_backward": lambda *given: torch.cdist(*given),
    "_pdist_backward": lambda *given: torch.pdist(*given),
}


def exact_form_of(op: Any, device: torch.device) -> Callable[..., Any] | None:
    """A decomposition to use in place of the op's float64 kernel. None if that kernel is exact."""
    inexact = _INEXACT_ON_CPU if device.type == "cpu" else _INEXACT_ELSEWHERE
    return compat.decomposition_of(op) if compat.op_family(op) in inexact else None


def grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor:
    """`torch._grouped_mm`. A 2-D operand is cut into groups at `offs`; a 3-D one has a matrix per group."""
    if offs is None:
        return a @ b
    groups = [slice(start, end) for start, end in zip([0, *offs.tolist()], offs.tolist())]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(a.size(-2), b.size(-1))
    for index, group in enumerate(groups):
        if a.dim() == 2:
            result[group] = a[group] @ b[index]
        else:
            result[:, group] = a[index] @ b[:, group]
    return result


def _with_own_distances(family: str, args: Sequence[Any]) -> Sequence[Any]:
    """With p=inf, the backward kernel looks for the difference that equals the distance.

    The saved distance has been anchored to the candidate's, which was rounded and so equals none.
    """
    if family not in _DISTANCES or args[-2] != math.inf:
        return args
    return [*args[:-1], _DISTANCES[family](*args[1:-1])]


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm": grouped_mm,
    "aten._assert_tensor_metadata": lambda *args, **kwargs: None,  # exported programs insist on their dtypes
}


class Float64Ops:
    """An op handler. It takes a formula of ours, else torch's decomposition, else runs the op in float32.

    A user's own op is left to raise: in float32 it would only be compared with itself.
    """

    def __init__(self, in_float32: set[str], followed: Recording | None, job: Job) -> None:
        """The ops that fall back to float32 are added to `in_float32`."""
        self._in_float32, self._followed = in_float32, followed
        is_traced_only = job.execution == "compile" and "eager" in job.compile.backend
        self._keeps_kernels = job.execution == "eager" or is_traced_only

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name = compat.op_name(op)
        if name in FORMULAS:
            return FORMULAS[name](*args, **kwargs)
        device = getattr(args[0], "device", None) if args else None
        exact = exact_form_of(op, device) if device else None
        if exact and not self._shares_kernel(op, args[0]):
            return exact(*args, **kwargs)
        try:
            return proceed(op, _with_own_distances(compat.op_family(op), args), kwargs)
        except (RuntimeError, NotImplementedError) as error:
            dtypes = {t.dtype for _, t in nest.tensors_in((args, kwargs)) if t.is_floating_point()}
            is_refused = dtypes == {torch.float64} and _REFUSES_FLOAT64.search(str(error))
            if not is_refused or op.namespace != "aten" or compat.op_writes(op):
                raise
        decomposition = compat.decomposition_of(op)
        if decomposition:
            with contextlib.suppress(RuntimeError, NotImplementedError):
                return decomposition(*args, **kwargs)
        result = proceed(op, *_cast((list(args), kwargs), torch.float32))
        self._in_float32.add(name)
        return _cast(result, torch.float64)

    def _shares_kernel(self, op: Any, operand: torch.Tensor) -> bool:
        """Whether a float64 candidate ran this very kernel. We must then too, to get the same bits."""
        if self._followed is None:
            return False
        header, family = self._followed.header, compat.op_family(op)
        if header.dtype != "float64" or not str(header.device).startswith(operand.device.type):
            return False
        names = (name for call in self._followed.calls.values() for name in call.ops)
        if header.units or not header.saw_ops:  # a converted program's ops go unseen
            return self._keeps_kernels
        return any(name.split(".")[-1].rstrip("_") == family for name in names)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return nest.mapped(value, lambda name, tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
