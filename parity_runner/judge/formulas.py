"""Whether two implementations are the same function, from how far apart they are in float64."""

from collections.abc import Sequence

from ..worker.protocol.keys import GRADIENT_ROLES, INNER_GRADIENT, ROOT
from ..worker.protocol.measurements import Counterpart, Measurement
from ..worker.protocol.messages import OtherDraw, Pairing
from . import thresholds as t
from .evidence import Finding, Observation
from .findings import acquitted, weighed
from .suspect import Suspect

OTHER_FORMULA = "other_formula"


def is_same(error: float) -> bool:
    return error <= t.SAME_FORMULA


def trusted(pairing: Pairing) -> list[Counterpart]:
    """The counterparts that mean the same on both sides, and so can place a difference in the results."""
    return [each for each in pairing.counterparts if _means_the_same(each, pairing)]


def _means_the_same(counterpart: Counterpart, pairing: Pairing) -> bool:
    key = counterpart.key
    if not counterpart.fits:
        return key.role == "output" and (key.module == ROOT or pairing.shapes_differ)
    # What the caller gives and gets is never in doubt, though a gradient of zero may be all round-off.
    if key.role == "param_grad" or (key.module == ROOT and key.role != "grad_input"):
        return True
    # Flipped decisions can make gradients differ grossly, which says nothing of the forward pass.
    in_results = (
        pairing.distance if key.role in (*GRADIENT_ROLES, INNER_GRADIENT) else pairing.forward_distance
    )
    if counterpart.is_derived:  # it may have taken on part of a later layer's work, however little
        return counterpart.error <= in_results
    # A later call undoes such a difference, as when a scale has moved from one layer to the next.
    return counterpart.error <= max(t.GROSS, t.UNDONE * in_results)


def without_zeros(gradients: Sequence[Observation]) -> list[Observation]:
    """One formula may give exact zeros where another leaves float64's round-off, and no jitter shows that."""
    largest = max((s.measured.scales[0] for s in gradients if s.measured and s.measured.signal), default=0.0)

    def is_zero(found: Measurement | None) -> bool:
        return (
            found is not None
            and not (found.signal or found.has_extremes)
            and found.max_abs <= t.SAME_FORMULA * largest
        )

    return [seen for seen in gradients if not is_zero(seen.measured)]


def assess_other_draw(draw: OtherDraw, pairing: Pairing) -> Finding:
    """If the results agree on the same draw, nothing makes up for the other argument."""
    detail = (
        f"It calls `{draw.key.op_family}` with {draw.theirs:.6g} as {draw.argument}, "
        f"and the reference with {draw.ours:.6g}."
    )
    if is_same(pairing.distance):
        return Finding("mismatch", OTHER_FORMULA, detail)
    return Finding("inconclusive", "unshared_draw", detail)


def weigh_formulas(seen: Observation, scale: float) -> Finding:
    """`seen` has the difference in float64, and the candidate's precision."""
    s = Suspect(seen, scale)
    limits, conditioning = s.screen, 1.0
    if not seen.is_within(limits):
        limits, conditioning = s.bounds.rounding, s.bounds.noise["rms"] / s.unit
    if is_same(max(s.errors.values()) / max(conditioning, 1.0)):
        return acquitted(seen, limits, "rounding")
    if not seen.is_within(limits) and seen.phase == "backward" and not seen.decisions_shared:
        limits = s.harm_of_flips()
    if seen.is_within(limits):
        return acquitted(seen, limits, OTHER_FORMULA)
    return weighed(seen, limits, "mismatch", OTHER_FORMULA)
