"""How large an error each innocent explanation predicts."""

import math
from dataclasses import dataclass

from ..worker.protocol.formats import STATISTICS
from .evidence import Limits, Observation

# A sample of noise is one draw, and the candidate's error is another.
MARGIN = 2.5
# A few additions in a narrow dtype itself, as scatter kernels make, are still a matter of order.
_SHORT_NARROW_SUM = 8.0
# In units. NNPACK's convolutions measure about 20; the mildest narrowing, to TF32, about 3,500.
_TRANSFORMED = 256.0
_HEAVY_TAIL = 64.0  # units in the worst of a million elements, where the typical one has 1
_STALLED = {"rms": 0.25, "bias": 0.25, "peak": 1.0, "bulk": 1.0}
_MOST_CONCENTRATED = 8.0
_SHARED_FACTOR = 8.0  # units
NEAR_TIE = 8.0  # times the flipping amplitude: so wide that a few samples flip all that round-off can
_FEWEST_DIGITS = 2.0**-4  # the unit round-off of the coarsest format in use, float8


def larger(*limits: Limits) -> Limits:
    return {name: max(each[name] for each in limits) for name in STATISTICS}


def times(limits: Limits, factor: float) -> Limits:
    return {name: limits[name] * factor for name in STATISTICS}


def screen(observation: Observation) -> Limits:
    """Errors that ordinary kernels make on ordinary data, and that need no explaining."""
    precision = observation.precision
    if precision.is_narrow:  # kernels accumulate in float32 and round once or twice
        return times({"rms": 1.5, "bias": 1.5, "peak": 3.0, "bulk": 3.0}, precision.unit)
    # Roundings in a sum add up as a random walk does, and in no particular direction.
    walk = min(max(32.0, 0.7 * math.sqrt(observation.terms)), 96.0) if observation.reduction > 1 else 32.0
    both_round = 2 if observation.reference_dtype == precision.dtype else 1
    return times({"rms": walk, "bias": 16.0, "peak": 5 * walk, "bulk": 5 * walk}, precision.unit * both_round)


@dataclass(frozen=True)
class Bounds:
    noise: Limits  # of one rounding in each op, as the call's conditioning magnifies it
    rounding: Limits
    order: Limits  # of a long sum, in any order that keeps its partial sums near its total
    reshuffled: Limits  # of any other stable way to compute it, Winograd's and FFT's too; only for noise
    stagnating: Limits  # of a long sum of one sign, in which the smallest terms get lost
    any_order: Limits  # all of those, and a long sum whose partial sums dwarf its total
    narrow_accumulator: Limits
    few_digits: Limits


def bounds(observation: Observation, scale: float) -> Bounds:
    precision, terms = observation.precision, _terms(observation)
    measured = larger(dict.fromkeys(STATISTICS, precision.unit / 2), *observation.results("noise"))
    rounding = larger(screen(observation), times(measured, MARGIN))
    if precision.is_narrow:
        rounding["bias"] = max(rounding["bias"], _from_constants(observation, measured))
    # Jitter is independent from element to element, but the error of one sum may reach them all.
    noise = {**measured, "bias": max(measured["bias"], measured["rms"])}
    accumulated = times(noise, precision.accumulator_unit / precision.unit)
    short_sum = (
        min(_SHORT_NARROW_SUM, math.sqrt(terms)) if _is_vector_gradient(observation) else _SHORT_NARROW_SUM
    )
    order = larger(rounding, times(noise, short_sum), times(accumulated, math.sqrt(terms)))
    cancelling = times(accumulated, math.sqrt(terms * min(terms, observation.reduction)))
    reshuffled, stagnating = _reshuffled(observation, order), _stagnating(observation, noise, accumulated)
    return Bounds(
        noise=noise,
        rounding=times(rounding, scale),
        order=times(order, scale),
        reshuffled=times(reshuffled, scale),
        stagnating=times(larger(order, _lasting(observation, stagnating, noise)), scale),
        any_order=times(larger(reshuffled, stagnating, cancelling), scale),
        narrow_accumulator=times(noise, terms),
        few_digits=times(noise, MARGIN * _FEWEST_DIGITS / precision.unit),
    )


def _from_constants(observation: Observation, noise: Limits) -> float:
    """Each constant that a call rounds, such as a temperature, errs alike everywhere.

    What magnifies the noise in many elements does so unevenly, and so cannot explain a large factor
    that they all share.
    """
    errors, is_spread = observation.errors, noise["bias"] < noise["rms"] / 4
    is_shared_factor = is_spread and errors["bias"] > 0.9 * errors["rms"]
    return min(
        1.5 * noise["rms"], _SHARED_FACTOR * observation.precision.unit if is_shared_factor else math.inf
    )


def _is_vector_gradient(observation: Observation) -> bool:
    return observation.key.role == "param_grad" and len(observation.shape or ()) == 1


def _terms(observation: Observation) -> int:
    """A bias or a scale gets one term from each element that it touches, so its sums' length is known."""
    return (
        min(observation.terms, observation.reduction)
        if _is_vector_gradient(observation)
        else observation.terms
    )


def _reshuffled(observation: Observation, order: Limits) -> Limits:
    precision = observation.precision
    transformed = _TRANSFORMED * precision.accumulator_unit
    # Another algorithm rounds other partial results, so its worst errors fall where ours do not.
    worst = max(8 * transformed, _HEAVY_TAIL * precision.unit)
    return {
        name: max(3 * limit, worst) if name in ("peak", "bulk") else max(limit, transformed)
        for name, limit in order.items()
    }


def _stagnating(observation: Observation, noise: Limits, accumulated: Limits) -> Limits:
    precision, terms = observation.precision, _terms(observation)
    if precision.is_narrow and observation.key.role == "param_grad":
        # torch's own CPU kernels add some of these up in the narrow dtype itself, LayerNorm's for one.
        # That is rounding at the precision asked for, until the sum stalls and its leading digit goes.
        return {name: min(noise[name] * terms, _STALLED[name]) for name in STATISTICS}
    return times(accumulated, terms * min(1.0, math.sqrt(terms * precision.accumulator_unit)) / 8)


def _lasting(observation: Observation, stagnating: Limits, noise: Limits) -> Limits:
    """How much of a stagnating sum's error can survive a nudge."""
    terms = _terms(observation)
    # What stagnates reaches most elements, so it cannot account for an error that sits in a few.
    growth = _MOST_CONCENTRATED * observation.errors["rms"] / noise["rms"]
    if observation.precision.is_narrow:  # and a short sum has no time to stagnate
        growth = min(growth, 2 * terms * math.sqrt(terms * observation.precision.unit))
    return {name: min(limit, growth * noise[name]) for name, limit in stagnating.items()}


def flipping_amplitude(observation: Observation) -> float:
    """Jitter large enough to flip every decision that rounding may have flipped.

    A narrow dtype flips thousands, so any sample is a fair one. float32 flips a handful, and a sample
    needs many more to be sure of holding one as harmful as the worst of them.
    """
    precision = observation.precision
    return precision.unit if precision.is_narrow else 32 * precision.unit
