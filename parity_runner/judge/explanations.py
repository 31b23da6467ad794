"""The calibrated policy: the first explanation that holds gives a tensor its verdict.

Four principles are behind the table.

1. An explanation predicts a size: its `limit`.
2. Taking its cause away takes the error away: `confirmed_by`.
3. An error that comes again on fresh data is a fault.
4. A limit above 25% is blind, and acquits nothing: see `findings.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from . import thresholds as t
from .bounds import larger, times
from .evidence import Finding, Limits, Observation
from .experiments import FLIPS, INTEGER, ROUNDED
from .findings import acquitted, weighed
from .suspect import Suspect

Question = Callable[[Suspect], object]


@dataclass(frozen=True)
class Explanation:
    name: str
    verdict: str
    cause: str
    applies: Question = lambda s: True  # from what is known without further experiments
    limit: Callable[[Suspect], Limits] | None = None
    confirmed_by: Question = lambda s: True
    detail: Callable[[Suspect], str | None] | str | None = None
    # For the report. By default a pass shows its limit, and a fault the limit for rounding.
    allowance: Callable[[Suspect], Limits] | None = None
    resolution: Callable[[Suspect], float] | None = None  # the smallest fault that its evidence would show

    def holds(self, s: Suspect) -> bool:
        fits = self.applies(s) and (self.limit is None or s.seen.is_within(self.limit(s)))
        return bool(fits and self.confirmed_by(s))

    def detail_of(self, s: Suspect) -> str | None:
        return self.detail(s) if callable(self.detail) else self.detail

    def finding(self, s: Suspect) -> Finding:
        passes = self.verdict == "round_off"
        shown = self.allowance or (self.limit if passes else None)
        limits = shown(s) if shown else s.bounds.rounding
        if passes:
            return acquitted(s.seen, limits, self.cause, self.resolution(s) if self.resolution else None)
        return weighed(s.seen, limits, self.verdict, self.cause, self.detail_of(s))


def _is_a_fault_within_noise(s: Suspect) -> bool:
    """Each element is allowed what the noisiest could get, which would also cover a small fault."""
    peak = s.errors["peak"]
    stands_out = peak > max(s.screen["peak"], t.STANDS_OUT * s.bounds.rounding["peak"])
    if not stands_out or not s.keeps_its_spots():
        return False
    # A table that the call computes, such as one of positions, is rounded alike for any data.
    rounded = s.seen.result(ROUNDED)
    return rounded is not None and rounded["peak"] >= peak / 2


_ROUNDING = (
    Explanation(
        "results cut toward zero",
        "precision_loss",
        "truncation",
        applies=lambda s: s.scale <= 1 and (s.seen.statistics.share_cut or 0) >= t.ALWAYS_CUT,
        detail="It cuts toward zero where it should round, so its errors add up from layer to layer.",
        allowance=lambda s: {**s.screen, "bias": s.errors["bias"] / 2},
    ),
    Explanation("ordinary rounding", "round_off", "rounding", limit=lambda s: s.screen),
    Explanation(
        "a fault within the noise",
        "mismatch",
        "wrong_value",
        applies=lambda s: not (s.seen.is_opaque or s.seen.spread),
        limit=lambda s: s.bounds.rounding,
        confirmed_by=_is_a_fault_within_noise,
        detail="The same elements are off by the same factor on other data.",
        allowance=lambda s: {**s.bounds.rounding, "peak": s.screen["peak"]},
    ),
    Explanation("magnified rounding", "round_off", "rounding", limit=lambda s: s.bounds.rounding),
)


def _order(
    name: str, limit: Callable[[Suspect], Limits], confirmed_by: Question, races: bool = False
) -> Explanation:
    """A long sum's limit would also excuse lost terms or digits, so each needs the support of trials."""
    return Explanation(
        name,
        "round_off",
        "summation_order",
        applies=lambda s: (
            not s.seen.is_opaque and s.seen.is_within(s.bounds.any_order) and s.is_racing() == races
        ),
        limit=limit,
        confirmed_by=confirmed_by,
        resolution=lambda s: max(s.errors["rms"], s.bounds.rounding["bias"]),
    )


def _has_all_digits(s: Suspect) -> bool:
    return s.shows_alone() and not s.shows_few_digits()


def _is_of_long_sums(s: Suspect, persists: bool) -> bool:
    return _has_all_digits(s) and s.persists() == persists and s.shrinks_in_short_sums()


def _is_of_short_narrow_sums(s: Suspect) -> bool:
    """A trial cannot shorten these, so their error need not shrink in it."""
    return s.seen.is_narrow_parameter_gradient and s.seen.is_within(s.bounds.order) and _has_all_digits(s)


