"""The precision that the user asked of one call."""

from collections.abc import Collection, Mapping

from ..worker.protocol.formats import (
    FLOAT32_UNIT,
    FORMATS,
    TF32_UNIT,
    Precision,
    narrowest,
    obeys_tf32_switch,
)
from ..worker.protocol.records import CallRecord
from ..worker.protocol.schema import Setup


def precision_of(
    setup: Setup,
    narrowed: Mapping[str, float],
    call: CallRecord,
    phase: str,
    saw_ops: bool,
) -> Precision:
    """`narrowed` gives the op families that could use TF32 as the job began."""
    plain = Precision.of(setup.dtype)
    asked = setup.autocast if plain.dtype != "float64" else None
    autocast = asked and _autocast_dtype(asked, call.dtypes if saw_ops else None)
    if autocast:
        dtype = narrowest(autocast, plain.dtype)
        unit = FORMATS[dtype].unit
        return Precision(dtype, unit, unit, FLOAT32_UNIT, f"autocast to {setup.autocast}")
    if plain.dtype == "float32" and _used_tf32(narrowed, call, phase, saw_ops):
        return Precision(plain.dtype, TF32_UNIT, TF32_UNIT, FLOAT32_UNIT, "TF32")
    return plain


def _autocast_dtype(asked: str, dtypes: Collection[str] | None) -> str | None:
    """A kernel may keep more digits than autocast asks for: cuDNN's RNNs always take float16.

    Where its ops went unseen, and so `dtypes` is None, any call may have been cast.
    """
    if dtypes is None:
        return asked
    used = [
        name
        for name in dtypes
        if name in FORMATS and FLOAT32_UNIT < FORMATS[name].unit <= FORMATS[asked].unit
    ]
    return narrowest(*used) if used else None


def _used_tf32(narrowed: Mapping[str, float], call: CallRecord, phase: str, saw_ops: bool) -> bool:
    if call.tf32_phases is not None:  # a backward pass reads what the forward pass made
        return bool({"forward", phase} & set(call.tf32_phases))
    # An older trace has only the job's switches.
    return any(not saw_ops or any(obeys_tf32_switch(op, family) for op in call.ops) for family in narrowed)
