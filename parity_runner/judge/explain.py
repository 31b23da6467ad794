"""The calibrated policy: an error passes only if some innocent explanation predicts its size.

Each step either decides or asks for an experiment, and the judge is called again with its result.
"""

from ..worker.formats import FORMATS
from .bounds import MARGIN, Bounds, bounds, flipping_amplitude, larger, screen, times
from .evidence import Finding, Limits, Observation, Request
from .findings import acquitted, weighed

_NOISE_SAMPLES = 3  # before a conviction that another sample could overturn
_BEYOND_CHANCE = 30.0
_FLIP_SAMPLES = 4
_WINOGRAD_SLACK = 2.0**-6  # its transforms round even integers, by about 3e-4
_LASTS = 0.85
_A_WHOLE_GRADIENT = 0.1  # an element that lost or gained one is off by more than this
_MORE_THAN_FLIPS = 0.1  # flipped decisions move a whole program's gradients by percents
_NUDGES = 3  # an error in one element looks unchanged by chance about one time in six
_HOW_DIGITS_ARE_LOST = {
    "unstable": "Its error is noise, far above a stable formula's.",
    "narrowing": "It keeps fewer digits of its operands or its result than it was given.",
    "accumulator": "Short sums are right, and long ones lose digits.",
}


class _Needs(Exception):
    def __init__(self, experiment: str) -> None:
        self.experiment = experiment


def explain(observation: Observation, scale: float = 1.0) -> Finding | Request:
    limits = times(screen(observation), scale)
    if observation.is_within(limits):
        return acquitted(observation, limits, "rounding")
    try:
        _need(observation, "noise")
        return _Inquiry(observation, bounds(observation, scale)).finding()
    except _Needs as needs:
        return Request(needs.experiment)


def _need(observation: Observation, experiment: str, count: int = 1) -> None:
    gave_up = None in observation.experiments.get(experiment, ())
    if observation.tries(experiment) < count and not gave_up:
        raise _Needs(experiment)


