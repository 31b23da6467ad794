"""How much one of the candidate's tensors matters: how far it alone moves the reference's outputs."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dense, is_real, overwrite
from ..observe.calls import Call
from ..protocol.keys import Key
from ..step.step import Stepper
from .end_to_end import SharedDraws


class _TakingOne(SharedDraws):
    def __init__(self, recording: Recording, key: Key | None) -> None:
        super().__init__(recording)
        self._key = key

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key == self._key and self._recording[key].shape == dense(tensor).shape:
            overwrite(tensor, self._recording[key])

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        self.value(key, tensor, owner, owner, seen_as)


def effects_on_outputs(stepper: Stepper, recording: Recording, keys: Sequence[Key]) -> list[float]:
    """For each, the largest relative change in an output."""

    def outputs_with(key: Key | None) -> dict[Key, torch.Tensor]:
        results = stepper.run_step(stepper.observer(_TakingOne(recording, key), ()), with_state=False)
        return {k: dense(t).clone() for k, t in results.tensors.items() if k.role == "output" and is_real(t)}

    def distance(moved: torch.Tensor | None, own: torch.Tensor) -> float:
        return math.inf if moved is None or moved.shape != own.shape else measure(moved, own, "float64").rms

    free = outputs_with(None)
    runs = (outputs_with(key) for key in keys)
    return [max((distance(run.get(name), own) for name, own in free.items()), default=0.0) for run in runs]
