"""Whether a gradient differs only in which of several equal elements it went to."""

from __future__ import annotations

import numpy as np

from ..base.tensors import flat_float64
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .registry import experiment


@experiment("ties")
def unconserved_error(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """The relative error of the input gradients, once those of equal input values are added together."""
    values, errors, energy = [], [], 0.0

    def collect(pair: Pair) -> None:
        nonlocal energy
        is_own = pair.key.call == scope.call_id and pair.key.role == "grad_input"
        given = scope.recording.get(pair.key._replace(role="input")) if is_own else None
        if given is not None and pair.recorded is not None and not pair.problem:
            inputs, actual, expected = (
                flat_float64(t).numpy() for t in (given, pair.recorded, pair.computed)
            )
            values.append(inputs)
            errors.append(actual - expected)
            energy += float(np.square(expected).sum())

    scope.run(Replayer(scope.recording, collect), True)
    if not energy:
        return [None] * len(request.targets)
    groups = np.unique(np.concatenate(values), return_inverse=True)[1]
    left = np.bincount(groups, np.concatenate(errors))
    return [{"rms": float(np.sqrt(np.square(left).sum() / energy))}] * len(request.targets)
