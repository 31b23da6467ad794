"""Whether two implementations are the same function, from how far apart they are in float64."""

import itertools
import math
from collections.abc import Sequence

from ..worker.protocol import thresholds as t
from ..worker.protocol.keys import (
    GRADIENT_ROLES,
    INNER_GRADIENT,
    OPERAND,
    ROOT,
    CallId,
    Key,
    is_within,
)
from ..worker.protocol.measurements import Counterpart, Measurement
from ..worker.protocol.messages import OtherDraw, Pairing
from .bounds import screen
from .classify import FLOAT32_CONSTANT
from .evidence import Finding, Observation
from .findings import acquitted, weighed
from .suspect import Suspect

OTHER_FORMULA = "other_formula"


def is_same(error: float) -> bool:
    return error <= t.SAME_FORMULA


def shows_the_difference(pairing: Pairing, direct: Sequence[Observation]) -> bool:
    """Whether the candidate is about as far off as its formula is in float64, beyond its own round-off."""
    errors = ((max(seen.errors.values()), screen(seen)["peak"]) for seen in direct if seen.measured)
    return any(error >= t.MOST * pairing.distance > t.MOST * limit for error, limit in errors)


def trusted(pairing: Pairing) -> list[Counterpart]:
    """The counterparts that mean the same on both sides, and so can place a difference in the results."""
    return [each for each in pairing.counterparts if _means_the_same(each, pairing)]


def _means_the_same(counterpart: Counterpart, pairing: Pairing) -> bool:
    key = counterpart.key
    if not counterpart.fits:
        is_made = key.role == "output" or (key.role == "input" and _gives_another_shape(key.call, pairing))
        return is_made and (key.module == ROOT or pairing.shapes_differ)
    # What the caller gives and gets is never in doubt, though a gradient of zero may be all round-off.
    if key.role in ("param_grad", OPERAND) or (key.module == ROOT and key.role != "grad_input"):
        return True
    # Flipped decisions can make gradients differ grossly, which says nothing of the forward pass.
    in_results = (
        pairing.distance if key.role in (*GRADIENT_ROLES, INNER_GRADIENT) else pairing.forward_distance
    )
    if counterpart.is_derived and counterpart.error > in_results:
        return False  # part of a later layer may have been folded into its weights
    if pairing.has_other_weights and key.role in ("input", "output"):  # it may be permuted or scaled
        return counterpart.error <= t.GROSS
    # A difference far above the results' is undone later, as when a scale has moved to the next layer.
    return counterpart.error <= max(t.GROSS, t.UNDONE * in_results)


def has_faded(counterpart: Counterpart, pairing: Pairing) -> bool:
    return counterpart.error > t.UNDONE * pairing.forward_distance


def _gives_another_shape(call: CallId, pairing: Pairing) -> bool:
    return any(each.key[:3] == (*call, "output") and not each.fits for each in pairing.counterparts)


def doubted(pairing: Pairing) -> list[Counterpart]:
    """The counterparts that differ far more than the results: another meaning, or a fault that fades."""
    forward = (each for each in pairing.counterparts if each.fits and each.key.role in ("input", "output"))
    return [
        each
        for each in forward
        if not _means_the_same(each, pairing) and not is_same(pairing.forward_distance)
    ]


def spoilt_by_anchoring(pairing: Pairing, observations: Sequence[Observation]) -> list[int]:
    """The positions of the tensors that agree far worse in this replay than when both sides run freely."""
    errors = _errors_in(observations)
    forward = (each for each in pairing.counterparts if each.key.role in ("input", "output"))
    return [e.position for e in forward if errors.get(e.key, 0) > t.SPOILT * max(e.error, t.SAME_FORMULA)]


def _errors_in(observations: Sequence[Observation]) -> dict[Key, float]:
    return {seen.key: seen.measured.rms if seen.measured else math.inf for seen in observations}


