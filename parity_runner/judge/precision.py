"""The precision that the user asked of one call."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..worker.formats import FORMATS, narrowest

_SINGLE = FORMATS["float32"].unit
_TF32_OPS = {"conv": "convolution", "matmul": "mm$|attention", "rnn": "rnn"}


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
    setup: Mapping[str, Any], narrowed: Mapping[str, float], call: Mapping[str, Any], saw_ops: bool
) -> Precision:
    """`narrowed` gives the op families that may use TF32. Where ops went unseen, any call may hold one."""
    plain = Precision.of(setup["dtype"])
    autocast = setup["autocast"] if setup["dtype"] != "float64" else None
    if autocast and (not saw_ops or autocast in call.get("dtypes", [autocast])):
        dtype = narrowest(autocast, setup["dtype"])
        unit = FORMATS[dtype].unit
        return Precision(dtype, unit, unit, _SINGLE, f"autocast to {autocast}")
    for family, unit in narrowed.items():
        if not saw_ops or any(re.search(_TF32_OPS[family], op) for op in call.get("ops", ())):
            return Precision(plain.dtype, unit, unit, _SINGLE, "TF32")
    return plain
