"""Our forward passes while the pairs are being found, each anchored at some of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Collection, Mapping, Sequence
from unittest.mock import patch

import numpy as np
import torch

from ..base.recording import Recording, Writer
from ..base.tensors import as_numbers, is_strided, overwrite
from ..observe.calls import Call, CallLog
from ..observe.observer import Listener
from ..passes.pair import real_shape
from ..passes.recorder import Recorder
from ..passes.replayer import recorded_epsilon_dtype, take_draw
from ..passes.single_call import SingleCall
from ..protocol.formats import FLOAT32_UNIT
from ..protocol.keys import Key
from ..protocol.records import Failure
from ..step.failure import failure_of
from ..step.step import Stepper
from .fitting import distance
from .flow import Flow
from .forms import Link, as_ours
from .padding import Padding
from .stored import comparable


@dataclass
class Partner:
    """Their values for one of our tensors."""

    links: Sequence[Link]
    shape: tuple[int, ...]  # of ours
    keys: Sequence[Key]  # of their arrays, by the numbers in the links
    recording: Recording
    valid: np.ndarray | None  # false at the padding

    @property
    def their_keys(self) -> list[Key]:
        return [self.keys[link.theirs.number] for link in self.links]

    @property
    def has_gaps(self) -> bool:
        return self.valid is not None or not any(link.ours.are_all for link in self.links)

    def values(self, own: torch.Tensor) -> torch.Tensor:
        """In our layout and their dtype. Padding, and whatever else they lack, keeps our `own` values."""
        first = self.recording[self.their_keys[0]]
        if self.links[0].view in ("same", "reshaped") and self.valid is None:
            return first.reshape(self.shape)
        rest = as_numbers(own).astype(as_numbers(first).dtype)
        values = as_ours(self.links, lambda number: as_numbers(self.recording[self.keys[number]]), rest)
        values = values if self.valid is None else np.where(self.valid, values, rest)
        return torch.from_numpy(np.array(values, order="C")).to(first.dtype)


class _Anchoring(Listener):
    """Takes the random draws and epsilons of the recording that is followed, and the partners' values."""

    wants_gradients = wants_results = False

    def __init__(
        self, followed: Recording, partners: Mapping[Key, Partner], anchors: Collection[Key]
    ) -> None:
        self._followed, self._partners, self._anchors = followed, partners, anchors
        self.distances: dict[Key, float] = {}

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self._followed, call)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        take_draw(self._followed, key, tensor)

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        partner = self._partners.get(key)
        if partner and partner.shape == real_shape(tensor):  # anchoring may send other tokens to an expert
            values = partner.values(tensor)
            self.distances[key] = distance(comparable(tensor), comparable(values), partner.valid)
            if key in self._anchors and is_strided(tensor) and not isinstance(tensor, torch.nn.Parameter):
                overwrite(tensor, values)


class _Tracing(Recorder):
    """Records each tensor as it was before it was anchored, and its place in the flow."""

    wants_gradients = wants_results = False

    def __init__(self, writer: Writer, anchoring: _Anchoring, flow: Flow) -> None:
        super().__init__(writer)
        self._anchoring, self._flow = anchoring, flow
        self.epsilon_dtype = anchoring.epsilon_dtype  # type: ignore[method-assign]

    def started(self, call: Call) -> None:
        self._flow.callers[call.id] = call.parent.id if call.parent else None
        super().started(call)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self._anchoring.draw(key, tensor, owner)

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        pass

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key.role in ("input", "output"):
            super().value(key, tensor, owner, call, seen_as)
            self._flow.cross(key, tensor, owner.id, seen_as)
            self._anchoring.value(key, tensor, owner, call, seen_as)


class _FindingPadding(_Anchoring):
    """In a pass with other padding: the tensors that change at the padded positions, and nowhere else."""

    def __init__(self, followed: Recording, own: Recording, padding: Padding) -> None:
        super().__init__(followed, {}, ())
        self._own, self._padding = own, padding
        self.found: set[Key] = set()

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        before, valid = self._own.get(key), self._padding.valid_in(real_shape(tensor))
        if seen_as is None and before is not None and valid is not None and before.shape == valid.shape:
            inside, outside = (
                distance(comparable(before), comparable(tensor), each) for each in (valid, ~valid)
            )
            self.found.update([key] if inside <= FLOAT32_UNIT < outside else [])


class _Keeping(_Anchoring):
    def __init__(self, followed: Recording, wanted: Key) -> None:
        super().__init__(followed, {}, ())
        self._wanted = wanted
        self.values: np.ndarray | None = None

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key == self._wanted:
            self.values = comparable(tensor).copy()


class Passes:
    def __init__(self, stepper: Stepper, folder: str) -> None:
        assert stepper.followed
        self.stepper, self._followed, self._folder = stepper, stepper.followed, folder
        self._calls = CallLog([])  # of the last recording

    def record(self, partners: Mapping[Key, Partner]) -> tuple[Flow, Recording, Failure | None]:
        flow = Flow()
        with Writer(self._folder, self.stepper.placed.job.max_trace_gb) as writer:
            listener = _Tracing(writer, _Anchoring(self._followed, partners, partners), flow)
            observer = self.stepper.observer(listener, ())
            failure = failure_of(self.stepper, lambda: self.stepper.run_forward(observer, handlers=[flow]))
        self._calls = CallLog(observer.calls)
        if failure and self.stepper.widens and not partners:  # some code cannot take wider values
            self.stepper = replace(self.stepper, widens=False)
            return self.record(partners)
        return flow, Recording(self._folder), failure

    def padded(self, own: Recording, padding: Padding) -> set[Key]:
        """The tensors with a row for each token. Shapes cannot tell: classes may be as many as tokens."""
        listener = _FindingPadding(self._followed, own, padding)
        placed = self.stepper.placed
        with patch.object(placed, "batch", padding.refilled(placed.batch)):
            self._run(listener)
        return listener.found

    def distances(self, partners: Mapping[Key, Partner], anchors: Collection[Key]) -> dict[Key, float]:
        """A partner that the pass does not reach, or no longer fits, is infinitely far."""
        listener = _Anchoring(self._followed, partners, anchors)
        self._run(listener)
        return {key: listener.distances.get(key, math.inf) for key in partners}

    def result_of(self, key: Key, given: np.ndarray, own: Recording) -> np.ndarray | None:
        """One output of a call that is made again, with these values for its float input."""

        def change(role: str, values: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.array(given, order="C")) if values.is_floating_point() else values

        listener, call = _Keeping(self._followed, key), SingleCall(self.stepper, own, self._calls, key.call)
        failure_of(self.stepper, lambda: call.run(listener, backward=False, change=change))
        return listener.values

    def _run(self, listener: Listener) -> None:
        failure_of(self.stepper, lambda: self.stepper.run_forward(self.stepper.observer(listener, ())))
