"""The precision that the user asked of one call."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..worker.protocol.formats import FORMATS, TF32_UNIT, narrowest, obeys_tf32_switch

_SINGLE = FORMATS["float32"].unit


class Precision(NamedTuple):
    dtype: str
    unit: float  # of one rounding of a result
    operand_unit: float  # of the roundings inside a kernel
    accumulator_unit: float
    allowed: str | None = None  # the narrowing that the user switched on, if it applies to this call

    @property
    def is_narrow(self) -> bool:
        return self.unit > _SINGLE

    @classmethod
    def of(cls, dtype: str) -> "Precision":
        unit = FORMATS[dtype].unit
        return cls(dtype, unit, min(unit, _SINGLE), min(unit, _SINGLE))


def precision_of(
    setup: Mapping[str, Any],
    narrowed: Mapping[str, float],
    call: Mapping[str, Any],
    phase: str,
    saw_ops: bool,
) -> Precision:
    """`narrowed` gives the op families that could use TF32 as the job began."""
    plain = Precision.of(setup["dtype"])
    autocast = _autocast_dtype(setup, call.get("dtypes") if saw_ops else None)
    if autocast:
        dtype = narrowest(autocast, setup["dtype"])
        unit = FORMATS[dtype].unit
        return Precision(dtype, unit, unit, _SINGLE, f"autocast to {setup['autocast']}")
    if setup["dtype"] == "float32" and _used_tf32(narrowed, call, phase, saw_ops):
        return Precision(plain.dtype, TF32_UNIT, TF32_UNIT, _SINGLE, "TF32")
    return plain


def _autocast_dtype(setup: Mapping[str, Any], dtypes: Collection[str] | None) -> str | None:
    """A kernel may keep more digits than autocast asks for: cuDNN's RNNs always take float16.

    Where its ops went unseen, and so `dtypes` is None, any call may have been cast.
    """
    asked = setup["autocast"] if setup["dtype"] != "float64" else None
    if asked is None or dtypes is None:
        return asked
    used = [
        name for name in dtypes if name in FORMATS and _SINGLE < FORMATS[name].unit <= FORMATS[asked].unit
    ]
    return narrowest(*used) if used else None


def _used_tf32(narrowed: Mapping[str, float], call: Mapping[str, Any], phase: str, saw_ops: bool) -> bool:
    if "tf32_phases" in call:  # a backward pass reads what the forward pass made
        return bool({"forward", phase} & set(call["tf32_phases"]))
    # An older trace has only the job's switches.
    ops = call.get("ops", ())
    return any(not saw_ops or any(obeys_tf32_switch(op, family) for op in ops) for family in narrowed)
