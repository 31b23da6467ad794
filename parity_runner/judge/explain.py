"""The calibrated policy: an error passes only if some innocent explanation predicts its size.

Each step either decides or asks for an experiment, and the judge is called again with its result.
"""

from ..worker.protocol.formats import FORMATS
from .bounds import MARGIN, Bounds, bounds, flipping_amplitude, larger, screen, times
from .evidence import Finding, Limits, Observation, Request
from .findings import acquitted, weighed
from .symptoms import Needs, Symptoms, need

_NOISE_SAMPLES = 3  # before a conviction that another sample could overturn
_BEYOND_CHANCE = 30.0
_FLIP_SAMPLES = 4
# A constant that was rounded down also pulls results toward zero, but cuts at most 9 in 10 of them.
_ALWAYS = 0.98
_CAST_MARGIN = 8.0  # a cast may also narrow the sums behind it
_UNUSUAL = 1.5 / MARGIN  # of the limit for rounding: one and a half times the noise
_A_WHOLE_GRADIENT = 0.1  # an element that lost or gained one is off by more than this
_MORE_THAN_FLIPS = 0.1  # flipped decisions move a whole program's gradients by percents
_HOW_DIGITS_ARE_LOST = {
    "unstable": "Its error is noise, far above a stable formula's.",
    "narrowing": "It keeps fewer digits of its operands or its result than it was given.",
    "accumulator": "Short sums are right, and long ones lose digits.",
}


def explain(observation: Observation, scale: float = 1.0) -> Finding | Request:
    limits = times(screen(observation), scale)
    if scale <= 1 and (observation.statistics.get("share_cut") or 0) >= _ALWAYS:
        detail = "It cuts toward zero where it should round, so its errors add up from layer to layer."
        return Finding("precision_loss", "truncation", detail, "bias", observation.errors["bias"])
    if observation.is_within(limits):
        return acquitted(observation, limits, "rounding")
    try:
        need(observation, "noise")
        return _Inquiry(observation, limits, bounds(observation, scale)).finding()
    except Needs as needs:
        return Request(needs.experiment)


