"""Floating-point formats, and the measures of error in them. Imports no torch, so the judge shares it."""

from typing import NamedTuple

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


def narrowest(*dtypes: str) -> str:
    return max(dtypes, key=lambda dtype: FORMATS[dtype].unit)
