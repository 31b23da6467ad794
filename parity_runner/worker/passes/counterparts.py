"""Matching this side's tensors with those in another implementation's recording.

Where a module is called more often on one side, its calls are joined along the dimension that makes the
shapes agree: the batch for micro-batches, and the sequence for decoding from a cache.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from dataclasses import replace
from typing import Iterator

import torch

from ..base.recording import Recording
from ..protocol.formats import FORMATS
from ..protocol.keys import GRADIENT_ROLES, INNER_GRADIENT, OPERAND, Key
from ..protocol.measurements import Counterpart
from .pair import Pair, statistics_of

_AT_BOUNDARIES = ("input", "output", INNER_GRADIENT, *GRADIENT_ROLES)


def values_of(theirs: Recording, counterpart: Counterpart) -> torch.Tensor:
    parts = [theirs[key] for key in counterpart.parts]
    if counterpart.dimension is None:
        return parts[0]
    whole = torch.cat(parts, counterpart.dimension) if len(parts) > 1 else parts[0]
    return whole.narrow(counterpart.dimension, counterpart.start, counterpart.length)


class Counterparts:
    def __init__(self, theirs: Recording, ours: Recording) -> None:
        self._theirs, self._ours = theirs, ours
        self._errors: dict[tuple[object, ...], float] = {}  # by place on disk, which a tensor's names share

    def at_boundaries(self) -> tuple[list[Counterpart], list[Key]]:
        """Match the modules' inputs, outputs and gradients. Also returns those whose shapes never fit."""
        found, unfit = [], []
        theirs = _series_in(self._theirs)
        for name, ours in _series_in(self._ours).items():
            if name in theirs:
                ways = ([self._measured(each) for each in way] for way in self._ways(theirs[name], ours))
                best = min(ways, key=lambda way: sum(each.error for each in way), default=[])
                found += best
                unfit += [] if best else ours
        return found, unfit

    def of_draws(self, their_parts: int, our_parts: int) -> list[Counterpart]:
        """Match the random draws. The arguments count each side's micro-batches."""
        found = {each.key: each for each in self._draws_by_name_or_order(their_parts, our_parts)}
        for key, entry in self._ours.entries.items():
            first = Key(*entry.get("first_drawn_as", key))
            if key not in found and first in found:  # a checkpoint has drawn it again
                found[key] = replace(found[first], key=key)
        return list(found.values())

    def _draws_by_name_or_order(self, their_parts: int, our_parts: int) -> list[Counterpart]:
        theirs, ours = (
            [k for k in _forward_first(side) if k.role == "draw"] for side in (self._theirs, self._ours)
        )
        if their_parts == our_parts:
            named = [key for key in self._ours.entries if key.role == "draw"]
            for sources, keys in ((named, named), (theirs, ours)):
                if len(sources) == len(keys) and all(map(self._is_drawn_alike, sources, keys)):
                    return [Counterpart(key, [source]) for key, source in zip(keys, sources)]
            return []
        period = len(ours) // our_parts
        if len(theirs) != period * their_parts:
            return []
        joined = (self._joined(theirs[index::period], ours[index::period]) for index in range(period))
        return [each for group in joined for each in group if each.key.op_family == each.parts[0].op_family]

    def of_operands(self, draws: list[Counterpart]) -> tuple[list[Counterpart], list[Counterpart]]:
        """Match the arguments of those draws. Returns the tensors and the scalars apart."""
        tensors, numbers, by_draw = [], [], {(each.key.call, each.key.name): each for each in draws}
        for key in (key for key in self._ours.entries if key.role == OPERAND):
            draw = by_draw.get((key.call, key.name.partition(".")[0]))
            parts = [part.operand(key.argument) for part in draw.parts] if draw else []
            if not draw or not all(part in self._theirs.entries for part in parts):
                continue
            shapes = self._theirs.entries[parts[0]]["shape"], self._ours.entries[key]["shape"]
            is_split = draw.dimension is not None and draw.dimension < min(map(len, shapes))
            if shapes == ([], []):
                numbers.append(Counterpart(key, parts[:1]))
            elif shapes[0] == shapes[1]:
                tensors.append(self._measured(Counterpart(key, parts[:1])))
            elif is_split and shapes[1][draw.dimension] == draw.length:
                tensors.append(self._measured(replace(draw, key=key, parts=parts)))
        return tensors, numbers

    def _is_drawn_alike(self, source: Key, key: Key) -> bool:
        """Whether two draws match. One may merge dimensions, such as batch and heads, but not swap any."""
        if source not in self._theirs.entries or source.op_family != key.op_family:
            return False
        shapes = self._theirs.entries[source]["shape"], self._ours.entries[key]["shape"]
        first, second = (set(itertools.accumulate([1, *shape], operator.mul)) for shape in shapes)
        return max(first) == max(second) and (first <= second or second <= first)

    def _ways(self, theirs: list[Key], ours: list[Key]) -> list[list[Counterpart]]:
        """All ways in which the shapes let `ours` be paired with `theirs`. The caller picks by the values."""
        one_to_one = [
            Counterpart(key, [source], fits=self._fits(source, key)) for key, source in zip(ours, theirs)
        ]
        if len(theirs) == len(ours) and all(each.fits for each in one_to_one):
            return [one_to_one]
        ways = []
        for groups in _groupings(theirs, ours) if ours[0].role != "param_grad" else ():
            joined = [each for group in groups for each in self._joined(*group)]
            if len(joined) == len(ours):
                ways.append(joined)
        return ways or ([one_to_one] if len(theirs) == len(ours) else [])

    def _fits(self, source: Key, key: Key) -> bool:
        theirs, ours = self._theirs.entries[source], self._ours.entries[key]
        return theirs["shape"] == ours["shape"] and _kind(theirs["dtype"]) == _kind(ours["dtype"])

    def _joined(self, theirs: list[Key], ours: list[Key]) -> list[Counterpart]:
        """Match by concatenating each side's tensors. Empty unless exactly one dimension allows that."""
        sides = [self._theirs.entries[key] for key in theirs], [self._ours.entries[key] for key in ours]
        entries = [*sides[0], *sides[1]]
        if len({(_kind(each["dtype"]), len(each["shape"])) for each in entries}) > 1:
            return []
        varying = [
            d for d, sizes in enumerate(zip(*(each["shape"] for each in entries))) if len(set(sizes)) > 1
        ]
        if len(varying) != 1:
            return []
        their_lengths, lengths = ([each["shape"][varying[0]] for each in side] for side in sides)
        if sum(their_lengths) != sum(lengths):
            return []
        return [
            Counterpart(key, theirs, varying[0], sum(lengths[:index]), lengths[index])
            for index, key in enumerate(ours)
        ]

    def _measured(self, counterpart: Counterpart) -> Counterpart:
        own = self._ours.entries[counterpart.key]
        if not counterpart.fits:
            return replace(counterpart, error=math.inf, position=own["offset"])
        place = (own["offset"], *own["shape"], *place_of(self._theirs, counterpart))
        if place not in self._errors:
            self._errors[place] = _distance(
                counterpart.key, values_of(self._theirs, counterpart), self._ours[counterpart.key]
            )
        return replace(counterpart, error=self._errors[place], position=own["offset"])


