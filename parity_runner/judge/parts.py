"""Faults in one part of a tensor, such as a quiet channel or one token, which the figures for the whole hide.

A part is a suspect if its error is beyond the screen for its own size. It is a fault if that is beyond its
own deviation too, and comes again on other data. The deviation alone would convict Winograd and FFT kernels,
whose errors spread from the loud parts to the quiet ones.
"""

from collections.abc import Callable
from dataclasses import replace

from ..wording import subscript
from ..worker.protocol import thresholds as t
from ..worker.protocol.measurements import Figures, Place
from .bounds import larger
from .evidence import Finding, Observation
from .experiments import PARTS, PARTS_NUDGED
from .findings import acquitted
from .suspect import Suspect


def with_parts_judged(s: Suspect, whole: Finding, can_tell: bool) -> Finding:
    """`whole` has passed the tensor. Unless `can_tell`, what it excused would show in the parts too."""
    worst, screen = s.seen.statistics.worst_part, s.screen["rms"]
    if worst is None or s.seen.is_opaque or not can_tell:
        return _seeing_no_less_than(whole, _in_a_typical_element(s, whole))
    # A few elements next to a pole can swamp the whole, while most parts are sharp.
    may_be_sharp = whole.is_blind and s.seen.statistics.signal > t.MOST and s.errors["rms"] < t.BLIND
    weighed = s.seen.result(PARTS) if may_be_sharp or worst > t.PART_SCREEN * screen else None
    if weighed is None:
        return _seeing_no_less_than(whole, t.PART_DEVIATIONS * max(worst, screen))
    suspects = [
        (number, part) for number, part in enumerate(weighed["beyond"]) if part["error"] > _limit(s, part)
    ]
    for judge in (_wrong_again, _noisy_again, _untried):
        for number, part in suspects:
            if found := judge(s, number, part):
                return found
    if may_be_sharp and t.PART_DEVIATIONS * weighed["typical"] * s.scale < t.BLIND:
        whole = acquitted(s.seen, larger(s.bounds.rounding, s.errors), "rounding", screen)
    excused = [part["error"] for part in weighed["beyond"]]
    noisiest = t.PART_DEVIATIONS * max(weighed["noisiest"] * s.scale, screen)
    return _seeing_no_less_than(whole, max(noisiest, t.MARGIN * max(excused, default=0)))


def suspect_places(seen: Observation) -> list[Place]:
    return [part["place"] for weighed in seen.results(PARTS) for part in weighed["beyond"]]


def _limit(s: Suspect, part: Figures) -> float:
    return max(t.PART_SCREEN * s.screen["rms"], t.PART_DEVIATIONS * part["deviation"] * s.scale)


def _in_every_nudge(s: Suspect, number: int, holds: Callable[[Figures], bool]) -> bool:
    if not all(holds(trial["parts"][number]) for trial in s.seen.results(PARTS_NUDGED)):
        return False
    s.seen.need(PARTS_NUDGED, t.PART_NUDGES)
    return not s.seen.gave_up(PARTS_NUDGED)


def _is_a_factor(part: Figures) -> bool:
    return abs(part["factor"]) > t.MOSTLY_BIAS * part["error"]


def _wrong_again(s: Suspect, number: int, part: Figures) -> Finding | None:
    def comes_again(trial: Figures) -> bool:
        # A wrong factor stays the same factor even where a nudge changes the values altogether.
        same_factor = (
            _is_a_factor(part) and 1 / t.SAME_FACTOR < trial["factor"] / part["factor"] < t.SAME_FACTOR
        )
        return same_factor or t.SAME_AT_LEAST < trial["persistence"] < t.SAME_AT_MOST

    if not _in_every_nudge(s, number, comes_again):
        return None
    return _finding(s, part, "mismatch", "wrong_value", "comes again there on other data")


def _stands_out(s: Suspect, part: Figures) -> bool:
    """Whether it is more than another algorithm could make there, or carry over from the other parts."""
    is_far = part["error"] > t.OTHER_WORST * _limit(s, part)
    return is_far and part["of_whole"] > t.OTHER_WORST * s.bounds.reshuffled["rms"]


def _noisy_again(s: Suspect, number: int, part: Figures) -> Finding | None:
    if not (s.seen.decisions_shared and _stands_out(s, part)):  # hidden flips would be as large in any trial
        return None
    if not _in_every_nudge(s, number, lambda trial: trial["error"] > t.KEPT_ALONE * part["error"]):
        return None
    return _finding(s, part, "precision_loss", "unstable", "is noise that the other parts do not have")


def _untried(s: Suspect, number: int, part: Figures) -> Finding | None:
    if not s.seen.gave_up(PARTS_NUDGED) or not (_is_a_factor(part) or _stands_out(s, part)):
        return None
    return _finding(s, part, "inconclusive", "untried", "is beyond round-off, but the trials were not done")


def _finding(s: Suspect, part: Figures, verdict: str, cause: str, what: str) -> Finding:
    detail, limit = f"The error is in its part `{subscript(part['place'])}`, and {what}.", _limit(s, part)
    return Finding(verdict, cause, detail, "part", part["error"], limit, limit, part=tuple(part["place"]))


def _in_a_typical_element(s: Suspect, whole: Finding) -> float:
    """The wrong factor at which one element of typical size would pass the limit for the worst element."""
    excused = s.errors["peak"] * t.MARGIN if s.errors["peak"] > s.screen["peak"] else 0.0
    allowed = whole.allowance if whole.statistic in ("peak", "bulk") else None
    return 2 * max(s.screen["peak"], allowed or excused) if s.seen.size > 1 else 0.0


def _seeing_no_less_than(whole: Finding, factor: float) -> Finding:
    return replace(whole, smallest_visible_fault=max(whole.smallest_visible_fault or 0.0, factor))
