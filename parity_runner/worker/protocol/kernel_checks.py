"""What a worker finds under `check_overwrites` and `check_nans`."""

from typing import NamedTuple

from .keys import Phase

STAGE = "overwrites"  # of a trace
KERNEL_ROLES = ("overwrite", "nan")  # of their findings, which are of no compared tensor and need no arbiter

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
    op: str = ""  # that gives the first, if one was seen to
