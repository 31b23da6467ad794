"""How far round-off can move the results of a whole step, with nothing anchored to hold it back."""

from __future__ import annotations

from typing import Any

import torch

from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dense
from ..observe.observer import Listener
from ..passes.end_to_end import SharedDraws
from ..passes.replayer import Replayer
from ..protocol.formats import STATISTICS
from ..protocol.keys import Key
from ..step.step import Stepper
from .jitter import GENTLE, Jitter


def sample_whole_noise(
    stepper: Stepper,
    recording: Recording,
    targets: list[dict[str, Any]],
    precision: dict[str, Any],
    amplitude: float | None,
    seed: int,
    same_forward: bool,
) -> list[dict[str, float] | None]:
    """One draw for each target, as `sample_noise` gives. Of integers, it says how many flipped.

    With `same_forward` the runs in question took the same decisions, and so do these.
    """
    keys = [Key(*target["key"]) for target in targets]

    def run(size: float) -> dict[Key, torch.Tensor]:
        listener: Listener = (
            Replayer(recording, lambda pair: None) if same_forward else SharedDraws(recording)
        )
        listener.wants_gradients = listener.wants_results = False
        observer = stepper.observer(listener, ())
        jitter = Jitter(None, precision, size, seed).within(observer)
        results = stepper.run_step(observer, handlers=[jitter]).tensors
        return {key: dense(results[key]).clone() for key in keys if key in results}

    once, twice = (run((amplitude or GENTLE) * multiple) for multiple in (1, 2))
    gain = 1.0 if amplitude else precision["unit"] / GENTLE
    found: list[dict[str, float] | None] = []
    for key, target in zip(keys, targets):
        if key not in once or key not in twice or once[key].shape != twice[key].shape:
            found.append(None)
        elif once[key].is_floating_point():
            sample = measure(twice[key], once[key], target["dtype"], scales=target["scales"])
            found.append({name: sample[name] * gain for name in STATISTICS})
        else:
            found.append({"flipped": int((once[key] != twice[key]).sum())})
    return found
