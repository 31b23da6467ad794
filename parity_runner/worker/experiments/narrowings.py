"""Whether an error is made of roundings to a narrower dtype, where the candidate cannot be run on other data.

Each op's operands are moved a little toward their rounded values. The result then moves by the sum of what
all those roundings do. Whichever of them the candidate made, its error lies along that sum. A wrong
formula's does not.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from ..arithmetic.jitter import rounds
from ..arithmetic.point import Arithmetic
from ..base import compat
from ..base.tensors import dense, is_real
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .recurrence import grid_of
from .registry import experiment

_NARROW = ("float16", "bfloat16")  # TF32 has the digits of the first
_OTHER_GRIDS = (1.1892, 1.4142, 1.6818, 1.0905)


def _rounding_of(values: torch.Tensor, dtype: str, stretch: float) -> torch.Tensor:
    rounded = (values * stretch).to(getattr(torch, dtype)).to(values.dtype) / stretch
    return torch.nan_to_num(rounded - values, 0, 0, 0)


class _FaintRounding(Arithmetic):
    changes_results = False

    def __init__(self, dtype: str, stretch: float) -> None:
        super().__init__()
        self._dtype, self._stretch = dtype, stretch

    def covers(self, op: Any) -> bool:
        return super().covers(op) and rounds(op)

    def operands(self, op: Any, args: Sequence[Any]) -> list[Any]:
        return [
            arg + _rounding_of(arg, self._dtype, self._stretch) * thresholds.FAINT_ROUNDING
            if is_real(arg)
            and arg.dim()
            and position not in compat.op_writes(op)
            and not _is_statistic(op, arg)
            else arg
            for position, arg in enumerate(args)
        ]


def _is_statistic(op: Any, arg: torch.Tensor) -> bool:
    """BatchNorm updates its statistics without declaring it."""
    return arg.dim() == 1 and "batch_norm" in compat.op_family(op)


@experiment("narrowings")
def weigh_narrowings(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """For each narrow dtype, the share of the error that lies along its roundings, and what chance gives."""
    pairs: dict[Key, Pair] = {}

    def keep(pair: Pair) -> None:
        if pair.key in request.keys and not pair.problem:
            pairs[pair.key] = pair._replace(computed=dense(pair.computed).double().clone())

    def products(dtype: str, stretch: float) -> dict[Key, tuple[float, float]]:
        found = {}

        def weigh(pair: Pair) -> None:
            if pair.key in pairs and pair.recorded is not None and not pair.problem:
                truth = pairs[pair.key].computed
                error = torch.nan_to_num(pair.recorded.to(truth) - truth, 0, 0, 0)
                moved = (dense(pair.computed).double() - truth) / thresholds.FAINT_ROUNDING
                along = error * (torch.nan_to_num(moved, 0, 0, 0) + _rounding_of(truth, dtype, stretch))
                energy = float(error.square().sum()) or math.inf
                found[pair.key] = float(along.sum()) / energy, float(along.norm()) / energy

        scope.run(Replayer(scope.recording, weigh), request.backward, _FaintRounding(dtype, stretch).within)
        return found

    scope.run(Replayer(scope.recording, keep), request.backward)
    real = {dtype: products(dtype, 1.0) for dtype in _NARROW}
    # A few rounded constants, such as rotary frequencies, can look like a wrong one. Other grids show that.
    others = [products(_NARROW[0], stretch) for stretch in _OTHER_GRIDS]

    def figures_of(key: Key) -> Figures:
        by_chance = math.sqrt(sum(each[key][0] ** 2 for each in others) / len(others))
        recorded = pairs[key].recorded
        assert recorded is not None
        found: Figures = {"grid": grid_of(recorded)[0]}
        for dtype, (share, spread) in ((dtype, each[key]) for dtype, each in real.items()):
            coarser = FORMATS[dtype].unit / FORMATS[_NARROW[0]].unit
            found[dtype] = {"share": share, "chance": max(spread, by_chance * coarser)}
        return found

    return [figures_of(key) if key in pairs else None for key in request.keys]
