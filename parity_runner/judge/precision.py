"""The precision that the user asked of one call."""

from collections.abc import Collection

from ..worker.protocol.formats import (
    FLOAT32_UNIT,
    FORMATS,
    TF32_UNIT,
    Precision,
    narrowest,
)
from ..worker.protocol.keys import Phase
from ..worker.protocol.records import CallRecord
from ..worker.protocol.schema import Setup


def precision_of(setup: Setup, call: CallRecord, phase: Phase, saw_ops: bool) -> Precision:
    plain = Precision.of(setup.dtype)
    asked = setup.autocast if plain.dtype != "float64" else None
    autocast = asked and _autocast_dtype(asked, call.dtypes if saw_ops else None)
    if autocast:
        dtype = narrowest(autocast, plain.dtype)
        unit = FORMATS[dtype].unit
        return Precision(dtype, unit, unit, FLOAT32_UNIT, f"autocast to {setup.autocast}")
    # A backward pass reads what the forward pass made.
    if plain.dtype == "float32" and {"forward", phase}.intersection(call.tf32_phases):
        return Precision(plain.dtype, TF32_UNIT, TF32_UNIT, FLOAT32_UNIT, "TF32")
    return plain


def _autocast_dtype(asked: str, dtypes: Collection[str] | None) -> str | None:
    """The dtype that autocast gave a call, if any. It may be finer than asked: cuDNN's RNNs take float16.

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