def behind_the_difference(
    pairing: Pairing, without: Sequence[Observation], with_all: Sequence[Observation]
) -> list[Counterpart]:
    """The doubted counterparts that do mean the same, from replays `without` and `with_all` of them anchored.

    Anchoring at a fault takes the error out of what follows. Anchoring at a tensor that means something else
    puts an error into the call that would have undone the difference.
    """
    errors = _errors_in(with_all)
    last = max(spoilt_by_anchoring(pairing, with_all), default=-1)
    left = [each for each in doubted(pairing) if each.position > last]
    modules = {
        seen.owner.module
        for seen in without
        if seen.phase == "forward" and seen.measured and not seen.key.is_result
        if seen.measured.rms > t.UNDONE * max(errors.get(seen.key, 0), t.SAME_FORMULA / t.UNDONE)
    }
    found: list[Counterpart] = []
    while modules:  # back through the calls that made them
        inside = {e.position for e in left if any(is_within(e.key.module, m) for m in modules)}
        found += [each for each in left if each.position in inside]
        modules = {each.key.module for each in left if each.position in inside and each.key.role == "output"}
        left = [each for each in left if each.position not in inside]
    return found


def first_other_shape(pairing: Pairing, observations: Sequence[Observation]) -> list[Counterpart]:
    """Where shapes first differ, if the first grossly wrong call got inputs of another shape."""
    gross = (s for s in observations if s.phase == "forward" and s.measured and s.measured.rms > t.GROSS)
    first = next(gross, None)
    inputs = [
        e for e in pairing.counterparts if first and e.key.call == first.owner and e.key.role == "input"
    ]
    if all(each.fits for each in inputs):
        return []
    start = min(each.position for each in inputs if not each.fits)
    outputs = sorted(
        (e for e in pairing.counterparts if e.key.role == "output" and e.position <= start),
        key=lambda e: e.position,
    )
    earliest = list(itertools.takewhile(lambda each: not each.fits, reversed(outputs)))[-1:]
    calls = [each.key.call for each in earliest]
    return [
        e
        for e in pairing.counterparts
        if e.key.call in calls and e.key.role in ("input", "output") and not e.fits
    ]


def assess_kept_gradient(error: float, pairing: Pairing) -> Finding | None:
    """Judge the gradient of a weight that each side keeps for itself, given that all else agrees."""
    if error <= t.UNDONE * max(pairing.distance, t.SAME_FORMULA):
        return None
    return Finding(
        "mismatch", OTHER_FORMULA, "Its weight gets another gradient than the reference's, or none."
    )


def without_zeros(gradients: Sequence[Observation]) -> list[Observation]:
    """Drop gradients that are truly zero: one formula gives exact zeros, and another float64's round-off."""
    largest = max((s.measured.scales[0] for s in gradients if s.measured and s.measured.signal), default=0.0)

    def is_zero(found: Measurement | None) -> bool:
        return (
            found is not None
            and not (found.signal or found.has_extremes)
            and found.max_abs <= t.SAME_FORMULA * largest
        )

    return [seen for seen in gradients if not is_zero(seen.measured)]


def assess_other_draw(draw: OtherDraw, pairing: Pairing) -> Finding:
    """Judge a draw whose argument differs between the sides: a mismatch, if nothing makes up for it."""
    detail = (
        f"It calls `{draw.key.op_family}` with {draw.theirs:.6g} as {draw.key.argument}, "
        f"and the reference with {draw.ours:.6g}."
    )
    if is_same(pairing.distance) or _keeps_another_share(pairing):
        return Finding("mismatch", OTHER_FORMULA, detail)
    return Finding("inconclusive", "unshared_draw", detail)


def _keeps_another_share(pairing: Pairing) -> bool:
    """Whether the masks' rates differ, which no scaling makes up for. p and 1 - p count as the same rate."""
    masks = [each for each in pairing.other_draws if each.key.op_family == "bernoulli"]
    theirs, ours = (
        [round(abs(p - 0.5), 6) for p in rates]
        for rates in ([m.theirs for m in masks], [m.ours for m in masks])
    )
    return sorted(theirs) != sorted(ours)


def weigh_formulas(seen: Observation, scale: float) -> Finding:
    """Judge the difference between two formulas in float64, by the round-off of the candidate's dtype."""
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
    if FLOAT32_CONSTANT.applies(s) and seen.is_within(s.noise_in("float32", t.MARGIN)):
        return FLOAT32_CONSTANT.finding(s)
    return weighed(seen, limits, "mismatch", OTHER_FORMULA)
