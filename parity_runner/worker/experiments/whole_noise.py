"""How far round-off can move the results of a whole step, with nothing anchored to hold it back."""

from __future__ import annotations

import torch

from ..arithmetic.jitter import Jitter
from ..base.statistics import measure
from ..base.tensors import dense
from ..observe.observer import Listener
from ..passes.replayer import Replayer
from ..passes.shared_draws import SharedDraws
from ..passes.single_call import SingleCall
from ..protocol.keys import Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .registry import experiment


@experiment("noise", "flips", "near_ties", unanchored=True)
def whole_noise(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """One sample of each target's noise, as from `noise`. For integers, how many of them flipped."""
    stepper, recording, keys = scope.stepper, scope.recording, request.keys
    precision, amplitude = request.precision, request.amplitude

    def run(size: float) -> dict[Key, torch.Tensor]:
        listener: Listener = (
            Replayer(recording, lambda pair: None) if request.same_forward else SharedDraws(recording)
        )
        listener.wants_gradients = listener.wants_results = False
        observer = stepper.observer(listener, ())
        jitter = Jitter(None, precision, size, request.seed).within(observer)
        results = stepper.run_step(observer, handlers=[jitter]).tensors
        return {key: dense(results[key]).clone() for key in keys if key in results}

    step = amplitude or stepper.placed.gentle_jitter
    once, twice = run(step), run(2 * step)
    gain = 1.0 if amplitude else precision.unit / step
    found: list[Figures | None] = []
    for key, target in zip(keys, request.targets):
        if key not in once or key not in twice or once[key].shape != twice[key].shape:
            found.append(None)
        elif once[key].is_floating_point():
            sample = measure(twice[key], once[key], target.dtype, scales=target.scales)
            found.append({name: size * gain for name, size in sample.errors.items()})
        else:
            found.append({"flipped": int((once[key] != twice[key]).sum())})
    return found
