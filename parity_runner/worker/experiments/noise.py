"""How much error honest rounding causes in a call, found by imitating it on the reference.

Every op's result is jittered, once by a small amount and once by twice that in the same direction.
Exact ties break alike in both runs, so the difference between them holds only the noise.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable

import torch

from ..arithmetic.jitter import Jitter
from ..base.parts import in_chunks
from ..base.statistics import measure
from ..base.tensors import copy_in_float64, is_inexact
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import LOSS, ROOT, CallId, Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment, Target
from ..step.failure import attempt
from .registry import experiment


@experiment("noise", "flips")
def noise(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """One draw of the noise in each target, for each of STATISTICS.

    With no amplitude the jitter is gentle and the result is scaled to the precision. With one, the jitter
    really is that large, and may flip decisions.
    """
    found: list[Figures | None] = [None] * len(request.targets)
    if not request.amplitude:
        with attempt():
            found = [_noise_of_sum(scope, target, request) for target in request.targets]
    return alone_or_in_the_model(scope, lambda outer: _sample_noise(outer, request), found)


def alone_or_in_the_model(
    scope: SingleCall, sample: Callable[[SingleCall], list[Figures | None]], found: list[Figures | None]
) -> list[Figures | None]:
    """Fill the gaps in `found`. A call with state in its own objects may repeat only in the whole model."""
    whole = scope.call_id if scope.call_id.module == LOSS else CallId(ROOT, 0)
    for outer in dict.fromkeys([scope.call_id, whole]):
        if None in found:
            with attempt():
                found = [earlier or new for earlier, new in zip(found, sample(replace(scope, call_id=outer)))]
    return found


def sum_of_shares(scope: SingleCall, key: Key, jitter: Jitter | None) -> torch.Tensor | None:
    """A gradient as the sum of its recorded shares. None if it is no such sum.

    The calls that use the tensor may lie all over the model, so no single call would repeat the sum.
    """
    entry = scope.recording.entries.get(key, {})
    shares = [Key(*share) for share in entry.get("shares", ())]
    if len(shares) < 2 or entry["hooked_by"]:
        return None
    total = torch.zeros(entry["shape"], dtype=torch.float64)
    for share in (scope.recording[share].double() for share in shares):
        total = jitter.jittered(total + jitter.jittered(share)) if jitter else total + share
    return total


def _noise_of_sum(scope: SingleCall, target: Target, request: RunExperiment) -> Figures | None:
    """The noise of a gradient whose whole error comes from adding its shares. Nothing is run."""
    size = scope.stepper.placed.gentle_jitter
    exact = sum_of_shares(scope, target.key, None)
    jittered = sum_of_shares(scope, target.key, Jitter(scope.call_id, request.precision, size, request.seed))
    if exact is None or jittered is None:
        return None
    error, sample = (
        measure(side, exact, target.dtype, scales=target.scales)
        for side in (scope.recording[target.key], jittered)
    )
    if not math.isclose(error.rms, target.rms, rel_tol=thresholds.SAME_ERROR):
        return None
    return {name: noise * request.precision.unit / size for name, noise in sample.errors.items()}


def _sample_noise(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """Run the call under jitter twice. A target whose value the call alone does not repeat gets None."""
    wanted = {target.key: target for target in request.targets}
    precision, amplitude = request.precision, request.amplitude
    size, own_unit = amplitude or scope.stepper.placed.gentle_jitter, FORMATS[scope.stepper.placed.dtype].unit
    first: dict[Key, torch.Tensor] = {}
    found: dict[Key, dict[str, float]] = {}

    def is_wanted(pair: Pair) -> bool:
        return pair.key in wanted and not pair.problem and is_inexact(pair.computed)

    def keep(pair: Pair) -> None:
        if is_wanted(pair):
            first[pair.key] = copy_in_float64(pair.computed)

    def subtract(pair: Pair) -> None:
        if not is_wanted(pair) or pair.key not in first or pair.recorded is None:
            return
        target, once = wanted[pair.key], first.pop(pair.key)
        noise = copy_in_float64(pair.computed).sub_(once)
        # Jitter moves an element off its pole, and its noise would then swamp all the others.
        for moved, values, recorded in in_chunks(noise, once, pair.recorded.to(noise.device)):
            unjudged = (moved != moved) | ~(recorded.double().abs() < math.inf)
            moved.masked_fill_(unjudged, 0)
            values.masked_fill_(unjudged, 0)
        truth = once if amplitude else once.sub_(noise)
        if not amplitude:
            error = measure(pair.recorded, truth, target.dtype, scales=target.scales).rms
            most = thresholds.REDONE_TIMES * target.rms + thresholds.REDONE_UNITS * precision.unit
            if error > most and error > thresholds.NO_ERROR:
                return
        gain = 1.0 if amplitude else precision.unit / size
        sample = measure(noise.add_(truth), truth, target.dtype, scales=target.scales)
        found[pair.key] = {name: each * gain for name, each in sample.errors.items()}
        if not amplitude and sample.rms > sample.signal * thresholds.TRUE_ZERO:
            # The jitter is far too faint to move a real value this much. So the true value is zero, and
            # what we hold is our own round-off. Scaled up, that is a sample of the candidate's.
            own = measure(truth * 2, truth, target.dtype, scales=target.scales)
            gain = precision.unit / own_unit
            found[pair.key] = {
                name: max(each, own.errors[name] * gain) for name, each in found[pair.key].items()
            }

    # Where calls do not pair up, a tensor has the round-off of all since the last one that was anchored.
    is_aligned = scope.recording.header.is_aligned
    jittered = None if is_aligned else request.jittered_call
    # A decision very near its tie flips in both runs alike, so the later samples of flips start from nearer.
    is_late = amplitude and request.seed >= thresholds.FLIP_SAMPLES
    for multiple, on_pair in zip((thresholds.NEAREST_FLIP, 1) if is_late else (1, 2), (keep, subtract)):
        jitter = Jitter(jittered, precision, size * multiple, request.seed).sparing(is_aligned)
        scope.run(Replayer(scope.recording, on_pair, jitter.at_boundary), request.backward, jitter.within)
    return [found.get(key) for key in request.keys]
