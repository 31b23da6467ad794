"""Decompositions in a recording: each one's operand and results, and finding those that answer to ours."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple

import torch

from ..base.recording import Recording
from ..base.tensors import dense
from ..protocol import thresholds
from ..protocol.keys import Key
from .decomposition import Decomposition, Theirs, distance, round_off_of

_MOST_RESULTS = 3


class Stored(NamedTuple):
    key: Key
    operand: torch.Tensor
    results: Theirs
    distance: float  # of its operand from ours


def has_stored(recording: Recording, key: Key) -> bool:
    """Whether the recorded call was seen to run this op at all."""
    return any(_alike(recording, key))


def find_stored(recording: Recording, key: Key, op: Decomposition) -> Stored | None:
    """The call's decomposition of the nearest matrix, since a compiler may reorder, merge or drop them."""
    shape, best = list(dense(op.operand).shape), None
    for each in dict.fromkeys([key, *_alike(recording, key)]):
        entry = recording.entries.get(each.decomposed)
        if entry and entry["shape"] == shape and each.factor(0) in recording.entries:
            apart = distance(recording[each.decomposed], op.operand)
            if apart <= thresholds.OTHER_DECISION and (best is None or apart < best[1]):
                best = each, apart
            if each == key and apart <= round_off_of(op.operand, entry["dtype"]):
                break
    if best is None:
        return None
    found, apart = best
    results = [recording.get(found.factor(index)) for index in range(_MOST_RESULTS)]
    return Stored(found, recording[found.decomposed], results, apart)


def take_choice(recording: Recording, key: Key, op: Decomposition) -> bool:
    """Run the op on its own operand, and choose as the recorded one did. Returns whether that was right."""
    stored = find_stored(recording, key, op)
    op.run()
    signs = recording.get(key._replace(role="picks"))  # all that an older trace has
    if signs is not None:
        op.take_signs(signs)
    return signs is not None if stored is None else op.move_to_nearest(stored.results)


def _alike(recording: Recording, key: Key) -> Iterator[Key]:
    keys = (key._replace(name=f"{key.op_family}#{number}") for number in itertools.count(1))
    return itertools.takewhile(lambda each: each.decomposed in recording.entries, keys)
