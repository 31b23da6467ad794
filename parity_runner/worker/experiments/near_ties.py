"""Whether round-off can flip the integers that differ, as it can the index of one of two near equals."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..base.tensors import dense, random_like
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.keys import Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .jitter import Jitter
from .registry import experiment

_SAMPLES = 16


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
    for seed in range(_SAMPLES):
        if any(counts().values()):
            jitter = Jitter(request.jittered_call, request.precision, amplitude, seed)
            scope.run(
                Replayer(scope.recording, narrow_down, _at_boundary(jitter, amplitude, seed)),
                False,
                jitter.within,
            )
    found = counts()
    return [{"unexplained": found[key]} if key in found else None for key in keys]


def _at_boundary(jitter: Jitter, amplitude: float, seed: int) -> Any:
    """A kernel that cannot be looked into still decides from its inputs."""
    generator = np.random.RandomState(seed)

    def disturb(values: torch.Tensor, is_addend: bool) -> torch.Tensor:
        if not values.is_floating_point() or not values.numel():
            return values
        moved = jitter.jittered(values)
        sizes = moved.abs()[moved != 0]
        least = float(sizes.min()) if len(sizes) else 0.0  # zeros tie too, and no factor would part them
        return moved + (moved == 0).double() * random_like(moved, generator).double() * (least * amplitude)

    return disturb
