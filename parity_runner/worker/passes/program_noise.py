"""Whether a converted program's dropout is as strong, and as random, as that of the model's own code.

Their masks cannot be shared. So each runs under several seeds, and their outputs must scatter alike.
"""

from __future__ import annotations

from dataclasses import replace
from unittest.mock import patch

import torch

from ..base import devices
from ..base.tensors import flat_float64, is_real
from ..observe.observer import Listener
from ..protocol import thresholds
from ..protocol.measurements import Scatter
from ..step.step import Stepper


def other_scatter(stepper: Stepper) -> Scatter | None:
    """How the two scatter, if they differ. Healthy ones overlap after three or four seeds, giving None."""
    placed, device = stepper.placed, devices.of(stepper.placed.device)

    def outputs(is_converted: bool, seed: int = placed.seed) -> torch.Tensor:
        with patch.object(placed, "seed", seed):
            return _outputs(stepper, is_converted)

    with placed.dropout_on():
        placed.reseed()
        first, draws = device.run_noting_draws(lambda: outputs(False))
        if not draws:
            return None
        previous = {False: first, True: outputs(True)}
    quiet = outputs(False)
    # For the code and for the program: how far each run is from one without dropout, and from the last.
    samples: dict[str, tuple[list[float], list[float]]] = {"strength": ([], []), "change": ([], [])}
    for seed in range(placed.seed + 1, placed.seed + 1 + thresholds.SCATTER_SEEDS):
        for is_converted in (False, True):
            with placed.dropout_on():
                now = outputs(is_converted, seed)
            for name, other in (("strength", quiet), ("change", previous[is_converted])):
                if name in samples:
                    samples[name][is_converted].append(_distance(now, other, quiet))
            previous[is_converted] = now
        samples = {
            name: pair
            for name, pair in samples.items()
            if _gap(*pair) > thresholds.SCATTER_GAP * max(map(max, pair))
        }
        if not samples:
            return None
    round_off = _distance(outputs(True), quiet, quiet)
    for name, (own, converted) in samples.items():
        if _gap(own, converted) > thresholds.SCATTER_MARGIN * round_off:
            return Scatter(
                name, sum(converted) / thresholds.SCATTER_SEEDS, sum(own) / thresholds.SCATTER_SEEDS
            )
    return None


def _outputs(stepper: Stepper, is_converted: bool) -> torch.Tensor:
    eager = replace(stepper, watches_ops=False)
    observer = None if is_converted else eager.observer(Listener(), ())
    results = stepper.run_step(observer, with_state=False).tensors
    flat = [flat_float64(t) for key, t in results.items() if key.role == "output" and is_real(t)]
    return torch.cat([torch.zeros(1, dtype=torch.float64), *flat])


def _distance(first: torch.Tensor, second: torch.Tensor, scale: torch.Tensor) -> float:
    """Relative to `scale`, over the finite elements. It is 0 for outputs whose shapes are random."""
    if not first.shape == second.shape == scale.shape:
        return 0.0
    finite = torch.isfinite(first + second + scale)
    return float((first - second)[finite].norm()) / (float(scale[finite].norm()) or 1.0)


def _gap(first: list[float], second: list[float]) -> float:
    """The gap between two samples' ranges. It is negative if they overlap."""
    return max(min(first) - max(second), min(second) - max(first))
