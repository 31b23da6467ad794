"""The questions that the explanations ask of an error. One that needs a further experiment raises `Needs`."""

import math
from functools import cached_property

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import FORMATS
from ..worker.protocol.measurements import Figures
from .bounds import Bounds, bounds, larger, screen, times
from .evidence import Limits, Observation
from .experiments import (
    BALANCED,
    COARSE,
    EDGES_OF_RANGE,
    ELEMENTS,
    FLIPS,
    INTEGER,
    NARROWINGS,
    NOISE,
    NUDGED,
    ORDINARY,
    RESCALED,
    ROUNDED,
    SAME,
    SPARSE,
    SPARSER,
    TIES,
    Experiment,
    flipping_amplitude,
)


class Suspect:
    def __init__(self, seen: Observation, scale: float) -> None:
        self.seen, self.scale, self.errors, self.unit = seen, scale, seen.errors, seen.precision.unit
        self.screen = times(screen(seen), scale)

    # How large may it be?

    @cached_property
    def bounds(self) -> Bounds:
        self.seen.need(NOISE)
        return bounds(self.seen, self.scale)

    @cached_property
    def failing(self) -> list[str]:
        """The statistics that are beyond rounding."""
        return [name for name, error in self.errors.items() if error > self.bounds.rounding[name]]

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether the call's formula itself magnifies rounding."""
        return self.bounds.noise["rms"] > t.ILL_CONDITIONED * self.unit

    def noise_in(self, dtype: str, margin: float) -> Limits:
        """What the call would make in a narrower dtype."""
        return times(self.bounds.noise, margin * FORMATS[dtype].unit / self.unit)

    def rounding_sampled_again(self) -> Limits:
        """More samples are taken only where one of them could change the verdict."""
        seen = self.seen
        may_be_chance = seen.is_within(times(self.bounds.rounding, t.BEYOND_CHANCE)) or seen.size < t.MANY
        if may_be_chance and not (seen.tries(INTEGER) and self.keeps_its_spots()):
            seen.need(NOISE, t.NOISE_SAMPLES)
        is_near = seen.is_within(times(self.bounds.rounding, t.BEYOND_CHANCE))
        if seen.size == 1 and is_near and self.is_ill_conditioned:
            seen.need(NOISE, t.SAMPLES_OF_ONE)
        return self.bounds.rounding

    def harm_of_flips(self) -> Limits:
        """A sample that flipped nothing is only a larger jitter, and would be a looser tolerance.

        An opaque call is given that too, since the errors of all its sums add up.
        """
        seen, noise = (
            self.seen,
            self.bounds.noise["rms"] * flipping_amplitude(self.seen.precision) / self.unit,
        )
        samples = [s for s in seen.results(FLIPS) if seen.is_opaque or s["rms"] > t.HOLDS_FLIPS * noise]
        least = self.bounds.reshuffled if seen.is_opaque else self.bounds.rounding
        limits = larger(least, *(times(sample, t.FLIP_MARGIN) for sample in samples))
        if not seen.is_within(limits):
            # Among few decisions, most samples flip none, and so say nothing.
            has_few = not samples and seen.precision.is_narrow and self.elements_in_error < t.MANY
            seen.need(FLIPS, t.SAMPLES_OF_ONE if has_few else t.FLIP_SAMPLES)
        return limits

    def harm_of_its_accumulator(self) -> Limits:
        """A sum that is kept in 16 bits gives itself away: its results have no more digits than that."""
        own, narrowest = self.bounds.one_sided, FORMATS["bfloat16"].unit
        may_be_narrower = self.seen.reduction > 1 and self.seen.is_within(times(own, narrowest / self.unit))
        if self.seen.is_within(own) or not (may_be_narrower and self.shows_alone()):
            return own
        grid = min(self.seen.results(NUDGED)[0]["grid"], narrowest)
        return times(own, grid / self.unit) if grid >= t.CLEARLY_COARSER * self.unit else own

    def is_within_each_deviation(self) -> bool:
        """The deviations are those of the worst order of summing, so they alone rule out no small fault."""
        found = self.seen.result(ELEMENTS)
        if found is None:
            return False
        excess = max(found["rms"], found["peak"]) / self.scale
        if t.MARGIN * found["deviation"] > t.BLIND:  # the tensor then counts as unseen
            # Points on the edges of cells may all fall one way, and a sum over them then adds that up.
            return excess <= (math.sqrt(self.seen.terms) if found["has_cells"] else 1)
        if excess > 1:
            return False
        if found["factor"] > self.bounds.rounding["bias"] and not self._may_make_its_factor(found):
            return False
        return not (self.shows_alone() and (self.shows_few_digits() or self.counts_exactly() is False))

    def _may_make_its_factor(self, found: Figures) -> bool:
        """Terms too small to add are all lost one way, but not on ordinary values. A wrong factor stays."""
        may_be_chance = found["factor"] <= found["chance_factor"]
        if may_be_chance and self.seen.precision.is_narrow:  # as a rounded constant's, which stays too
            return True
        trial = self.seen.result(ORDINARY) if self.shows_alone() else None
        if trial is None or not trial["signal"] or trial.get("non_finite"):
            return may_be_chance
        stays = t.SAME_AT_LEAST < trial["bias"] / found["factor"] < t.SAME_AT_MOST and self.seen.size > t.MANY
        return not stays if may_be_chance else trial["bias"] <= self.screen["bias"]

    def harm_of_an_untried_sum(self) -> Limits:
        """Near-equal terms, as in a flat part of an image, may all round one way.

        The error of n of them then grows as n, and not as its root, which the deviations measure.
        Another algorithm, such as Winograd's, makes more noise too. It does not scale many elements alike.
        """
        seen, unit = self.seen, self.seen.precision.accumulator_unit
        is_factor = seen.is_off_by_a_factor and seen.size > t.MANY
        limits = {**self.bounds.any_order, **({"bias": self.bounds.as_written["bias"]} if is_factor else {})}
        found = next(iter(seen.results(ELEMENTS)), None)
        if found is None or seen.precision.is_narrow:
            return limits
        noise, one_way = self.bounds.noise, t.ONE_WAY * found["deviation"] ** 2 / unit
        return larger(limits, times(noise, min(seen.terms / 2, one_way / noise["rms"])))

    # Does it come again?

    def is_racing(self) -> bool:
        """Whether the repeats differ by about as much as they are wrong, or beyond any order of summing."""
        spread, errors, any_order = self.seen.spread, self.seen.statistics.errors, self.bounds.any_order
        return bool(spread) and any(spread[n] > min(t.MOST * errors[n], any_order[n]) for n in self.failing)

    def shows_alone(self) -> bool:
        """Whether the call makes the error when it is made alone. The other trials mean nothing otherwise."""
        nudged = None if self.seen.is_opaque else self.seen.result(NUDGED)
        if nudged is None or self._keeps(t.KEPT, nudged):
            return nudged is not None
        same = self.seen.result(SAME)
        return same is not None and self._keeps(t.KEPT_ALONE, same)

    def persists(self) -> bool:
        """Whether the error is the same after every nudge. Round-off is not."""
        seen = self.seen
        for trial in seen.results(NUDGED):
            # A wrong factor stays the same factor even where a nudge changes the values altogether.
            same_factor = seen.size > t.MANY and self._has_the_same_factor(trial)
            if not (t.SAME_AT_LEAST < trial["persistence"] < t.SAME_AT_MOST or same_factor):
                return False
        seen.need(NUDGED, t.NUDGES if self._may_be_few_roundings() else 1)
        return True

    def _may_be_few_roundings(self) -> bool:
        """Such an error can outlast one nudge by chance.

        One rounding can reach many elements, as a softmax's sum reaches its row, and then only the worst
        are beyond their limit. In a narrow dtype, each element's own last rounding outweighs that.
        """
        is_local = not {"rms", "bias"}.intersection(self.failing)
        return self.elements_in_error < t.FEW_IN_ERROR or (is_local and not self.seen.precision.is_narrow)

    @property
    def elements_in_error(self) -> float:
        return self.seen.size * (self.errors["rms"] / max(self.errors["peak"], self.errors["rms"])) ** 2

    def is_noise(self) -> bool:
        """Whether a nudge draws the error afresh, as large again. One that a tie causes vanishes."""
        return any(self._keeps(t.KEPT, trial) for trial in self.seen.results(NUDGED)) and not self.persists()

    def fades(self) -> bool:
        """Whether part of the error goes after a nudge, as when a narrow sum drops its smallest terms."""
        return self.seen.precision.is_narrow and self.seen.results(NUDGED)[0]["persistence"] < t.LASTS

    def rounds_its_partial_sums(self) -> bool:
        """Whether a lasting error is made by the accumulator, which swallows terms too small for it.

        With the gradient times 0.35, the partial sums round otherwise: the error changes, and stays large.
        Lost terms would give the same error again, and a clamp's error would go.
        """
        if self.fades() or self.seen.phase == "forward":
            return self.fades()
        rescaled = self.seen.result(RESCALED)
        if rescaled is None:  # untried, it is taken to be so only where torch's own kernels do it
            return self.seen.is_narrow_parameter_gradient
        least = larger(times(self.errors, t.KEPT), times(self.bounds.noise, t.MARGIN))
        return self._keeps(t.KEPT, rescaled) and any(rescaled["change"][n] > least[n] for n in self.failing)

    def is_redrawn_by_rescaling(self) -> bool:
        """Whether all of the error changes, which leaves no room for lost terms beside the rounding."""
        rescaled = self.seen.result(RESCALED) if self.seen.phase == "backward" else None
        if rescaled is None:
            return False
        return all(min(rescaled[n] / t.MOST, rescaled["change"][n]) >= self.errors[n] for n in self.failing)

    def keeps_its_spots(self) -> bool:
        """Whether its worst elements are off by the same factors on unrelated data, twice. Round-off is not.

        This finds a fault that hides in the tail of honest noise, or in elements that short sums leave empty.
        """
        telling = [s for s in self.seen.results(INTEGER) if s.get("spots_predicted", 0) >= t.SIGNIFICANT]
        if not all(
            t.SAME_AT_LEAST < s["spots_found"] / s["spots_predicted"] < t.SAME_AT_MOST for s in telling
        ):
            return False
        if len(telling) < 2:
            self.seen.need(INTEGER, t.SPOT_TRIALS)
        return len(telling) >= 2

    def is_wrong_on_integers(self) -> bool:
        if self.counts_exactly() is False:
            return True
        return self.persists() and (
            self._has_the_same_factor(self.seen.result(INTEGER)) or self.keeps_its_spots()
        )

    # Does it go when a cause is removed?

    def shrinks_in_short_sums(self) -> bool:
        if self._shrinks_in(SPARSE) or self._shrinks_in(BALANCED):
            return True
        # In a narrow dtype, the terms that a wide window leaves in that trial still swallow each other.
        seen = self.seen
        return seen.precision.is_narrow and seen.window_terms > seen.terms and self._shrinks_in(SPARSER)

    def mostly_goes_in_short_sums(self) -> bool:
        """Kept in 16 bits, even the few dozen terms that a trial may leave in a sum err by several units."""
        is_narrow = self.seen.is_narrow_parameter_gradient
        return self.shrinks_in_short_sums() or (is_narrow and self._shrinks_in(SPARSE, t.KEPT_ALONE))

    def spares_few_digits(self) -> bool:
        """Whether the error shrinks on inputs with few digits, in absolute terms as well."""
        coarse = self.seen.result(COARSE)
        is_smaller = coarse is not None and coarse["max_abs"] <= t.MOST * self.seen.statistics.max_abs
        return is_smaller and self._shrinks_in(COARSE)

    def spares_ordinary_values(self) -> bool:
        """Whether the error goes on values of ordinary size and spread. Digits that are cut off would not."""
        trial = self.seen.result(ORDINARY)
        if trial is None or not trial["signal"] or trial.get("non_finite"):
            return False
        return all(trial[name] <= t.ORDINARY * self.bounds.rounding[name] for name in self.failing)

    def spares_most_elements(self) -> bool:
        """Whether most results are right on ordinary values. Narrowed operands would spoil nearly all."""
        trial = self.seen.result(ORDINARY)
        return (
            trial is not None
            and bool(trial["signal"])
            and trial["median"] <= self.bounds.noise["rms"] * t.MARGIN
        )

    def what_overflows(self) -> str | None:
        """The kind of value at whose edge of range the call breaks down. A missing clamp has another."""
        seen = self.seen
        # Without a NaN to show for it, only float16 has so little range that a kernel's squares leave it.
        may_be_hidden = seen.precision.dtype == "float16" and self.errors["rms"] > t.RUINED
        if seen.is_opaque or not (seen.statistics.non_finite or may_be_hidden):
            return None
        for kind, (within, beyond) in EDGES_OF_RANGE.items():
            if self._is_right_in(seen.result(within)) and _is_ruined_in(seen.result(beyond)):
                return kind
        return None

    def _is_right_in(self, trial: Figures | None) -> bool:
        if trial is None or not trial["signal"] or trial.get("non_finite") or trial.get("overflow"):
            return False
        return trial["rms"] <= t.SHORT_NARROW_SUM * self.screen["rms"]

    def counts_exactly(self) -> bool | None:
        """None if the call does not map small integers to integers."""
        integer = self.seen.result(INTEGER)
        if integer is None or not integer["countable"]:
            return None
        return integer["max_abs"] < t.EXACT_COUNT and not integer.get("non_finite")

    def keeps_its_terms(self) -> bool:
        """Whether the integer trial shows no lost terms: it is exact, or a narrow dtype's error mostly goes.

        Random signs keep a sum small, which ends a narrow accumulator's error and makes lost terms show more.
        """
        exactly, integer = self.counts_exactly(), self.seen.result(INTEGER)
        if exactly is not None or integer is None or not integer["signal"]:
            return bool(exactly)
        is_gone = all(integer[name] < t.KEPT_ALONE * self.errors[name] for name in ("rms", "peak"))
        return self.seen.precision.is_narrow and is_gone and not integer.get("non_finite")

    def went_to_an_equal(self) -> bool:
        """Whether the gradient only went to other elements among equal ones, and none of it was lost."""
        left = self.seen.result(TIES)
        most = min(self.bounds.rounding["rms"], self.errors["rms"] / t.BEYOND_CHANCE)
        return left is not None and left["rms"] <= most

    def comes_of_rounding_each_op(self) -> bool:
        """Whether the reference gives the candidate's very values, once it rounds each op's result."""
        seen = self.seen
        is_testable = seen.precision.dtype != "float64" and not (seen.is_opaque or seen.hides_draws)
        rounded = seen.result(ROUNDED) if is_testable else None
        if rounded is None:
            return False
        spoilt, still_spoilt = seen.statistics.non_finite, rounded.get("non_finite", 0)
        if spoilt:  # next to a pole the last bit decides, and kernels may round that otherwise
            return still_spoilt <= t.MOST * spoilt
        return not still_spoilt and all(rounded[n] <= t.KEPT * self.errors[n] for n in ("rms", "peak"))

    def is_mostly_each_ops_rounding(self) -> bool:
        """Whether only noise is left, and little of the error, once the reference rounds each op too."""
        left = self.seen.result(ROUNDED)
        if left is None or left.get("non_finite"):
            return False
        is_noise = all(left[name] <= self.bounds.rounding[name] for name in self.errors)
        return is_noise and all(left[name] <= t.MOST * self.errors[name] for name in self.failing)

    # What do its digits show?

    def fits_a_coarser_grid(self) -> bool:
        """Whether its values all end in zeros where the dtype has digits, and no error is beyond those."""
        grid = self.seen.results(NUDGED)[0]["grid"]
        return grid > self.unit and self.errors["peak"] <= 2 * grid

    def narrower_dtype(self) -> str | None:
        """The dtype whose digits its values have, or whose roundings its error lies along."""
        for dtype in ("float16", "bfloat16"):
            unit = FORMATS[dtype].unit
            if unit > self.unit and self.seen.is_within(self.noise_in(dtype, t.CAST_MARGIN)):
                found = self.seen.result(NARROWINGS) or {}
                along = found.get(dtype, {"share": 0.0, "chance": 0.0})
                is_along = along["share"] > max(t.OF_ROUNDINGS, t.PART_DEVIATIONS * along["chance"])
                if is_along or (found.get("grid") == unit and self.seen.size >= t.MANY):
                    return dtype
        return None

    def shows_few_digits(self) -> bool:
        """Whether a coarser grid is beyond doubt, and accounts for the whole error."""
        nudged = self.seen.results(NUDGED)[0]
        is_clear = nudged["grid"] >= t.CLEARLY_COARSER * self.unit and nudged.get("grid_values", 0) >= t.MANY
        return (
            is_clear
            and self.fits_a_coarser_grid()
            and self.errors["rms"] >= nudged["grid"] / t.CLEARLY_COARSER
        )

    def _shrinks_in(self, experiment: Experiment, share: float | None = None) -> bool:
        trial = self.seen.result(experiment)
        if trial is None or not trial["signal"] or trial.get("non_finite"):
            return False
        errors, rounding, kept = self.errors, self.bounds.rounding, share or t.KEPT
        # One short sum may cancel by chance. So for an error in all elements, the worst one is left out.
        is_everywhere = "rms" in self.failing and errors["peak"] <= t.EVERYWHERE * errors["rms"]
        telling = [n for n in self.failing if n in ("rms", "bias") or not is_everywhere]

        def most_left(name: str) -> float:
            halved = max(kept * errors[name], min(t.MOST * errors[name], t.ORDINARY * rounding[name]))
            # Rounding remains in any trial, so an error just above it cannot fall to half its size. It is
            # then enough that the trial is within rounding, if the error also fades, which a fault would not.
            return max(halved, rounding[name]) if self.fades() else halved

        return all(trial[name] <= most_left(name) for name in telling)

    def _keeps(self, share: float, trial: Figures) -> bool:
        """Whether a trial still shows this share of the error."""
        return bool(trial.get("non_finite")) or any(trial[n] >= share * self.errors[n] for n in self.failing)

    def _has_the_same_factor(self, trial: Figures | None) -> bool:
        bias, is_factor = self.errors["bias"], self.seen.is_off_by_a_factor
        if trial is None or not is_factor:
            return False
        # Among few elements, any noise has a large part along the true values.
        may_be_noise = self.seen.size <= t.MANY and trial["bias"] <= t.MOSTLY_BIAS * trial["rms"]
        return not may_be_noise and 1 / t.SAME_FACTOR < trial["bias"] / bias < t.SAME_FACTOR


def _is_ruined_in(trial: Figures | None) -> bool:
    return trial is not None and bool(trial.get("non_finite") or trial["rms"] > t.RUINED)
