"""How large an error each explanation predicts."""

import math
from dataclasses import dataclass

from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import STATISTICS
from .evidence import Limits, Observation
from .experiments import NOISE


def larger(*limits: Limits) -> Limits:
    return {name: max(each[name] for each in limits) for name in STATISTICS}


def times(limits: Limits, factor: float) -> Limits:
    return {name: limits[name] * factor for name in STATISTICS}


def _limits(overall: float, worst: float) -> Limits:
    return {"rms": overall, "bias": overall, "peak": worst, "bulk": worst}


def screen(seen: Observation) -> Limits:
    """Errors that ordinary kernels make on ordinary data, and that need no explaining."""
    precision = seen.precision
    if precision.is_narrow:
        return times(_limits(t.NARROW_RMS, t.NARROW_PEAK), precision.unit)
    walk = min(t.WALK * math.sqrt(seen.terms), t.LONGEST_WALK) if seen.reduction > 1 else 0.0
    rms = max(t.WIDE_RMS, walk)
    sides_that_round = 2 if seen.reference_dtype == precision.dtype else 1
    limits = {**_limits(rms, t.WIDE_PEAK_OVER_RMS * rms), "bias": t.WIDE_BIAS}
    return times(limits, precision.unit * sides_that_round)


@dataclass(frozen=True)
class Bounds:
    noise: Limits  # of one rounding in each op, as the call's conditioning magnifies it
    rounding: Limits
    order: Limits  # of a long sum, in any order that keeps its partial sums near its total
    reshuffled: Limits  # of any other stable way to compute it, Winograd's and FFT's too
    stagnating: Limits  # of a long sum of one sign, in which the smallest terms get lost
    stalling: Limits  # the same, and for a narrow parameter's gradient, of a sum kept in its own dtype
    as_written: Limits  # those of its own sums, also where their partial sums dwarf the total
    any_order: Limits  # all of the above
    narrow_accumulator: Limits  # of a sum that is kept in the tensor's own dtype
    one_sided: Limits  # the same, where near-equal terms all round one way and the partial sums then cancel
    few_digits: Limits  # of the same formula in the coarsest format in use


def bounds(seen: Observation, scale: float) -> Bounds:
    """`scale` is the user's factor on all that passes."""
    precision, terms = seen.precision, _terms(seen)
    half_a_unit = dict.fromkeys(STATISTICS, precision.unit / 2)  # the result's own rounding
    measured = larger(half_a_unit, *seen.results(NOISE))
    rounding = larger(screen(seen), times(measured, t.MARGIN))
    if precision.is_narrow:
        rounding["bias"] = max(rounding["bias"], _bias_from_constants(seen, measured))
    # Jitter is independent from element to element, but the error of one sum may reach them all.
    noise = {**measured, "bias": max(measured["bias"], measured["rms"])}
    accumulated = times(noise, precision.accumulator_unit / precision.unit)
    short_sum = min(t.SHORT_NARROW_SUM, math.sqrt(terms) if _is_vector_gradient(seen) else math.inf)
    order = larger(rounding, times(noise, short_sum), times(accumulated, math.sqrt(terms)))
    cancelling = times(accumulated, math.sqrt(terms * min(terms, seen.reduction)))
    reshuffled, stagnating = _reshuffled(seen, order), _stagnating(seen, accumulated)
    stalling = _stalling(seen, noise) if seen.is_narrow_parameter_gradient else stagnating
    return Bounds(
        noise=noise,
        rounding=times(rounding, scale),
        order=times(order, scale),
        reshuffled=times(reshuffled, scale),
        stagnating=times(larger(order, _lasting(seen, stagnating, noise)), scale),
        stalling=times(larger(order, _lasting(seen, stalling, noise)), scale),
        as_written=times(larger(order, stalling, cancelling), scale),
        any_order=times(larger(reshuffled, stalling, cancelling), scale),
        narrow_accumulator=times(noise, terms),
        one_sided=times(noise, terms * math.sqrt(min(terms, seen.reduction))),
        few_digits=times(noise, t.MARGIN * t.FEWEST_DIGITS / precision.unit),
    )


def _bias_from_constants(seen: Observation, noise: Limits) -> float:
    """A constant that the call rounds is wrong by the same factor in every element.

    Ill conditioning raises the noise unevenly. So where the noise is spread out and the error is one
    factor, high noise does not explain that factor, and only a few units are allowed.
    """
    is_spread = noise["bias"] < t.SPREAD_NOISE * noise["rms"]
    is_one_factor = seen.errors["bias"] > t.ALL_BIAS * seen.errors["rms"]
    cap = t.SHARED_FACTOR * seen.precision.unit if is_spread and is_one_factor else math.inf
    return min(t.ROUNDED_CONSTANTS * noise["rms"], cap)


def _is_vector_gradient(seen: Observation) -> bool:
    return seen.key.role == "param_grad" and len(seen.shape or ()) == 1


def _terms(seen: Observation) -> int:
    """A bias or a scale gets one term from each element that it touches, so its sums' length is known."""
    return min(seen.terms, seen.reduction) if _is_vector_gradient(seen) else seen.terms


def _reshuffled(seen: Observation, order: Limits) -> Limits:
    transformed = t.TRANSFORMED * seen.precision.accumulator_unit
    worst = max(t.TRANSFORMED_PEAK * transformed, t.HEAVY_TAIL * seen.precision.unit)
    elsewhere = {**order, "peak": t.OTHER_WORST * order["peak"], "bulk": t.OTHER_WORST * order["bulk"]}
    return larger(elsewhere, _limits(transformed, worst))


def _stagnating(seen: Observation, accumulated: Limits) -> Limits:
    terms = _terms(seen)
    share_lost = min(1.0, math.sqrt(terms * seen.precision.accumulator_unit))
    return times(accumulated, t.STAGNATION * terms * share_lost)


def _stalling(seen: Observation, noise: Limits) -> Limits:
    """torch's CPU LayerNorm adds its parameters' gradients up in their own dtype."""
    most = _limits(t.STALLED_RMS, 1.0)
    return {name: min(noise[name] * _terms(seen), most[name]) for name in STATISTICS}


def _lasting(seen: Observation, stagnating: Limits, noise: Limits) -> Limits:
    """How much of a stagnating sum's error can survive a nudge."""
    terms = _terms(seen)
    growth = t.MOST_CONCENTRATED * seen.errors["rms"] / noise["rms"]
    if seen.precision.is_narrow:  # a short sum has no time to stagnate
        growth = min(growth, 2 * terms * math.sqrt(terms * seen.precision.unit))
    return {name: min(limit, growth * noise[name]) for name, limit in stagnating.items()}
