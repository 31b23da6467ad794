"""What a worker finds under `check_overwrites` and `check_nans`."""

from typing import NamedTuple

from .keys import Phase

STAGE = "overwrites"  # the name of this check's stage in a trace
KERNEL_ROLES = ("overwrite", "nan")  # the roles of these checks' findings, which need no arbiter

# The causes of `check_overwrites`.
GRADIENT, RESULT, SAVED = "overwritten_gradient", "overwritten_result", "overwritten_saved"
# Where the NaNs of a step come from.
GIVEN, OUTSIDE_DOMAIN, MADE = "given", "outside_domain", "made"


class Overwrite(NamedTuple):
    cause: str
    phase: Phase  # the pass that overwrites
    detail: str


class NanSource(NamedTuple):
    kind: str
    op: str = ""  # the op that made the first NaN, if it was seen
