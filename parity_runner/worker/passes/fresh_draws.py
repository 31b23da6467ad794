"""Whether random numbers are new in each call. Sharing one step's draws hides a generator that is stuck."""

from __future__ import annotations

import torch

from ..base.tensors import dense, digest
from ..observe.calls import Call
from ..observe.observer import Listener
from ..protocol import thresholds
from ..protocol.keys import CallId, Key
from ..protocol.measurements import Draws
from ..step.step import Stepper


class _Digests(Listener):
    wants_gradients = False

    def __init__(self) -> None:
        self.found: dict[Key, str] = {}
        self.drew: dict[CallId, bool] = {}

    def started(self, call: Call) -> None:
        self.drew[call.id] = False

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        values, self.drew[owner.id] = dense(tensor).cpu().reshape(-1), True
        if len(values) >= thresholds.FEWEST_STUCK and bool((values != values[0]).any()):
            self.found[key] = digest(values)

    def repeats(self, key: Key, earlier: str) -> bool:
        """Whether the draw came again. A call that no longer draws at all has cached its first draw."""
        return self.found.get(key) == earlier or self.drew.get(key.call) is False


def list_draws(stepper: Stepper) -> Draws:
    """Which draws change and which are stuck, over forward passes in a row with no reseeding."""

    def forward(resets: bool) -> _Digests:
        listener = _Digests()
        stepper.run_forward(stepper.observer(listener, ()), resets)
        return listener

    first = stuck = forward(resets=True).found
    for _ in range(thresholds.STUCK_CALLS - 1):
        again = forward(resets=False) if stuck else _Digests()
        stuck = {key: each for key, each in stuck.items() if again.repeats(key, each)}
    return Draws(stuck=list(stuck), fresh=[key for key in first if key not in stuck])
