"""How far the sides of a job can share random draws. Imports no torch."""

from __future__ import annotations

from typing import Any, Sequence


def draw_sharing(sides: Sequence[dict[str, Any]]) -> str:
    """The best of these that every side allows.

    replayed    the reference takes the candidate's draws, op by op
    unfused     the same, with dropout off inside attention and RNN kernels
    off         dropout is off, and numpy draws for `torch.rand` and its like
    no_dropout  dropout is off
    no_layers   dropout layers are off; TorchScript compiles the real functions, whatever we replace
    """
    executions = {side["setup"]["execution"] for side in sides}
    if executions != {"eager"}:
        return "no_layers" if "script" in executions else "no_dropout"
    if not all(side["can_watch_ops"] for side in sides):
        return "off"
    return "replayed" if all(side["setup"]["device"] == "cpu" for side in sides) else "unfused"