def place_of(theirs: Recording, counterpart: Counterpart) -> tuple[object, ...]:
    """Identifies values on disk. The shape is needed, as an empty tensor has the next one's offset."""
    parts = [(theirs.entries[key]["offset"], *theirs.entries[key]["shape"]) for key in counterpart.parts]
    return (*parts, counterpart.dimension, counterpart.start, counterpart.length)


def _kind(dtype: str) -> str:
    return "float" if dtype in FORMATS else dtype


def _distance(key: Key, theirs: torch.Tensor, ours: torch.Tensor) -> float:
    found = statistics_of(Pair(key, key.call, "forward", theirs, ours))
    assert found is not None
    if found.exact:
        return float(not found.identical)
    return math.inf if found.has_one_sided_extremes else found.rms


def _forward_first(recording: Recording) -> Iterator[Key]:
    """Its keys in order, without the values that a checkpoint computes again in the backward pass."""
    in_backward = False
    for key in recording.entries:
        in_backward |= key.role in GRADIENT_ROLES
        if not key.is_result and in_backward == (key.role in GRADIENT_ROLES):
            yield key


def _series_in(recording: Recording) -> dict[tuple[str, str, str], list[Key]]:
    """Group the keys by module, role and name: each list is one tensor over all the module's calls."""
    series = defaultdict(list)
    for key in _forward_first(recording):
        if key.role in _AT_BOUNDARIES:
            series[key.module, key.role, key.name].append(key)
    return {name: sorted(keys) for name, keys in series.items()}


def _groupings(theirs: list[Key], ours: list[Key]) -> Iterator[list[tuple[list[Key], list[Key]]]]:
    """Ways to group the calls of a module with several uses: interleaved (ABAB), or in runs (AABB)."""
    common = math.gcd(len(theirs), len(ours))
    for uses in (count for count in range(1, common + 1) if common % count == 0):
        yield [(theirs[use::uses], ours[use::uses]) for use in range(uses)]
        if uses > 1:
            yield list(zip(_runs(theirs, uses), _runs(ours, uses)))


def _runs(keys: list[Key], count: int) -> list[list[Key]]:
    length = len(keys) // count
    return [keys[start : start + length] for start in range(0, len(keys), length)]
