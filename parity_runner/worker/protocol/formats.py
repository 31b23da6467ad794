"""Floating-point formats, and the measures of error in them."""

import re
from typing import Iterable, NamedTuple, Optional

# The relative errors that the judge weighs, each blind to something that another sees.
STATISTICS = ("rms", "bias", "peak", "bulk")


class Format(NamedTuple):
    unit: float  # the largest relative error of one rounding
    largest: float
    floor: float  # below this size, underflow costs more than rounding does


# Many kernels flush subnormals to zero, except in float16, where they are too common to lose.
FORMATS = {
    "float64": Format(2.0**-53, 1.7976931348623157e308, 1e-140),
    "float32": Format(2.0**-24, 3.4028234663852886e38, 2.0**-102),
    "float16": Format(2.0**-11, 65504.0, 2.0**-14),
    "bfloat16": Format(2.0**-8, 3.3895313892515355e38, 2.0**-118),
}

AS_BUILT = "as_built"  # as a side's dtype: each tensor keeps the one that the model gave it
FLOAT32_UNIT = FORMATS["float32"].unit


class Precision(NamedTuple):
    """What the user asked of one call."""

    dtype: str
    unit: float  # the relative error of one rounding of a result
    operand_unit: float  # the same for the roundings inside a kernel
    accumulator_unit: float
    allowed: Optional[str] = None  # the narrowing that the user switched on, if it applies to this call

    @property
    def is_narrow(self) -> bool:
        return self.unit > FLOAT32_UNIT

    @classmethod
    def of(cls, dtype: str) -> "Precision":
        unit = FORMATS[dtype].unit
        return cls(dtype, unit, min(unit, FLOAT32_UNIT), min(unit, FLOAT32_UNIT))


TF32_UNIT = 2.0**-11
# The ops that obey each of torch's TF32 switches. Many call a matrix product from inside their kernel.
_TF32_OPS = {
    "conv": re.compile("convolution"),
    "rnn": re.compile("rnn"),
    "matmul": re.compile(
        r"mm$|mm_activation|linear$|multi_head_attention|transformer_encoder|_euclidean_dist|_cdist_forward"
        r"|conv_tbc|affine_grid|matrix_exp|linalg_pinv"
    ),
}


def obeys_tf32_switch(op_family: str, switch: str) -> bool:
    return bool(_TF32_OPS[switch].search(op_family))


def narrowest(*dtypes: str) -> str:
    return max(dtypes, key=lambda dtype: FORMATS[dtype].unit)


def nominal(dtype: str, built: Iterable[str]) -> str:
    """The one format that stands for a side's dtype. `built` are the dtypes of its tensors."""
    if dtype != AS_BUILT:
        return dtype
    return narrowest(*([name for name in built if name in FORMATS] or ["float32"]))
