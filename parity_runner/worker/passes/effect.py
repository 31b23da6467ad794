"""Runs of the reference that are not anchored: what error each tensor inherits, and how much one matters."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch

from ..arithmetic.jitter import scattered
from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dense, dtype_name, is_real, on_cpu, overwrite
from ..observe.calls import Call
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import ROOT, Key
from ..protocol.measurements import InheritedError
from ..step.placed_model import PlacedModel
from ..step.step import Stepper
from .shared_draws import SharedChoices

_GRADIENTS, _SAMPLED = Key(ROOT, 0, "param_grad", ""), 4096  # values of each


class _AsBuilt(SharedChoices):
    """Runs with the buffers as they were built, before they were rounded to the job's dtype."""

    def __init__(self, recording: Recording, placed: PlacedModel) -> None:
        super().__init__(recording)
        self._placed = placed

    def started(self, call: Call) -> None:
        buffers = {} if call.parent else dict(self._placed.model.named_buffers())
        for name, (built, rounded) in self._placed.unrounded_buffers.items():
            if name in buffers and torch.equal(on_cpu(buffers[name]).double(), rounded):
                overwrite(buffers[name], built)


class _Inheriting(_AsBuilt):
    """Measures each tensor's error, taking the candidate's side of each decision, such as a ReLU's.

    It stops at a decision that it cannot follow, since one flip can change a value by any amount.
    """

    def __init__(self, recording: Recording, placed: PlacedModel) -> None:
        super().__init__(recording, placed)
        self.errors: list[InheritedError] = []

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        self.found_all &= not (owner.hides_ops or owner.hides_draws)
        theirs = self._theirs(key, tensor) if self.found_all and seen_as is None else None
        if theirs is not None:
            found = measure(theirs, tensor, dtype_name(theirs))
            self.errors.append(InheritedError(key, found.rms, found.signal))

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        self.value(key, tensor, owner, owner, seen_as)
        theirs = self._theirs(key, tensor)
        if theirs is not None:
            overwrite(tensor, theirs)
        self.found_all &= theirs is not None or bool(cuts)  # an activation's value does not jump

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:  # type: ignore[override]
        return self._recording.get(key)

    picks_among_integers = picks

    def _theirs(self, key: Key, tensor: torch.Tensor) -> torch.Tensor | None:
        theirs = self._recording.get(key) if is_real(tensor) else None
        return theirs if theirs is not None and is_real(theirs) and theirs.shape == tensor.shape else None


def inherited_errors(stepper: Stepper, recording: Recording) -> list[InheritedError]:
    listener = _Inheriting(recording, stepper.placed)
    stepper.run_forward(stepper.observer(listener, ()))
    return listener.errors


class _TakingOne(_AsBuilt):
    def __init__(self, recording: Recording, placed: PlacedModel, key: Key | None) -> None:
        super().__init__(recording, placed)
        self._key = key

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key == self._key and self._recording[key].shape == dense(tensor).shape:
            overwrite(tensor, self._recording[key])

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        self.value(key, tensor, owner, owner, seen_as)


class _MovingTheBatch(_AsBuilt):
    """Moves each of the model's inputs about as far as one rounding to the candidate's dtype does."""

    def __init__(self, recording: Recording, placed: PlacedModel, seed: int) -> None:
        super().__init__(recording, placed)
        self._generator = np.random.RandomState(seed)

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        dtype = self._recording.entries.get(key, {}).get("dtype")
        if key.role == "input" and key.module == ROOT and dtype in FORMATS and is_real(tensor):
            overwrite(tensor, scattered(on_cpu(tensor), FORMATS[dtype].unit, self._generator))


def effects_on_outputs(stepper: Stepper, recording: Recording, keys: Sequence[Key]) -> list[float]:
    """For each key, the largest relative change in an output if only that tensor is the candidate's.

    A single number may be a loss whose terms cancel, as a policy's do. It matters only if the weights'
    gradients move too. With no weights, it matters if it moves further than the batch's last digits move it.
    """

    def results_with(listener: _AsBuilt) -> dict[Key, torch.Tensor]:
        results = stepper.run_step(stepper.observer(listener, ()), with_state=False).tensors
        outputs = {k: dense(t).clone() for k, t in results.items() if k.role == "output" and is_real(t)}
        gradients = [t for k, t in results.items() if k.role == "param_grad"]
        if gradients and any(each.numel() == 1 for each in outputs.values()):
            outputs[_GRADIENTS] = torch.cat([_sample_of(each) for each in gradients])
        return outputs

    def distance(moved: torch.Tensor | None, own: torch.Tensor) -> float:
        return math.inf if moved is None or moved.shape != own.shape else measure(moved, own, "float64").rms

    def by_the_batch(name: Key) -> float:
        seeds = range(thresholds.FEWEST_NOISE_DRAWS)
        runs = (results_with(_MovingTheBatch(recording, stepper.placed, seed)) for seed in seeds)
        return max(distance(run.get(name), free[name]) for run in runs)

    def effect(run: dict[Key, torch.Tensor]) -> float:
        moved = {name: distance(run.get(name), own) for name, own in free.items()}
        of_gradients = moved.pop(_GRADIENTS, None)
        for name in [name for name in moved if free[name].numel() == 1]:
            if of_gradients is not None:
                moved[name] = min(moved[name], of_gradients)
            elif moved[name] <= thresholds.MARGIN * by_the_batch(name):
                moved[name] = 0.0
        return max(moved.values(), default=0.0)

    free = results_with(_TakingOne(recording, stepper.placed, None))
    return [effect(results_with(_TakingOne(recording, stepper.placed, key))) for key in keys]


def _sample_of(gradient: torch.Tensor) -> torch.Tensor:
    values = on_cpu(gradient).reshape(-1)
    return values[:: len(values) // _SAMPLED + 1].double()