_SUMMATION_ORDER = (
    _order(
        "atomic adds",
        lambda s: s.bounds.any_order,
        lambda s: (
            s.counts_exactly() or (s.counts_exactly() is None and s.seen.is_within(s.bounds.reshuffled))
        ),
        races=True,
    ),
    _order(
        "a sum that could not be tried",
        lambda s: s.bounds.order,
        # A bias may be a wrong factor, unless the sum's own rounding can swamp the true values.
        lambda s: not s.shows_alone() and ("bias" not in s.failing or s.errors["bias"] > t.BLIND),
    ),
    _order(
        "another algorithm", lambda s: s.bounds.reshuffled, lambda s: _has_all_digits(s) and not s.persists()
    ),
    _order(
        "a sum that cancels",
        lambda s: s.bounds.any_order,
        lambda s: _is_of_long_sums(s, persists=False) and not s.is_wrong_on_integers(),
    ),
    _order(
        "a sum that stagnates",
        lambda s: s.bounds.stagnating,
        lambda s: _is_of_long_sums(s, persists=True) and not s.is_wrong_on_integers(),
    ),
    _order(
        "a sum in the gradient's own dtype",
        lambda s: s.bounds.stalling,
        lambda s: (
            (_is_of_long_sums(s, persists=True) or _is_of_short_narrow_sums(s))
            and not s.is_wrong_on_integers()
            and s.rounds_its_partial_sums()
        ),
    ),
    _order(
        "a sum that cancels and swallows terms",
        lambda s: s.bounds.any_order,
        lambda s: (
            _is_of_long_sums(s, persists=True)
            and not s.seen.is_within(s.bounds.stalling)
            and s.rounds_its_partial_sums()
            and s.counts_exactly()
        ),
    ),
)

_CHANCE = (
    Explanation("a low sample of the noise", "round_off", "rounding", limit=Suspect.rounding_sampled_again),
    Explanation(
        "flipped decisions",
        "round_off",
        "flipped_decision",
        applies=lambda s: s.seen.is_opaque or not s.seen.decisions_shared,
        limit=Suspect.harm_of_flips,
    ),
    Explanation(
        "another pick among equals",
        "round_off",
        "flipped_decision",
        applies=lambda s: s.seen.key.is_share_of_own_input and s.errors["peak"] >= t.A_WHOLE_GRADIENT,
        confirmed_by=Suspect.went_to_an_equal,
        allowance=lambda s: larger(s.bounds.rounding, s.errors),
        resolution=lambda s: s.bounds.rounding["rms"],
    ),
)

_LONG_SUMS = "Short sums are right, and long ones lose digits."
_FEWER_DIGITS = "It keeps fewer digits of its operands or its result than it was given."


def _noise(name: str, cause: str, detail: str, confirmed_by: Question) -> Explanation:
    """An error that a nudge draws afresh is lost digits, however they were lost."""
    return Explanation(
        name,
        "precision_loss",
        cause,
        limit=lambda s: s.bounds.few_digits,
        confirmed_by=lambda s: s.shows_alone() and s.is_noise() and confirmed_by(s),
        detail=detail,
    )


_RACES = (
    Explanation(
        "atomic adds in a narrow dtype",
        "precision_loss",
        "accumulator",
        applies=Suspect.is_racing,
        limit=lambda s: s.bounds.narrow_accumulator,
        confirmed_by=lambda s: (
            s.shows_alone() and s.shrinks_in_short_sums() and s.counts_exactly() is not False
        ),
        detail=_LONG_SUMS,
    ),
    Explanation(
        "a race",
        "mismatch",
        "race",
        applies=Suspect.is_racing,
        detail=lambda s: f"It took {s.seen.distinct} values from the same inputs.",
    ),
)


def _cast_dtype(s: Suspect) -> str:
    assert s.seen.cast is not None
    return s.seen.cast.dtype


