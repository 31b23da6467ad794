"""Faults in one part of a tensor, such as a quiet channel or one token, which the figures for the whole hide.

A part is a suspect if its error is beyond the screen for its own size. It is a fault if that is beyond its
own deviation too, and comes again on other data. The deviation alone would convict Winograd and FFT kernels,
whose errors spread from the loud parts to the quiet ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..wording import subscript
from ..worker.protocol import thresholds as t
from ..worker.protocol.measurements import Figures, Place
from .bounds import larger
from .evidence import Finding, Observation
from .experiments import PARTS, PARTS_INTEGER, PARTS_NUDGED, PARTS_ORDINARY, PARTS_RESCALED, TIES
from .findings import acquitted
from .suspect import Suspect

_IN_16_BITS = "comes of long sums that are kept in 16 bits"


@dataclass
class _Part:
    s: Suspect
    number: int  # among the figures of a trial
    figures: Figures
    may_last: bool  # the whole passed for an error that a nudge can leave in place, such as stagnation
    is_of_sums: bool  # the whole passed for the order of its sums

    @property
    def error(self) -> float:
        return self.figures["error"]

    @property
    def limit(self) -> float:
        by_deviation = t.PART_DEVIATIONS * self.figures["deviation"] * self.s.scale
        return max(t.PART_SCREEN * self.s.screen["rms"], by_deviation)

    @property
    def is_a_factor(self) -> bool:
        return abs(self.figures["factor"]) > t.MOSTLY_BIAS * self.error

    @property
    def needs_fresh_data(self) -> bool:
        """A saturated channel loses its digits alike after any nudge, by no more than the loud ones round."""
        return self.may_last or self.figures["of_whole"] <= t.PART_SCREEN * self.s.screen["rms"]

    @property
    def may_share_the_excuse(self) -> bool:
        """Whether what excused the whole could give this part its error, as far as its figures show."""
        if not self.may_last:
            return False
        # A flip takes whole elements away. That looks like a factor only where they are most of the part.
        may_be_a_flip = not self.s.seen.decisions_shared and self.error > t.MOSTLY_BIAS
        return not self.is_a_factor or may_be_a_flip or self.error <= self.s.bounds.stalling["peak"]

    def comes_of_its_sums(self) -> bool:
        """Sums are longer in some parts than in others, and the terms that one swallows outlast a nudge."""
        seen = self.s.seen
        if not self.is_of_sums or self.error > self.s.bounds.any_order["peak"]:
            return False
        is_rescaled = seen.phase == "backward" and seen.result(PARTS_RESCALED) is not None
        if is_rescaled and self._rounds_its_partial_sums():
            return True
        if self.error > t.PART_SCREEN * self.s.errors["rms"]:
            return False
        if not self.is_a_factor:
            return not is_rescaled
        # Stagnation is a factor too, at any scale. But on other values it is another one.
        seen.need(PARTS_ORDINARY, 2)
        trials = [found["parts"][self.number] for found in seen.results(PARTS_ORDINARY)]
        return bool(trials) and not any(map(self.has_its_factor_in, trials))

    def _rounds_its_partial_sums(self) -> bool:
        """With the gradient rescaled, a sum's error changes and stays large, and its results keep all digits.

        A fault comes again in proportion, a clamp's error goes, and a cast leaves few digits.
        """
        seen = self.s.seen
        for found, factor in zip(seen.results(PARTS_RESCALED), t.RESCALINGS, strict=False):
            trial = found["parts"][self.number]
            if trial["grid"] >= t.CLEARLY_COARSER * self.s.unit and trial["present"] >= t.MANY:
                return False
            stays_large = trial["error"] > max(t.KEPT * self.error, self.limit / t.PART_SCREEN)
            if stays_large and trial["persistence"] < t.SAME_AT_LEAST * factor:
                return True
        seen.need(PARTS_RESCALED, len(t.RESCALINGS))
        return False

    def is_right_in_short_sums(self) -> bool:
        """Only where its sums are kept in 16 bits. Such a trial is mostly zeros, and may leave it empty."""
        seen = self.s.seen
        if not (self.is_of_sums and seen.is_narrow_parameter_gradient):
            return False
        trials = [found["parts"][self.number] for found in seen.results(PARTS_INTEGER)]
        if filled := [trial for trial in trials if trial["filled"]]:
            return all(trial["error"] < t.KEPT_ALONE * self.error for trial in filled)
        seen.need(PARTS_INTEGER, t.SAMPLES_OF_ONE)
        return False

    def stands_out(self) -> bool:
        """Whether it is more than another algorithm could make there, or carry over from the other parts."""
        is_far = not self.may_last and self.error > t.OTHER_WORST * self.limit
        return is_far and self.figures["of_whole"] > t.OTHER_WORST * self.s.bounds.reshuffled["rms"]

    def in_every_nudge(self, holds: Callable[[Figures], bool]) -> bool:
        seen = self.s.seen
        if not all(holds(trial["parts"][self.number]) for trial in seen.results(PARTS_NUDGED)):
            return False
        seen.need(PARTS_NUDGED, t.PART_NUDGES)
        return not seen.gave_up(PARTS_NUDGED)

    def has_its_factor_in(self, trial: Figures) -> bool:
        """A wrong factor stays the same factor even where a trial changes the values altogether."""
        return (
            self.is_a_factor and t.SAME_AT_LEAST < trial["factor"] / self.figures["factor"] < t.SAME_AT_MOST
        )

    def lasts(self) -> bool:
        return self.in_every_nudge(
            lambda trial: (
                self.has_its_factor_in(trial) or t.SAME_AT_LEAST < trial["persistence"] < t.SAME_AT_MOST
            )
        )

    def shows_on_ordinary_values(self) -> bool:
        """A part's true values may cancel by chance in a trial, so a small error must show in two."""
        seen = self.s.seen
        trials = [found["parts"][self.number] for found in seen.results(PARTS_ORDINARY)]
        least = t.MOST * min(self.error, 1.0)
        if not all(self.has_its_factor_in(trial) or trial["error"] > least for trial in trials):
            return False
        may_be_chance = self.may_last and self.error < t.OTHER_WORST * self.limit
        seen.need(PARTS_ORDINARY, 2 if may_be_chance else 1)
        return bool(trials)

    def finding(self, verdict: str, cause: str, what: str) -> Finding:
        place = self.figures["place"]
        detail = f"The error is in its part `{subscript(place)}`, and {what}."
        return Finding(verdict, cause, detail, "part", self.error, self.limit, self.limit, part=tuple(place))


