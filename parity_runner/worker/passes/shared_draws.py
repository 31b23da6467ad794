"""Listeners for a run that is not anchored, and takes only what the candidate was free to choose."""

from __future__ import annotations

from typing import Any

import torch

from ..algebra.decomposition import Decomposition
from ..algebra.stored import take_choice
from ..base.recording import Recording
from ..observe.calls import Call
from ..observe.observer import Listener
from ..protocol.keys import CallId, Key, Phase
from .replayer import recorded_epsilon_dtype, take_draw


class SharedDraws(Listener):
    """Gives a run the candidate's random draws and nothing else, and counts the decisions that differ."""

    wants_gradients = False

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.flipped = 0
        self.found_all = True  # whether the recording had every call, epsilon and draw asked of it

    def watches(self, call: CallId) -> bool:
        self.found_all &= call in self._recording.calls
        return call in self._recording.calls

    def epsilon_dtype(self, call: Call) -> str | None:
        dtype = recorded_epsilon_dtype(self._recording, call)
        self.found_all &= dtype is not None
        return dtype

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self.found_all &= take_draw(self._recording, key, tensor)

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        recorded = self._recording.get(key) if cuts else None
        if recorded is not None and recorded.shape == tensor.shape:
            for cut in cuts:
                self.flipped += int(torch.count_nonzero((recorded > cut) != (tensor > cut).cpu()))

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> None:
        recorded = self._recording.get(key)
        if recorded is not None and recorded.shape == indices.shape:
            self.flipped += int(torch.count_nonzero(recorded != indices.cpu()))


class SharedChoices(SharedDraws):
    """Also takes the candidate's choice in a decomposition, as far as it is right for this run's matrix."""

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        self.found_all &= take_choice(self._recording, key, op)