_LOST_DIGITS = (
    Explanation(
        "quantised weights",
        "precision_loss",
        "quantization",
        applies=lambda s: s.seen.weight_error,
        limit=lambda s: times(s.bounds.noise, t.CAST_MARGIN * (s.seen.weight_error or 0) / s.unit),
        detail="Its weights are quantised.",
    ),
    Explanation(
        "quantised inputs",
        "precision_loss",
        "quantization",
        applies=lambda s: s.seen.weight_error is not None,
        limit=lambda s: s.bounds.few_digits,
        confirmed_by=lambda s: s.shows_alone() and s.is_noise(),
        detail="It is a quantised layer, and rounds its inputs too.",
    ),
    Explanation(
        "a cast that was seen",
        "precision_loss",
        "narrowing",
        applies=lambda s: s.seen.cast,
        limit=lambda s: s.noise_in(_cast_dtype(s), t.CAST_MARGIN),
        detail=lambda s: f"It computes in {_cast_dtype(s)}.",
    ),
    _noise("results with few digits", "narrowing", _FEWER_DIGITS, Suspect.shows_few_digits),
    _noise(
        "an unstable formula",
        "unstable",
        "Its error is noise, far above a stable formula's.",
        lambda s: s.bounds.noise["rms"] > t.ILL_CONDITIONED * s.unit,
    ),
    _noise("a noisy accumulator", "accumulator", _LONG_SUMS, Suspect.shrinks_in_short_sums),
    _noise("narrowed operands", "narrowing", _FEWER_DIGITS, lambda s: True),
    # Cutting digits off always errs toward zero, so it lasts as a fault does. But it shows in the result's
    # own digits, or spares operands that have none to lose.
    Explanation(
        "digits cut off",
        "precision_loss",
        "narrowing",
        limit=lambda s: s.bounds.few_digits,
        confirmed_by=lambda s: (
            s.shows_alone() and s.persists() and (s.fits_a_coarser_grid() or s.spares_few_digits())
        ),
        detail=_FEWER_DIGITS,
    ),
    Explanation(
        "an accumulator that stalls or drifts",
        "precision_loss",
        "accumulator",
        limit=lambda s: s.bounds.one_sided,
        confirmed_by=lambda s: s.shows_alone() and s.shrinks_in_short_sums() and s.keeps_its_terms(),
        detail=_LONG_SUMS,
    ),
    Explanation(
        "a float32 constant in float64",
        "precision_loss",
        "narrowing",
        applies=lambda s: s.seen.precision.dtype == "float64",
        limit=lambda s: s.noise_in("float32", t.MARGIN),
        confirmed_by=Suspect.shows_alone,
        detail="A float32 constant inside it would do that.",
    ),
)

_UNTRIED = (
    Explanation(
        "flips that could not be tried",
        "inconclusive",
        "untried",
        applies=lambda s: (
            s.seen.is_opaque and not s.seen.results(FLIPS) and s.errors["rms"] < t.MORE_THAN_FLIPS
        ),
        detail="Flipped decisions could explain it, but were not tried.",
    ),
    Explanation(
        "a long sum that could not be tried",
        "inconclusive",
        "untried",
        applies=lambda s: not s.seen.is_opaque,
        limit=lambda s: s.bounds.any_order,
        confirmed_by=lambda s: not s.shows_alone(),
        detail="A long sum could explain the error, but the trials to tell were not done.",
    ),
)

# However gross the error, the formula is right if rounding each op's result is enough to make it.
BREAKDOWNS = (
    Explanation(
        "an overflow between two ops",
        "precision_loss",
        "overflow",
        confirmed_by=lambda s: s.comes_of_rounding_each_op() and s.seen.results(ROUNDED)[0]["overflowed_in"],
        detail=lambda s: (
            f"A value in {s.seen.results(ROUNDED)[0]['overflowed_in']['op']} is too large for it."
        ),
    ),
    Explanation(
        "a pole or an underflow between two ops",
        "precision_loss",
        "unstable",
        confirmed_by=Suspect.comes_of_rounding_each_op,
        detail="Rounding each op's result is enough to give this error.",
    ),
)


def _loses_terms(s: Suspect) -> str | None:
    is_known = s.seen.tries(INTEGER) and s.shows_alone()
    return "It is wrong on small integers too." if is_known and s.counts_exactly() is False else None


EXPLANATIONS: Sequence[Explanation] = (
    *_ROUNDING,
    *_SUMMATION_ORDER,
    *_CHANCE,
    *_RACES,
    *_LOST_DIGITS,
    *_UNTRIED,
    *BREAKDOWNS,
)
_NONE_HOLDS = Explanation("a wrong value", "mismatch", "wrong_value", detail=_loses_terms)


def explain(seen: Observation, scale: float) -> Finding:
    suspect = Suspect(seen, scale)
    return next((each for each in EXPLANATIONS if each.holds(suspect)), _NONE_HOLDS).finding(suspect)


def explain_non_finite(seen: Observation, finding: Finding) -> Finding:
    """`finding` is the mismatch that NaNs or infinities on one side are, unless they are explained."""
    suspect = Suspect(seen, 1.0)
    for each in BREAKDOWNS:
        if each.holds(suspect):
            return replace(finding, verdict=each.verdict, cause=each.cause, detail=each.detail_of(suspect))
    return finding
