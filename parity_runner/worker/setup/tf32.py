"""Reads and sets TF32, for which torch has two APIs: `allow_tf32`, and since 2.9 `fp32_precision`.

The kernels obey each operator's `fp32_precision`. But reading `allow_tf32` raises while the two disagree,
and `cudnn.flags()` and user code do read it. So both are set, the old one first.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, ContextManager, Sequence

import torch
import torch.backends.cudnn

from ..base import compat
from ..base.patching import setting
from ..base.tensors import is_real
from ..protocol.formats import obeys_tf32_switch


def flag(owner: Any, name: str) -> Any:
    """The flag's value, or None if this release lacks it. For cuBLAS's, old ones raise AssertionError."""
    try:
        return getattr(owner, name)
    except (AttributeError, AssertionError):
        return None


def allowed(family: str) -> bool | None:
    """Whether TF32 is on for "conv", "rnn" or "matmul". None where this release has no TF32."""
    operator = _operator(family)
    if operator is not None:
        return operator.fp32_precision == "tf32"
    owner = getattr(torch.backends.cuda, "matmul", None) if family == "matmul" else torch.backends.cudnn
    return getattr(owner, "allow_tf32", None)


def families() -> list[str]:
    """The op families that may now use TF32, on a device that has it."""
    # Without cuDNN, or for a shape that it refuses, convolutions and RNNs are matrix products.
    if allowed("matmul"):
        return ["conv", "matmul", "rnn"]
    return [family for family in ("conv", "rnn") if torch.backends.cudnn.enabled and allowed(family)]


def reaches(op: Any, args: Sequence[Any]) -> bool:
    """Whether this op may now use TF32. Another library's op may hold a matrix product that we cannot see."""
    if not any(is_real(arg) and arg.dtype == torch.float32 and not arg.is_cpu for arg in args):
        return False
    if op.namespace != "aten":
        return bool(allowed("matmul"))
    return any(obeys_tf32_switch(compat.op_family(op), family) for family in families())


def switches() -> tuple[bool, bool]:
    return bool(allowed("conv")), bool(allowed("matmul"))


def switched(wanted: tuple[bool, bool] | None = None) -> ContextManager[None]:
    """Set the `switches`, if given. They are put back afterwards, even if the model's code changed them."""
    return setting(switches, _set_switches, wanted or switches())


def _set_switches(wanted: tuple[bool, bool]) -> None:
    for setter, value, present in zip((set_for_cudnn, set_for_matmul), wanted, switches()):
        if value != present:
            setter(value, ExitStack())


def set_for_cudnn(wanted: bool, undo: ExitStack) -> bool:
    if allowed("conv") is None:
        return False
    cudnn = torch.backends.cudnn
    try:
        before = cudnn.allow_tf32
    except RuntimeError:  # the caller uses the new API, so the old flag is as shipped
        before = True
    operators = [operator for operator in map(_operator, ("conv", "rnn")) if operator is not None]
    for operator in operators:
        undo.callback(_restore, operator, operator.fp32_precision)
    undo.callback(setattr, cudnn, "allow_tf32", before)

    cudnn.allow_tf32 = wanted
    for operator in operators:
        operator.fp32_precision = "tf32" if wanted else "ieee"
    return True


def set_for_matmul(wanted: bool, undo: ExitStack) -> bool:
    if allowed("matmul") is None:
        return False
    matmul: Any = torch.backends.cuda.matmul
    if hasattr(torch, "set_float32_matmul_precision"):
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # as above
            before = "highest"
        for operator in (matmul, flag(torch.backends.mkldnn, "matmul")):
            if flag(operator, "fp32_precision"):
                undo.callback(_restore, operator, operator.fp32_precision)
        undo.callback(torch.set_float32_matmul_precision, before)
        # A caller's "high" or "medium" also narrows the CPU's products, and `allow_tf32` does not undo that.
        torch.set_float32_matmul_precision("highest")
    else:
        undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
    matmul.allow_tf32 = wanted
    return True


def _operator(family: str) -> Any:
    """The object that holds this family's `fp32_precision`, or None before 2.9."""
    operator = getattr(torch.backends.cuda if family == "matmul" else torch.backends.cudnn, family, None)
    return operator if flag(operator, "fp32_precision") else None


def _restore(operator: Any, precision: str) -> None:
    if operator.fp32_precision == precision:  # the old flag has put it back, and the two APIs agree
        return
    # What was read may have been inherited from the global setting. If so, let it inherit again.
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
