"""How far the sides of a job can share random draws."""

from __future__ import annotations

from typing import Sequence

from .executions import EXECUTIONS
from .schema import Setup

# The best first.
_WAYS = (
    "replayed",  # the reference takes the candidate's draws, op by op
    "unfused",  # the same, with dropout off inside attention and RNN kernels
    "off",  # dropout is off, and numpy draws for `torch.rand` and its like
    "no_dropout",  # dropout is off
    "no_layers",  # dropout layers are off; TorchScript compiles the real functions, whatever we replace
)


def draw_sharing(setups: Sequence[Setup], can_watch_ops: bool) -> str:
    """The best of `_WAYS` that every side allows. `can_watch_ops` is false if the model compiles itself."""
    limits = [EXECUTIONS[setup.execution].draws for setup in setups]
    limits += ["unfused" for setup in setups if setup.device != "cpu"]
    limits += ["no_dropout" for setup in setups if setup.ranks > 1]  # a mask's values show no layout
    limits += [] if can_watch_ops else ["off"]
    return max(limits, key=_WAYS.index)
