"""What keeps a run from passing though no tensor failed: the results that could not be compared."""

from collections.abc import Sequence

from ..worker.protocol import thresholds as t
from ..worker.protocol.keys import ROOT, CallId, Phase
from ..worker.protocol.measurements import SharedNan
from ..worker.protocol.messages import Replayed
from .combine import Judged
from .evidence import Finding, Observation


def gap(phase: Phase, cause: str, detail: str) -> Judged:
    """An `inconclusive` finding for something that could not be checked. `detail` becomes the summary."""
    return Judged.of_call(CallId(ROOT, 0), "gap", cause, phase, Finding("inconclusive", cause, detail))


def gaps_in(replayed: Replayed, observations: Sequence[Observation], backward: bool) -> list[Judged]:
    gaps = [
        gap(
            "forward",
            "unread",
            f"The output `{name}` is a {kind}, which cannot be read, so it was not compared.",
        )
        for name, kind in replayed.unread.items()
    ]
    given = [seen for seen in observations if seen.is_given]
    if given and not any(seen.size for seen in given):
        gaps.append(gap("forward", "empty", "The batch is empty, so no value was compared."))
    if replayed.header.lacks_gradient and backward:
        detail = "The loss has no gradient, so no backward pass was compared. To skip it, set backward=false."
        gaps.append(gap("backward", "no_gradient", detail))
    return gaps


def gaps_of_nans(nan: SharedNan, start: str) -> list[Judged]:
    """A gap if NaNs on both sides fill most outputs or gradients. `start` says where they begin."""
    shares: Sequence[tuple[Phase, str, float]] = (
        ("forward", "outputs", nan.share_of_outputs),
        ("backward", "gradients", nan.share_of_gradients),
    )
    for phase, kind, share in shares:
        if share > t.MOSTLY_NAN:
            return [gap(phase, "shared_nan", f"{start} They fill {share:.0%} of the {kind}.")]
    return []
