"""Telling a pair that is off because of a fault from one whose tensors only look alike.

A product before its bias is near to the layer's output, and may be its nearest. If we go on from their value,
a real partner takes the error out of what follows, and a look-alike puts one in.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Collection, Mapping

from ..protocol import thresholds as t
from ..protocol.formats import FLOAT32_UNIT
from .flow import Flow

Distances = Mapping[int, float]
# Runs the model anchored at the first nodes, and gives the distance at each of the second.
Measure = Callable[[Collection[int], Collection[int]], Distances]


def vetted(flow: Flow, free: Distances, measure: Measure, agreement: float) -> dict[int, float]:
    """The pairs that hold, each with its distance when all are anchored. `free` has the unanchored ones."""
    outputs, kept, proven = set(flow.outputs.values()), set(free), set()
    anchored = measure(kept, kept)
    for _ in range(t.MOST_VETTING_PASSES):
        earlier = flow.earlier_pairs(kept)
        off = [n for n in sorted(kept) if anchored[n] > agreement]
        dropped = _undone_later(off, earlier, free, anchored, agreement) - outputs
        if not dropped:
            later = _turned_around(earlier)
            tried = _unrelated([n for n in off if n not in proven and n not in outputs], later)
            if not tried:
                break
            without = measure(kept - set(tried), kept)
            proven.update(tried)
            dropped = {n for n in tried if not _holds(n, later[n], anchored, without, agreement)}
        if dropped:
            kept -= dropped
            anchored = measure(kept, kept)
    return {number: anchored[number] for number in sorted(kept)}


def _undone_later(
    off: list[int], earlier: Mapping[int, frozenset[int]], free: Distances, anchored: Distances, least: float
) -> set[int]:
    """The pairs that are far off on the way to one that agrees unless they are anchored."""
    found: set[int] = set()
    for number in off:
        limit = t.SPOILT * max(free[number], least / t.SPOILT)
        pending = list(earlier[number]) if anchored[number] > limit else []
        while pending:
            before = pending.pop()
            if before not in found and free[before] > limit:
                found.add(before)
                pending += earlier[before]
    return found


def _turned_around(earlier: Mapping[int, frozenset[int]]) -> dict[int, list[int]]:
    later = defaultdict(list)
    for number in sorted(earlier):
        for before in earlier[number]:
            later[before].append(number)
    return later


def _unrelated(numbers: list[int], later: Mapping[int, list[int]]) -> list[int]:
    """The earliest that one run can try together, as no two of them reach the same pair."""
    chosen: list[int] = []
    reached: set[int] = set()
    for number in numbers:
        own = {number, *later[number][:1]}
        if not own & reached:
            chosen.append(number)
            reached |= own
    return chosen


def _holds(number: int, later: list[int], anchored: Distances, without: Distances, agreement: float) -> bool:
    is_slight = anchored[number] <= t.WITHOUT_EFFECT * agreement
    if not later:  # it reaches no result
        return is_slight
    after, after_without = anchored[later[0]], without[later[0]]
    # Anchoring a ReLU's input at its output makes that output exact, though it agreed anyway.
    if after_without <= agreement and after <= t.WIDE_AGREEMENT * FLOAT32_UNIT:
        return is_slight
    if max(after, after_without) > t.TELLING_CHANGE * min(after, after_without):
        return after < after_without
    return is_slight or after > anchored[number] * t.KEPT  # a larger fault may drown its effect
