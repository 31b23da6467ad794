"""What the trials say of one suspect's error. A question that needs one more trial raises `Needs`."""

from .bounds import Bounds, times
from .evidence import Observation

_WINOGRAD_SLACK = 2.0**-6  # its transforms round even integers, by about 3e-4
_LASTS = 0.85
_NUDGES = 3  # an error in one element looks unchanged by chance about one time in six
_SIGNIFICANT = 4.0**2  # standard deviations, squared
_SPOT_TRIALS = 4  # at most: on some data the spots are too small to tell
_MANY = 16  # elements, which do not share a trait by chance


class Needs(Exception):
    def __init__(self, experiment: str) -> None:
        self.experiment = experiment


def need(observation: Observation, experiment: str, count: int = 1) -> None:
    gave_up = None in observation.experiments.get(experiment, ())
    if observation.tries(experiment) < count and not gave_up:
        raise Needs(experiment)


class Symptoms:
    def __init__(self, observation: Observation, predicted: Bounds) -> None:
        self._seen, self._bounds = observation, predicted
        self.failing = [
            name for name, error in observation.errors.items() if error > predicted.rounding[name]
        ]

    def trial(self, name: str) -> dict[str, float] | None:
        need(self._seen, name)
        return next(iter(self._seen.results(name)), None)

    def is_racing(self) -> bool:
        spread = self._seen.spread
        return bool(spread) and any(spread[name] > self._seen.statistics[name] / 2 for name in self.failing)

    def shows_alone(self) -> bool:
        """Whether the call makes the error on its own. The questions below take that for granted."""
        nudged = self.trial("nudged")
        if nudged is None or self._keeps(1 / 16, nudged):
            return nudged is not None
        same = self.trial("same")
        return same is not None and self._keeps(1 / 4, same)

    def persists(self) -> bool:
        """Whether the error is the same after every nudge. Round-off is not."""
        errors = self._seen.errors
        for trial in self._seen.results("nudged"):
            # A wrong factor stays the same factor even where a nudge changes the values altogether.
            same_factor = self._seen.size > _MANY and self._has_the_same_factor(trial)
            if not (0.6 < trial["persistence"] < 1.6 or same_factor):
                return False
        elements_in_error = self._seen.size * (errors["rms"] / max(errors["peak"], errors["rms"])) ** 2
        need(self._seen, "nudged", _NUDGES if elements_in_error < 100 else 1)
        return True

    def is_noise(self) -> bool:
        """Whether a nudge draws the error afresh, as large again. One that a tie causes vanishes."""
        recurs = any(self._keeps(1 / 16, trial) for trial in self._seen.results("nudged"))
        return self._seen.is_within(self._bounds.few_digits) and recurs and not self.persists()

    def may_absorb_terms(self) -> bool:
        """A narrow partial sum swallows a small term whole, and that error survives a nudge, in part.

        It sits in a few elements, as a fault's may, but a fault's survives entirely.
        """
        return self._fades() or (self._seen.precision.is_narrow and self._seen.key.role == "param_grad")

    def _fades(self) -> bool:
        return self._seen.precision.is_narrow and self._seen.results("nudged")[0]["persistence"] < _LASTS

    def fits_a_coarser_grid(self) -> bool:
        """Whether its values all end in zeros where the dtype has digits, and no error is beyond those."""
        grid = self._seen.results("nudged")[0]["grid"]
        return grid > self._seen.precision.unit and self._seen.errors["peak"] <= 2 * grid

    def shows_few_digits(self) -> bool:
        """Whether a coarser grid is beyond doubt, and accounts for the whole error."""
        nudged = self._seen.results("nudged")[0]
        is_clear = nudged["grid"] >= 4 * self._seen.precision.unit and nudged.get("grid_values", 0) >= _MANY
        return is_clear and self.fits_a_coarser_grid() and self._seen.errors["rms"] >= nudged["grid"] / 4

    def shrinks_in_short_sums(self) -> bool:
        return self.shrinks_in("sparse") or self.shrinks_in("balanced")

    def spares_few_digits(self) -> bool:
        """The error itself must shrink. Where the true values had cancelled, they may just have grown."""
        coarse = self.trial("coarse")
        is_smaller = coarse is not None and coarse["max_abs"] <= self._seen.statistics["max_abs"] / 2
        return is_smaller and self.shrinks_in("coarse")

    def shrinks_in(self, name: str) -> bool:
        trial = self.trial(name)
        if trial is None or not trial["signal"] or trial.get("non_finite"):
            return False
        errors, ordinary = self._seen.errors, times(self._bounds.rounding, 1.5)
        # One short sum may cancel by chance, so the worst element has no say on an error that is everywhere.
        is_everywhere = "rms" in self.failing and errors["peak"] <= 2 * errors["rms"]
        telling = [n for n in self.failing if n in ("rms", "bias") or not is_everywhere]
        # One that is barely beyond rounding cannot halve. A fault that small would not fade.
        if self._fades() and all(trial[n] <= self._bounds.rounding[n] for n in telling):
            return True
        return all(trial[n] <= max(errors[n] / 16, min(errors[n] / 2, ordinary[n])) for n in telling)

    def counts_exactly(self) -> bool | None:
        """None if the call does not map small integers to integers."""
        integer = self.trial("integer")
        if integer is None or not integer["countable"]:
            return None
        return integer["max_abs"] < _WINOGRAD_SLACK and not integer.get("non_finite")

    def is_wrong_on_integers(self) -> bool:
        if self.counts_exactly() is False:
            return True
        return self.persists() and (
            self._has_the_same_factor(self.trial("integer")) or self.keeps_its_spots()
        )

    def keeps_its_terms(self) -> bool:
        """Where nothing can be counted, random signs still end a stall, and make lost terms show more."""
        exactly, integer = self.counts_exactly(), self.trial("integer")
        if exactly is not None or integer is None or not integer["signal"]:
            return bool(exactly)
        is_gone = all(integer[name] < self._seen.errors[name] / 4 for name in ("rms", "peak"))
        return self._seen.precision.is_narrow and is_gone and not integer.get("non_finite")

    def keeps_its_spots(self) -> bool:
        """Whether its worst elements are off by the same factors on unrelated data, twice. Round-off is not.

        It finds what hides in the tail of honest noise, or in elements that short sums leave without a term.
        """
        telling = [t for t in self._seen.results("integer") if t.get("spots_predicted", 0) >= _SIGNIFICANT]
        if not all(0.6 < trial["spots_found"] / trial["spots_predicted"] < 1.6 for trial in telling):
            return False
        if len(telling) < 2:
            need(self._seen, "integer", _SPOT_TRIALS)
        return len(telling) >= 2

    def _keeps(self, share: float, trial: dict[str, float]) -> bool:
        """Whether a trial still shows this share of the error."""
        errors = self._seen.errors
        return bool(trial.get("non_finite")) or any(trial[n] >= share * errors[n] for n in self.failing)

    def _has_the_same_factor(self, trial: dict[str, float] | None) -> bool:
        errors = self._seen.errors
        is_factor = errors["bias"] > 0.7 * errors["rms"]
        return trial is not None and is_factor and 0.8 < trial["bias"] / errors["bias"] < 1.25