class _Inquiry:
    def __init__(self, observation: Observation, screened: Limits, predicted: Bounds) -> None:
        self._seen, self._screen, self._bounds = observation, screened, predicted
        self._error = Symptoms(observation, predicted)

    def finding(self) -> Finding:
        seen, predicted, error = self._seen, self._bounds, self._error
        if not error.failing:
            return self._fault_within_noise() or acquitted(seen, predicted.rounding, "rounding")
        order = None if seen.is_opaque else self._summation_order()
        if order:
            return acquitted(
                seen, order, "summation_order", max(seen.errors["rms"], predicted.rounding["bias"])
            )
        may_be_chance = seen.is_within(times(predicted.rounding, _BEYOND_CHANCE)) or seen.size < 16
        if may_be_chance and not (seen.tries("integer") and error.keeps_its_spots()):
            need(seen, "noise", _NOISE_SAMPLES)
        flips = self._flipped_decisions()
        if flips:
            return acquitted(seen, flips, "flipped_decision")
        if self._is_another_pick():
            limits = larger(predicted.rounding, seen.errors)
            return acquitted(seen, limits, "flipped_decision", predicted.rounding["rms"])
        return self._conviction()

    def _fault_within_noise(self) -> Finding | None:
        """Each element is allowed what the noisiest could get, which would also cover a small fault."""
        seen, peak = self._seen, self._seen.errors["peak"]
        stands_out = peak > max(self._screen["peak"], _UNUSUAL * self._bounds.rounding["peak"])
        if not stands_out or seen.is_opaque or seen.spread or not self._error.keeps_its_spots():
            return None
        # A table that the call computes, such as one of positions, is rounded alike for any data.
        rounded = self._error.trial("rounded")
        if rounded is None or rounded["peak"] < peak / 2:
            return None
        detail = "The same elements are off by the same factor on other data."
        return weighed(
            seen, {**self._bounds.rounding, "peak": self._screen["peak"]}, "mismatch", "wrong_value", detail
        )

    def _is_another_pick(self) -> bool:
        """Whether the gradient only went to other elements among equal ones, and none of it was lost."""
        seen = self._seen
        if seen.key.role != "grad_input" or seen.errors["peak"] < _A_WHOLE_GRADIENT or not seen.is_own_input:
            return False
        left = self._error.trial("ties")
        return left is not None and left["rms"] <= min(self._bounds.rounding["rms"], seen.errors["rms"] / 30)

    def _summation_order(self) -> Limits | None:
        """A long sum's bound would also excuse lost terms or digits, so it needs the trials' support."""
        seen, predicted, error = self._seen, self._bounds, self._error
        if not seen.is_within(predicted.any_order):
            return None
        if error.is_racing():
            fits = seen.is_within(predicted.reshuffled) or error.counts_exactly()
            return predicted.any_order if fits and error.counts_exactly() is not False else None
        if not error.shows_alone():
            unbiased = "bias" not in error.failing
            return predicted.order if unbiased and seen.is_within(predicted.order) else None
        if error.shows_few_digits():
            return None
        if not error.persists() and seen.is_within(predicted.reshuffled):
            return predicted.reshuffled
        limits = predicted.stagnating if error.persists() else predicted.any_order
        if not error.shrinks_in_short_sums():
            return None
        if seen.is_within(limits):
            return None if error.is_wrong_on_integers() else limits
        return predicted.any_order if error.may_absorb_terms() and error.counts_exactly() else None

    def _flipped_decisions(self) -> Limits | None:
        seen = self._seen
        if seen.decisions_shared and not seen.is_opaque:
            return None
        gain = flipping_amplitude(seen) / seen.precision.unit
        # Unless it holds flips, a larger jitter is only a looser tolerance. An opaque call is given that,
        # since all its sums' errors add up too.
        samples = [
            sample
            for sample in seen.results("flips")
            if seen.is_opaque or sample["rms"] > 4 * gain * self._bounds.noise["rms"]
        ]
        limits = larger(self._bounds.rounding, *(times(sample, 2 * MARGIN) for sample in samples))
        if seen.is_opaque:
            limits = larger(limits, self._bounds.reshuffled)
        if seen.is_within(limits):
            return limits
        need(seen, "flips", _FLIP_SAMPLES)
        return None

    def _conviction(self) -> Finding:
        seen, predicted, error = self._seen, self._bounds, self._error

        def convicted(verdict: str, cause: str, detail: str | None = None) -> Finding:
            return weighed(seen, predicted.rounding, verdict, cause, detail)

        if error.is_racing():
            if self._adds_narrowly_in_any_order():
                return convicted("precision_loss", "accumulator", _HOW_DIGITS_ARE_LOST["accumulator"])
            return convicted("mismatch", "race", f"It took {seen.distinct} values from the same inputs.")
        if seen.cast and self._is_as_good_as(seen.cast["dtype"], _CAST_MARGIN):
            return convicted("precision_loss", "narrowing", f"It computes in {seen.cast['dtype']}.")
        if seen.is_opaque:
            if not seen.results("flips") and seen.errors["rms"] < _MORE_THAN_FLIPS:
                return convicted(
                    "inconclusive", "untried", "Flipped decisions could explain it, but were not tried."
                )
            return convicted("mismatch", "wrong_value")
        if not error.shows_alone():
            if seen.is_within(predicted.any_order):
                detail = "A long sum could explain the error, but the trials to tell were not done."
                return convicted("inconclusive", "untried", detail)
            return convicted("mismatch", "wrong_value")
        lost = self._lost_digits()
        if lost:
            return convicted("precision_loss", lost, _HOW_DIGITS_ARE_LOST[lost])
        if seen.precision.dtype == "float64" and self._is_as_good_as("float32", MARGIN):
            # Its error lasts, as a wrong formula's does. But so does that of a constant with too few digits.
            return convicted("precision_loss", "narrowing", "A float32 constant inside it would do that.")
        loses_terms = seen.tries("integer") and error.counts_exactly() is False
        return convicted(
            "mismatch", "wrong_value", "It is wrong on small integers too." if loses_terms else None
        )

    def _is_as_good_as(self, dtype: str, margin: float) -> bool:
        """Whether the error is within the noise that the call would make in a narrower dtype."""
        gain = margin * FORMATS[dtype].unit / self._seen.precision.unit
        return self._seen.is_within(times(self._bounds.noise, gain))

    def _adds_narrowly_in_any_order(self) -> bool:
        """Atomic adds round each partial sum to the tensor's dtype. Unlike a race, they lose no term."""
        fits = not self._seen.is_opaque and self._seen.is_within(self._bounds.narrow_accumulator)
        if not fits or not self._error.shows_alone():
            return False
        return self._error.shrinks_in_short_sums() and self._error.counts_exactly() is not False

    def _lost_digits(self) -> str | None:
        """The way in which a right formula lost digits, if that is what the trials show."""
        seen, predicted, error = self._seen, self._bounds, self._error
        if error.is_noise():
            if error.shows_few_digits():
                return "narrowing"
            if predicted.noise["rms"] > 8 * seen.precision.unit:
                return "unstable"
            return "accumulator" if error.shrinks_in_short_sums() else "narrowing"
        # Cutting digits off is no noise, as it always errs toward zero. It shows in the result's own digits,
        # or spares operands that have none to lose.
        may_be_cut = error.persists() and seen.is_within(predicted.few_digits)
        if may_be_cut and (error.fits_a_coarser_grid() or error.spares_few_digits()):
            return "narrowing"
        fits = seen.is_within(predicted.narrow_accumulator)
        return "accumulator" if fits and error.shrinks_in_short_sums() and error.keeps_its_terms() else None
