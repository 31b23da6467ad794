"""The calibrated policy's first question: can round-off explain this error?"""

from collections.abc import Callable, Sequence

from ..worker.protocol import thresholds as t
from .bounds import larger
from .evidence import Finding, Limits
from .experiments import ELEMENTS, ROUNDED
from .explanation import Explanation, Question
from .parts import with_parts_judged
from .suspect import Suspect


def _is_a_fault_within_noise(s: Suspect) -> bool:
    """Each element is allowed what the noisiest could get, which would also cover a small fault."""
    peak = s.errors["peak"]
    stands_out = peak > max(s.screen["peak"], t.STANDS_OUT * s.bounds.rounding["peak"])
    if not stands_out or not s.keeps_its_spots():
        return False
    # A table that the call computes, such as one of positions, is rounded alike for any data.
    rounded = s.seen.result(ROUNDED)
    return rounded is not None and rounded["peak"] >= t.MOST * peak


# Two faults are small enough to pass for rounding, and so are ruled out before it.
CUT_OFF = Explanation(
    "results cut toward zero",
    "precision_loss",
    "truncation",
    applies=lambda s: s.scale <= 1 and (s.seen.statistics.share_cut or 0) >= t.ALWAYS_CUT,
    detail="It cuts toward zero where it should round, so its errors add up from layer to layer.",
    allowance=lambda s: {**s.screen, "bias": s.errors["bias"] / 2},
)
HIDDEN_IN_NOISE = Explanation(
    "a fault within the noise",
    "mismatch",
    "wrong_value",
    applies=lambda s: not (s.seen.is_opaque or s.seen.spread),
    limit=lambda s: s.bounds.rounding,
    confirmed_by=_is_a_fault_within_noise,
    detail="The same elements are off by the same factor on other data.",
    allowance=lambda s: {**s.bounds.rounding, "peak": s.screen["peak"]},
)

_ORDINARY = Explanation("ordinary rounding", "round_off", "rounding", limit=lambda s: s.screen)
_MAGNIFIED = Explanation("magnified rounding", "round_off", "rounding", limit=lambda s: s.bounds.rounding)


def _order(
    name: str,
    limit: Callable[[Suspect], Limits],
    confirmed_by: Question,
    races: bool = False,
    is_redrawn: bool = False,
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
        may_last=not is_redrawn,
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
        # A port never takes trials, and in a narrow dtype this limit would pass faults of several percent.
        lambda s: (
            not (s.shows_alone() or (s.seen.is_by_value and s.seen.precision.is_narrow))
            and ("bias" not in s.failing or s.errors["bias"] > t.BLIND)
        ),
    ),
    _order(
        "another algorithm",
        lambda s: s.bounds.reshuffled,
        lambda s: _has_all_digits(s) and not s.persists(),
        is_redrawn=True,
    ),
    _order(
        "a sum that cancels",
        lambda s: s.bounds.any_order,
        lambda s: _is_of_long_sums(s, persists=False) and not s.is_wrong_on_integers(),
        is_redrawn=True,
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
            and (s.counts_exactly() or (s.counts_exactly() is None and s.is_redrawn_by_rescaling()))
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
        may_last=True,
    ),
    Explanation(
        "another pick among equals",
        "round_off",
        "flipped_decision",
        applies=lambda s: s.seen.key.is_share_of_own_input and s.errors["peak"] >= t.A_WHOLE_GRADIENT,
        confirmed_by=Suspect.went_to_an_equal,
        allowance=lambda s: larger(s.bounds.rounding, s.errors),
        resolution=lambda s: s.bounds.rounding["rms"],
        may_last=True,
    ),
)

# A jitter draws each rounding apart. Real ones may all go one way, as when a bias is too small to be added.
_ROUNDED_ALIKE = Explanation(
    "roundings that go alike",
    "round_off",
    "rounding",
    applies=lambda s: s.seen.precision.is_narrow and not (s.seen.is_opaque or s.seen.hides_draws),
    limit=lambda s: s.bounds.order,
    confirmed_by=lambda s: (
        not s.is_ill_conditioned and s.shows_alone() and s.persists() and s.is_mostly_each_ops_rounding()
    ),
    resolution=lambda s: s.bounds.rounding["rms"],
    may_last=True,
)

_IN_EACH_ELEMENT = Explanation(
    "each element within its own deviation",
    "round_off",
    "rounding",
    confirmed_by=Suspect.is_within_each_deviation,
    allowance=lambda s: larger(s.bounds.rounding, s.errors),
    resolution=lambda s: max(s.bounds.rounding["bias"], t.MARGIN * s.seen.results(ELEMENTS)[0]["deviation"]),
)

# The cheapest first: one that holds spares the others' experiments.
ACQUITTALS: Sequence[Explanation] = (
    _MAGNIFIED,
    *_SUMMATION_ORDER,
    *_CHANCE,
    _ROUNDED_ALIKE,
    _IN_EACH_ELEMENT,
)


def acquit(suspect: Suspect) -> Finding | None:
    """None if round-off cannot explain the tensor as a whole. If it can, one of its parts may still fail."""
    if CUT_OFF.holds(suspect):
        return None
    if _ORDINARY.holds(suspect):
        reason: Explanation | None = _ORDINARY
    elif HIDDEN_IN_NOISE.holds(suspect):
        return None
    else:
        reason = next((each for each in ACQUITTALS if each.holds(suspect)), None)
    return with_parts_judged(suspect, reason.finding(suspect), reason.may_last) if reason else None
