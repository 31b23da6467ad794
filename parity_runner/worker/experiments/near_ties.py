"""Whether round-off can flip the integers that differ, as it can the index of one of two near equals."""

from __future__ import annotations

import torch

from ..arithmetic.jitter import Jitter
from ..base.tensors import dense
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol import thresholds
from ..protocol.keys import Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .registry import experiment


@experiment("near_ties")
def count_unexplained(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """For each tensor, how many elements lie outside the range that they take under jitter."""
    keys, amplitude = request.keys, request.amplitude or 0.0
    below: dict[Key, torch.Tensor] = {}
    above: dict[Key, torch.Tensor] = {}

    def narrow_down(pair: Pair) -> None:
        if pair.key in keys and pair.recorded is not None and not pair.problem:
            recorded, sample = pair.recorded.long(), dense(pair.computed).cpu().long()
            for outside, now in ((below, recorded < sample), (above, recorded > sample)):
                outside[pair.key] = outside.get(pair.key, now) & now

    def counts() -> dict[Key, int]:
        return {key: int((below[key] | above[key]).sum()) for key in below}

    scope.run(Replayer(scope.recording, narrow_down), False)
    for seed in range(thresholds.TIE_SAMPLES):
        if any(counts().values()):
            jitter = Jitter(request.jittered_call, request.precision, amplitude, seed)
            scope.run(Replayer(scope.recording, narrow_down, jitter.parting_ties), False, jitter.within)
    found = counts()
    return [{"unexplained": found[key]} if key in found else None for key in keys]
