"""Recording the steps of decoding. A step is one run of the model, and gives one piece of each tensor."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from typing import Any, Iterable

import torch

from ..base.recording import Recording, Writer
from ..base.tensors import on_cpu
from ..observe.calls import Call
from ..observe.observer import Listener
from ..passes.merged_calls import merged_record
from ..passes.recorder import Recorder
from ..protocol.formats import narrowest
from ..protocol.generation import DecodedHeader
from ..protocol.keys import ROUNDS_TO_INTEGERS, STEP, CallId, Key
from ..protocol.records import CallRecord
from ..step.scoring import LOGITS

SCORES = Key(STEP, 0, "output", LOGITS)  # of all generated tokens, one prompt after another
_STEPS_IN_A_STACK = 32


class PieceRecorder(Listener):
    """Stores a tensor's pieces in stacks, under the key that it has in the first step."""

    wants_gradients = False

    def __init__(self, writer: Writer) -> None:
        self._writer, self._steps = writer, 0
        self._outermost: set[str] = set()
        self._ordinals: dict[CallId, int] = {}  # among the calls of its module in this step
        self._counts: Counter[str] = Counter()
        self._first_counts = self._counts
        self._of_step: dict[Key, torch.Tensor] = {}
        self._shapes: dict[Key, torch.Size] = {}  # in the step before
        self._waiting: dict[Key, list[torch.Tensor]] = defaultdict(list)
        self._stacks: Counter[Key] = Counter()
        self.has_draws = self.recomputes = False

    def started(self, call: Call) -> None:
        module = call.id.module
        if call.parent is None:
            if module in self._outermost:  # an encoder and the decoder's first run are one step
                self._end_step()
            self._outermost.add(module)
        self._ordinals[call.id] = self._counts[module]
        self._counts[module] += 1

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if key.role == "buffer" or isinstance(tensor, torch.nn.Parameter):
            return
        if not self._steps:  # this step has the whole prompts, and is too large to hold back
            values = on_cpu(tensor)
            self._shapes[key] = values.shape
            self._write(key, [values], _key_of_stack(seen_as, 0) if seen_as else None)
        elif seen_as is None:
            self._of_step[key] = on_cpu(tensor).clone()
        elif seen_as in self._of_step:  # and not an earlier step's, such as the encoder's output
            self._of_step[key] = self._of_step[seen_as]

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        self.value(key, tensor, owner, owner, seen_as)

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> None:
        self.value(key, indices, owner, owner, None)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self.has_draws = True

    def finish(self, calls: Iterable[Call]) -> None:
        """Store what is left, and one call for each way in which a module ran."""
        self._end_step()
        self._write_stacks()
        ways = {
            (call.id.module, frozenset(call.ops), frozenset(call.dtypes | call.boundary_dtypes)): call
            for call in reversed(list(calls))
        }
        recorder = Recorder(self._writer)
        for call in sorted(ways.values(), key=lambda each: each.id.number):
            recorder.started(call)
            recorder.finished(call)

    def _end_step(self) -> None:
        pieces: dict[tuple[int, torch.Size], torch.Tensor] = {}  # so that one tensor gives one piece
        for own, values in self._of_step.items():
            # A module that an encoder shares has extra calls in the first step, and they come first.
            extra = self._first_counts[own.module] - self._counts[own.module]
            key = own._replace(number=self._ordinals[own.call] + extra)
            piece = _new_part(values, self._shapes[key]) if key in self._shapes else None
            if piece is not None:
                self._waiting[key].append(pieces.setdefault((id(values), piece.shape), piece))
                self._shapes[key] = values.shape
                self.recomputes |= piece is not values and own.role == "output" and values.dim() == 3
        self._outermost, self._ordinals, self._counts, self._of_step = set(), {}, Counter(), {}
        self._steps += 1
        if not self._steps % _STEPS_IN_A_STACK:
            self._write_stacks()

    def _write_stacks(self) -> None:
        written: dict[tuple[int, ...], Key] = {}
        for key, pieces in self._waiting.items():
            for _, alike in itertools.groupby(pieces, lambda piece: (piece.shape, piece.dtype)):
                stack = list(alike)
                identity = tuple(map(id, stack))
                written[identity] = self._write(key, stack, written.get(identity))
        self._waiting.clear()

    def _write(self, key: Key, pieces: list[torch.Tensor], stored_as: Key | None) -> Key:
        own = _key_of_stack(key, self._stacks[key])
        self._stacks[key] += 1
        if stored_as and stored_as in self._writer:
            self._writer.alias(own, stored_as, pieces_of=key)
        else:
            self._writer.add(own, torch.stack(pieces), pieces_of=key)
        return own


def _key_of_stack(key: Key, number: int) -> Key:
    return key._replace(name=f"{key.name}:{number}")


def _new_part(values: torch.Tensor, before: torch.Size) -> torch.Tensor | None:
    """What a step adds. Without a cache a tensor has all positions again, and only the last is new.

    None for a tensor that changes in two dimensions, such as a mask: its pieces do not join.
    """
    axes = [axis for axis, (now, then) in enumerate(zip(values.shape, before)) if now != then]
    if values.dim() != len(before) or len(axes) > 1:
        return None
    rows = values.size(axes[0]) - before[axes[0]] if axes else 0  # one, unless the batch is flattened into it
    if rows <= 0:
        return values
    if values.size(axes[0]) % rows:
        return None
    return values.unflatten(axes[0], (rows, -1)).select(axes[0] + 1, -1).clone()


class Pieces(Recording):
    """What a `PieceRecorder` stored. Each call of a module has the record of them all."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.decoded = self.header_as(DecodedHeader)
        records: dict[str, list[CallRecord]] = defaultdict(list)
        for call, record in self.calls.items():
            records[call.module].append(record)
        self.modules = {module: merged_record(each) for module, each in records.items()}
        casts = (record.narrowest.dtype for record in self.modules.values() if record.narrowest)
        self.narrowest = narrowest("float64", self.header.dtype or "float64", *casts)
        self.quantizes = any(ROUNDS_TO_INTEGERS in record.ops for record in self.modules.values())
        self._stacks: dict[Key, list[Key]] = defaultdict(list)
        for key, entry in self.entries.items():
            if "pieces_of" in entry:
                self._stacks[Key(*entry["pieces_of"])].append(key)

    def call(self, call: CallId) -> CallRecord:
        return self.modules.get(call.module) or CallRecord(call)

    def stacks_of(self, key: Key) -> list[torch.Tensor]:
        """A tensor's pieces. The first dimension of each stack counts steps."""
        return [self[each] for each in self._stacks.get(key, ())]

    def memory_of(self, key: Key) -> list[int]:
        """Equal for two keys under which the steps pass the very same tensors on."""
        return [self.entries[each]["offset"] for each in self._stacks.get(key, ())]