class _Inquiry:
    def __init__(self, observation: Observation, predicted: Bounds) -> None:
        self._seen, self._bounds = observation, predicted
        self._failing = [n for n, error in observation.errors.items() if error > predicted.rounding[n]]

    def finding(self) -> Finding:
        seen, predicted = self._seen, self._bounds
        if not self._failing:
            return acquitted(seen, predicted.rounding, "rounding")
        order = None if seen.is_opaque else self._summation_order()
        if order:
            return acquitted(
                seen, order, "summation_order", max(seen.errors["rms"], predicted.rounding["bias"])
            )
        if seen.is_within(times(predicted.rounding, _BEYOND_CHANCE)) or seen.size < 16:
            _need(seen, "noise", _NOISE_SAMPLES)
        flips = self._flipped_decisions()
        if flips:
            return acquitted(seen, flips, "flipped_decision")
        if self._is_another_pick():
            limits = larger(predicted.rounding, seen.errors)
            return acquitted(seen, limits, "flipped_decision", predicted.rounding["rms"])
        return self._conviction()

    def _is_another_pick(self) -> bool:
        """Whether the gradient only went to other elements among equal ones, and none of it was lost."""
        seen = self._seen
        if seen.key.role != "grad_input" or seen.errors["peak"] < _A_WHOLE_GRADIENT or not seen.is_own_input:
            return False
        left = self._trial("ties")
        return left is not None and left["rms"] <= min(self._bounds.rounding["rms"], seen.errors["rms"] / 30)

    def _summation_order(self) -> Limits | None:
        """A long sum's bound would also excuse lost terms or digits, so it needs the trials' support."""
        seen, predicted = self._seen, self._bounds
        if not seen.is_within(predicted.any_order):
            return None
        if self._is_racing():
            fits = seen.is_within(predicted.reshuffled) or self._counts_exactly()
            return predicted.any_order if fits and self._counts_exactly() is not False else None
        if not self._shows_alone():
            unbiased = "bias" not in self._failing
            return predicted.order if unbiased and seen.is_within(predicted.order) else None
        if self._shows_few_digits():
            return None
        if not self._persists() and seen.is_within(predicted.reshuffled):
            return predicted.reshuffled
        limits = predicted.stagnating if self._persists() else predicted.any_order
        if not self._shrinks_in_short_sums():
            return None
        if seen.is_within(limits):
            keeps_factor = self._has_the_same_factor(self._trial("integer")) and self._persists()
            is_formula = self._counts_exactly() is False or keeps_factor
            return None if is_formula else limits
        return predicted.any_order if self._may_absorb_terms() and self._counts_exactly() else None

    def _shows_few_digits(self) -> bool:
        """Whether its values all end in zeros where the dtype has digits, and that accounts for its error."""
        nudged, errors = self._seen.results("nudged")[0], self._seen.errors
        is_cut = nudged["grid"] >= 4 * self._seen.precision.unit and nudged.get("grid_values", 0) >= 16
        return is_cut and errors["peak"] <= 2 * nudged["grid"] and errors["rms"] >= nudged["grid"] / 4

    def _may_absorb_terms(self) -> bool:
        """A narrow partial sum swallows a small term whole, and that error survives a nudge, in part.

        It sits in a few elements, as a fault's may, but a fault's survives entirely.
        """
        seen = self._seen
        fades = seen.results("nudged")[0]["persistence"] < _LASTS
        return seen.precision.is_narrow and (fades or seen.key.role == "param_grad")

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
        _need(seen, "flips", _FLIP_SAMPLES)
        return None

    def _conviction(self) -> Finding:
        seen, predicted = self._seen, self._bounds

        def convicted(verdict: str, cause: str, detail: str | None = None) -> Finding:
            return weighed(seen, predicted.rounding, verdict, cause, detail)

        if self._is_racing():
            return convicted("mismatch", "race", f"It took {seen.distinct} values from the same inputs.")
        cast_unit = FORMATS[seen.cast["dtype"]].unit if seen.cast else 0.0
        if seen.cast and seen.is_within(times(predicted.noise, 8 * cast_unit / seen.precision.unit)):
            return convicted("precision_loss", "narrowing", f"It computes in {seen.cast['dtype']}.")
        if seen.is_opaque:
            if not seen.results("flips") and seen.errors["rms"] < _MORE_THAN_FLIPS:
                return convicted(
                    "inconclusive", "untried", "Flipped decisions could explain it, but were not tried."
                )
            return convicted("mismatch", "wrong_value")
        if not self._shows_alone():
            if seen.is_within(predicted.any_order):
                detail = "A long sum could explain the error, but the trials to tell were not done."
                return convicted("inconclusive", "untried", detail)
            return convicted("mismatch", "wrong_value")
        lost = self._lost_digits()
        if lost:
            return convicted("precision_loss", lost, _HOW_DIGITS_ARE_LOST[lost])
        loses_terms = seen.tries("integer") and self._counts_exactly() is False
        return convicted(
            "mismatch", "wrong_value", "It is wrong on small integers too." if loses_terms else None
        )

    def _lost_digits(self) -> str | None:
        """The way in which a right formula lost digits, if that is what the trials show."""
        seen, predicted = self._seen, self._bounds
        if self._is_noise():
            if self._shows_few_digits():
                return "narrowing"
            if predicted.noise["rms"] > 8 * seen.precision.unit:
                return "unstable"
            return "accumulator" if self._shrinks_in_short_sums() else "narrowing"
        # Cutting digits off is no noise, as it always errs toward zero. It shows in the result's own digits,
        # or spares operands that have none to lose.
        if self._persists() and seen.is_within(predicted.few_digits):
            grid = seen.results("nudged")[0]["grid"]
            if (grid > seen.precision.unit and seen.errors["peak"] <= 2 * grid) or self._shrinks_in("coarse"):
                return "narrowing"
        fits = seen.is_within(predicted.narrow_accumulator)
        return "accumulator" if fits and self._shrinks_in_short_sums() and self._keeps_its_terms() else None

    def _keeps_its_terms(self) -> bool:
        """Where nothing can be counted, random signs still end a stall, and make lost terms show more."""
        exactly, integer = self._counts_exactly(), self._trial("integer")
        if exactly is not None or integer is None or not integer["signal"]:
            return bool(exactly)
        return self._seen.precision.is_narrow and not self._keeps(1 / 4, integer)

    def _trial(self, name: str) -> dict[str, float] | None:
        _need(self._seen, name)
        return next(iter(self._seen.results(name)), None)

    def _is_racing(self) -> bool:
        spread = self._seen.spread
        return bool(spread) and any(spread[name] > self._seen.statistics[name] / 2 for name in self._failing)

    def _keeps(self, share: float, trial: dict[str, float]) -> bool:
        """Whether a trial still shows this share of the error."""
        errors = self._seen.errors
        return bool(trial.get("non_finite")) or any(
            trial[name] >= share * errors[name] for name in self._failing
        )

    def _shows_alone(self) -> bool:
        nudged = self._trial("nudged")
        if nudged is None or self._keeps(1 / 16, nudged):
            return nudged is not None
        same = self._trial("same")
        return same is not None and self._keeps(1 / 4, same)

    def _persists(self) -> bool:
        """Whether the error is the same after every nudge. Round-off is not."""
        errors = self._seen.errors
        for trial in self._seen.results("nudged"):
            # A wrong factor stays the same factor even where a nudge changes the values altogether.
            same_factor = self._seen.size > 16 and self._has_the_same_factor(trial)
            if not (0.6 < trial["persistence"] < 1.6 or same_factor):
                return False
        elements_in_error = self._seen.size * (errors["rms"] / max(errors["peak"], errors["rms"])) ** 2
        _need(self._seen, "nudged", _NUDGES if elements_in_error < 100 else 1)
        return True

    def _has_the_same_factor(self, trial: dict[str, float] | None) -> bool:
        errors = self._seen.errors
        is_factor = errors["bias"] > 0.7 * errors["rms"]
        return trial is not None and is_factor and 0.8 < trial["bias"] / errors["bias"] < 1.25

    def _is_noise(self) -> bool:
        """Whether a nudge draws the error afresh, as large again. One that a tie causes vanishes."""
        recurs = any(self._keeps(1 / 16, trial) for trial in self._seen.results("nudged"))
        return self._seen.is_within(self._bounds.few_digits) and recurs and not self._persists()

    def _shrinks_in_short_sums(self) -> bool:
        return self._shrinks_in("sparse") or self._shrinks_in("balanced")

    def _shrinks_in(self, trial: str) -> bool:
        sparse = self._trial(trial)
        if sparse is None or not sparse["signal"] or sparse.get("non_finite"):
            return False
        errors, ordinary = self._seen.errors, times(self._bounds.rounding, 1.5)
        return all(
            sparse[name] <= max(errors[name] / 16, min(errors[name] / 2, ordinary[name]))
            for name in self._failing
        )

    def _counts_exactly(self) -> bool | None:
        """None if the call does not map small integers to integers."""
        integer = self._trial("integer")
        if integer is None or not integer["countable"]:
            return None
        return integer["max_abs"] < _WINOGRAD_SLACK and not integer.get("non_finite")
