"""The experiments that the judge asks for. `worker/experiments/` does them, and says how."""

from typing import NamedTuple

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import Precision


class Experiment(NamedTuple):
    name: str
    is_trial: bool = False  # both sides run the call on other data; otherwise the reference works alone
    jitter: float = 0.0  # times `flipping_amplitude`, if it is meant to flip decisions


NOISE = Experiment("noise")
FLIPS = Experiment("flips", jitter=1.0)
NEAR_TIES = Experiment("near_ties", jitter=t.NEAR_TIE_JITTER)
TIES = Experiment("ties")
ROUNDED = Experiment("rounded")
PARTS = Experiment("parts")
ELEMENTS = Experiment("elements")
NARROWINGS = Experiment("narrowings")

SAME = Experiment("same", is_trial=True)
NUDGED = Experiment("nudged", is_trial=True)
PARTS_NUDGED = Experiment("parts_nudged", is_trial=True)
PARTS_ORDINARY = Experiment("parts_ordinary", is_trial=True)
PARTS_RESCALED = Experiment("parts_rescaled", is_trial=True)
PARTS_INTEGER = Experiment("parts_integer", is_trial=True)
ORDINARY = Experiment("ordinary", is_trial=True)
SPARSE = Experiment("sparse", is_trial=True)
SPARSER = Experiment("sparser", is_trial=True)  # as SPARSE, for sums along a window
BALANCED = Experiment("balanced", is_trial=True)
RESCALED = Experiment("rescaled", is_trial=True)
COARSE = Experiment("coarse", is_trial=True)
INTEGER = Experiment("integer", is_trial=True)
# For each kind of value that a kernel may hold, a trial on either side of where that kind overflows.
EDGES_OF_RANGE = {
    kind: (Experiment(f"{kind}_fit", is_trial=True), Experiment(f"{kind}_overflow", is_trial=True))
    for kind in ("exponentials", "squares")
}


def flipping_amplitude(precision: Precision) -> float:
    """Jitter large enough to flip every decision that rounding may have flipped.

    A narrow dtype flips thousands, so any sample is a fair one. float32 flips a handful, and a sample
    needs many more to be sure of holding one as harmful as the worst of them.
    """
    return precision.unit if precision.is_narrow else t.WIDE_FLIPPING * precision.unit