def _wrong_again(part: _Part) -> Finding | None:
    if not part.lasts() or (part.needs_fresh_data and not part.shows_on_ordinary_values()):
        return None
    if part.comes_of_its_sums():
        return None
    if part.is_right_in_short_sums():
        return part.finding("precision_loss", "accumulator", _IN_16_BITS)
    # No nudge changes how its weights were rounded, and on similar inputs that looks like a small factor.
    if part.s.seen.is_quantized and not (part.is_a_factor and part.error > t.FEWEST_DIGITS):
        return part.finding("precision_loss", "quantization", "comes of quantising")
    return part.finding("mismatch", "wrong_value", "comes again there on other data")


def _noisy_again(part: _Part) -> Finding | None:
    if not (part.s.seen.decisions_shared and part.stands_out()):  # hidden flips are as large in any trial
        return None
    if not part.in_every_nudge(lambda trial: trial["error"] > t.KEPT_ALONE * part.error):
        return None
    if part.is_of_sums and part.s.seen.is_narrow_parameter_gradient:
        return part.finding("precision_loss", "accumulator", _IN_16_BITS)
    return part.finding("precision_loss", "unstable", "is noise that the other parts do not have")


def _untried(part: _Part) -> Finding | None:
    seen = part.s.seen
    is_untried = seen.gave_up(PARTS_NUDGED) or (seen.gave_up(PARTS_ORDINARY) and part.lasts())
    if not is_untried or part.may_share_the_excuse or not (part.is_a_factor or part.stands_out()):
        return None
    return part.finding("inconclusive", "untried", "is beyond round-off, but the trials were not done")


def with_parts_judged(s: Suspect, whole: Finding, may_last: bool) -> Finding:
    """`whole` has passed the tensor."""
    worst, screen = s.seen.statistics.worst_part, s.screen["rms"]
    is_in_ties = s.seen.tries(TIES) and s.went_to_an_equal()  # which showed that nothing else is wrong
    if worst is None or s.seen.is_opaque or is_in_ties:
        return _seeing_no_less_than(whole, _in_a_typical_element(s, whole))
    # A few elements next to a pole can swamp the whole, while most parts are sharp.
    may_be_sharp = whole.is_blind and s.seen.statistics.signal > t.MOST and s.errors["rms"] < t.BLIND
    weighed = s.seen.result(PARTS) if may_be_sharp or worst > t.PART_SCREEN * screen else None
    if weighed is None:
        return _seeing_no_less_than(whole, t.PART_DEVIATIONS * max(worst, screen))
    is_of_sums = whole.cause == "summation_order"
    parts = [_Part(s, n, figures, may_last, is_of_sums) for n, figures in enumerate(weighed["beyond"])]
    for judge in (_wrong_again, _noisy_again, _untried):
        for part in parts:
            if part.error > part.limit and (found := judge(part)):
                return found
    if may_be_sharp and t.PART_DEVIATIONS * weighed["typical"] * s.scale < t.BLIND:
        whole = acquitted(s.seen, larger(s.bounds.rounding, s.errors), "rounding", screen)
    noisiest = t.PART_DEVIATIONS * max(weighed["noisiest"] * s.scale, screen)
    return _seeing_no_less_than(whole, max([noisiest, *(t.MARGIN * part.error for part in parts)]))


def suspect_places(seen: Observation) -> list[Place]:
    return [part["place"] for weighed in seen.results(PARTS) for part in weighed["beyond"]]


def _in_a_typical_element(s: Suspect, whole: Finding) -> float:
    """The wrong factor at which one element of typical size would pass the limit for the worst element."""
    excused = s.errors["peak"] * t.MARGIN if s.errors["peak"] > s.screen["peak"] else 0.0
    allowed = whole.allowance if whole.statistic in ("peak", "bulk") else None
    return 2 * max(s.screen["peak"], allowed or excused) if s.seen.size > 1 else 0.0


def _seeing_no_less_than(whole: Finding, factor: float) -> Finding:
    return replace(whole, smallest_visible_fault=max(whole.smallest_visible_fault or 0.0, factor))
