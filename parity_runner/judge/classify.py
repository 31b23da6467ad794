"""The calibrated policy's second question: if it is not round-off, what kind of fault is it?"""

from collections.abc import Sequence
from dataclasses import replace

from ..worker.protocol import thresholds as t
from .acquit import CUT_OFF, HIDDEN_IN_NOISE
from .bounds import times
from .evidence import Finding, Observation
from .experiments import FLIPS, INTEGER, ROUNDED
from .explanation import Explanation, Question
from .suspect import Suspect

_LONG_SUMS = "Short sums are right, and long ones lose digits."
_FEWER_DIGITS = "It keeps fewer digits of its operands or its result than it was given."


def _noise(name: str, cause: str, detail: str, confirmed_by: Question) -> Explanation:
    """A row for lost precision: the error changes at random when the inputs are nudged, as noise does."""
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


def _is_noise_of_quantizing(s: Suspect) -> bool:
    """Trials may be lacking, and rounded weights err alike after a nudge. Then the rounding must be seen."""
    seen, is_tried = s.seen, s.shows_alone()
    is_seen = seen.quantizes and not seen.is_off_by_a_factor
    return (is_tried and s.is_noise()) or (is_seen and (seen.weight_error is not None or not is_tried))


FLOAT32_CONSTANT = Explanation(
    "a float32 constant in float64",
    "precision_loss",
    "narrowing",
    applies=lambda s: s.seen.precision.dtype == "float64",
    limit=lambda s: s.noise_in("float32", t.MARGIN),
    confirmed_by=Suspect.shows_alone,
    detail="A float32 constant inside it would do that.",
)
_LOST_DIGITS = (
    Explanation(
        "quantised weights",
        "precision_loss",
        "quantization",
        applies=lambda s: s.seen.weight_error,
        limit=lambda s: times(s.bounds.noise, t.CAST_MARGIN * (s.seen.weight_error or 0) / s.unit),
        # Rounding goes both ways, so a factor on many elements is a wrong scale.
        confirmed_by=lambda s: not (s.seen.is_off_by_a_factor and s.seen.size > t.MANY),
        detail="Its weights are quantised.",
    ),
    Explanation(
        "quantised inputs",
        "precision_loss",
        "quantization",
        applies=lambda s: s.seen.is_quantized,
        limit=lambda s: s.bounds.few_digits,
        confirmed_by=_is_noise_of_quantizing,
        detail=lambda s: (
            "It rounds values to integers, as quantised code does."
            if s.seen.weight_error is None
            else "It is a quantised layer, and rounds its inputs too."
        ),
    ),
    Explanation(
        "a cast that was seen",
        "precision_loss",
        "narrowing",
        applies=lambda s: s.seen.cast,
        limit=lambda s: s.noise_in(_cast_dtype(s), t.CAST_MARGIN),
        detail=lambda s: f"It computes in {_cast_dtype(s)}.",
    ),
    Explanation(
        "roundings to a narrower dtype",
        "precision_loss",
        "narrowing",
        applies=lambda s: s.seen.is_by_value,
        confirmed_by=Suspect.narrower_dtype,
        detail=lambda s: (
            f"Its error is made of roundings to {s.narrower_dtype()}. "
            f"If that is meant, set dtype={s.narrower_dtype()}."
        ),
    ),
    Explanation(
        "an approximate function",
        "precision_loss",
        "narrowing",
        applies=lambda s: s.seen.approximates and s.seen.precision.dtype == "float32",
        limit=lambda s: times(s.bounds.noise, t.FAST_TANH / s.unit),
        detail="cuDNN's small RNNs approximate tanh. determinism.cudnn_enabled=false avoids them.",
    ),
    _noise("results with few digits", "narrowing", _FEWER_DIGITS, Suspect.shows_few_digits),
    _noise(
        "an unstable formula",
        "unstable",
        "Its error is noise, far above a stable formula's.",
        lambda s: s.is_ill_conditioned,
    ),
    _noise(
        "cancellation inside a kernel",
        "unstable",
        "It loses digits on these values, and not on ordinary ones.",
        Suspect.spares_ordinary_values,
    ),
    _noise("a noisy accumulator", "accumulator", _LONG_SUMS, Suspect.shrinks_in_short_sums),
    _noise(
        "noise in some elements",
        "unstable",
        "Some of its results lose their digits, and most keep them.",
        Suspect.spares_most_elements,
    ),
    _noise("narrowed operands", "narrowing", _FEWER_DIGITS, lambda s: True),
    # Truncation always errs toward zero, so a nudge leaves its error in place, as with a wrong formula. Two
    # things tell them apart: the result fits a coarser grid, or operands with few digits come out right.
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
        limit=Suspect.harm_of_its_accumulator,
        # A cast also rounds the terms, so then short sums keep part of the error.
        confirmed_by=lambda s: (
            s.shows_alone() and (s.mostly_goes_in_short_sums() or s.seen.cast) and s.keeps_its_terms()
        ),
        detail=_LONG_SUMS,
    ),
    FLOAT32_CONSTANT,
)


def _may_be_untried_flips(s: Suspect) -> bool:
    """A flipped route gives a port's pairs other shapes, so no run with it ends. It spoils few elements."""
    if s.seen.is_by_value and s.seen.gave_up(FLIPS) and s.elements_in_error < t.FEW_FLIPS * s.seen.size:
        return not s.seen.is_off_by_a_factor
    return s.seen.is_opaque and not s.seen.results(FLIPS) and s.errors["rms"] < t.MORE_THAN_FLIPS


_UNTRIED = (
    Explanation(
        "flips that could not be tried",
        "inconclusive",
        "untried",
        applies=_may_be_untried_flips,
        detail="Flipped decisions could explain it, but were not tried.",
    ),
    Explanation(
        "a long sum that could not be tried",
        "inconclusive",
        "untried",
        applies=lambda s: not s.seen.is_opaque,
        limit=Suspect.harm_of_an_untried_sum,
        confirmed_by=lambda s: not s.shows_alone(),
        detail="A long sum or another algorithm could explain it, but the trials to tell were not done.",
    ),
)

# However gross the error, the formula is right if the dtype's range or rounding is enough to make it.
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
    Explanation(
        "an overflow inside a kernel",
        "precision_loss",
        "overflow",
        confirmed_by=Suspect.what_overflows,
        detail=lambda s: (
            f"It breaks down just where the {s.what_overflows()} of its values overflow "
            f"{s.seen.precision.dtype}."
        ),
    ),
)


def _loses_terms(s: Suspect) -> str | None:
    is_known = s.seen.tries(INTEGER) and s.shows_alone()
    return "It is wrong on small integers too." if is_known and s.counts_exactly() is False else None


KINDS: Sequence[Explanation] = (CUT_OFF, HIDDEN_IN_NOISE, *_RACES, *_LOST_DIGITS, *_UNTRIED, *BREAKDOWNS)
_NONE_HOLDS = Explanation("a wrong value", "mismatch", "wrong_value", detail=_loses_terms)


def classify(suspect: Suspect) -> Finding:
    return next((each for each in KINDS if each.holds(suspect)), _NONE_HOLDS).finding(suspect)


def explain_non_finite(seen: Observation, finding: Finding) -> Finding:
    """Turn `finding`, a mismatch for one-sided NaNs, into lost precision if the dtype is their cause."""
    suspect = Suspect(seen, 1.0)
    for each in BREAKDOWNS:
        if each.holds(suspect):
            return replace(finding, verdict=each.verdict, cause=each.cause, detail=each.detail_of(suspect))
    return finding
