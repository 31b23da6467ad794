"""The reference's forward pass with round-off added, to show what that alone does to an output."""

from __future__ import annotations

import torch

from ..arithmetic.ordinary import OrdinaryKernels
from ..base import compat
from ..base.recording import Recording
from ..base.tensors import is_real, on_cpu, overwrite
from ..observe.calls import Call
from ..protocol.keys import Key
from ..step.failure import attempt
from ..step.step import Stepper
from .shared_draws import SharedDraws


class _RoundingAtBoundaries(SharedDraws):
    def __init__(self, recording: Recording, dtype: str, wanted: Key) -> None:
        super().__init__(recording)
        self._dtype, self._wanted = getattr(torch, dtype), wanted
        self.output: torch.Tensor | None = None

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        is_made = key.role != "buffer" and not (seen_as or isinstance(tensor, torch.nn.Parameter))
        if is_made and is_real(tensor) and self._recording.entries.get(key, {}).get("dtype") != "float32":
            overwrite(tensor, tensor.to(self._dtype))
        if key == self._wanted:
            self.output = on_cpu(tensor).clone()


def with_round_off(stepper: Stepper, recording: Recording, key: Key) -> torch.Tensor | None:
    """The output at the candidate's precision. None if the reference has no more digits than that."""
    placed = stepper.placed
    dtype = placed.job.autocast or recording.header.dtype or placed.job.dtype
    can_add = compat.CAN_WATCH_OPS and placed.execution.sees_ops and placed.setup.dtype == "float64"
    if dtype == "float64" or not can_add:
        return None
    listener = _RoundingAtBoundaries(recording, dtype, key)
    observer = stepper.observer(listener, ())
    kernels = OrdinaryKernels(recording, dtype, bool(placed.job.autocast)).within(observer)
    with attempt():
        stepper.run_forward(observer, handlers=[kernels])
    return listener.output
