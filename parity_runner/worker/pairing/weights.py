"""Finding our weights among theirs, so that their gradients can be compared through the same views."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import replace
from typing import Collection, Iterator, Mapping

import numpy as np
import torch

from ..base.recording import Recording, Writer
from ..base.tensors import as_numbers, is_real
from ..protocol import thresholds as t
from ..protocol.formats import FORMATS
from ..protocol.keys import STEP, Key
from ..protocol.ports import PairRow
from ..step.placed_model import PlacedModel
from ..step.workload import state_key
from .fitting import distance
from .forms import Arrays, Link, Rows, as_ours, covered, size_of
from .matching import chosen, match, share_covered
from .stored import arrays_in, comparable, is_float
from .vectors import Vector, are_equal, links_between


def gradient_key(weight: str) -> Key:
    return Key(STEP, 0, "param_grad", weight)


def parameters_of(placed: PlacedModel) -> dict[str, torch.Tensor]:
    return {name: each for name, each in placed.model.named_parameters() if is_real(each)}


def _values_of(weight: torch.Tensor) -> torch.Tensor:
    """An op brings a paged weight into memory."""
    return weight.detach().clone()


def store_weights(placed: PlacedModel, folder: str) -> None:
    with Writer(folder, placed.job.max_trace_gb) as writer:
        for name, weight in parameters_of(placed).items():
            writer.add(state_key(name), _values_of(weight))
            if weight.grad is not None and not placed.pager.is_paged(weight):  # that one is a stand-in
                writer.add(gradient_key(name), weight.grad)


class WeightPairs:
    """Our weights are numbered as `names`, and theirs as `their_names`."""

    def __init__(self, placed: PlacedModel, theirs: Recording, dtype: str) -> None:
        self._weights, self._recording = parameters_of(placed), theirs
        keys = [key for key in theirs.entries if key.role == "state" and is_float(theirs, key)]
        self.names, self.their_names = list(self._weights), [key.name for key in keys]
        self._ours = Arrays(
            [tuple(each.shape) for each in self._weights.values()],
            lambda number: comparable(_values_of(self._weights[self.names[number]])),
        )
        self._theirs = arrays_in(theirs, keys)
        units = [FORMATS[name].unit for name in (dtype, *{theirs.entries[key]["dtype"] for key in keys})]
        self._unit = max(units)
        # A norm's weights are all near 1, so their rounding is large beside their spread.
        self._furthest = min(t.WIDE_AGREEMENT * self._unit, t.CLOSE_WEIGHTS)
        found = match(self._ours, self._theirs, self._furthest, self._furthest)
        self.pairs = {number: links for number, links in found.items() if all(map(self._is_equal, links))}
        self._copies = _copies_in(self._theirs)
        own_copies = _copies_in(self._ours) if self.pairs else []
        self._ambiguous = [
            number
            for number, links in self.pairs.items()
            if len(own_copies[number]) > 1 or any(len(self._copies[link.theirs.number]) > 1 for link in links)
        ]

    @property
    def settled(self) -> set[str]:
        """Our weights that have found their partners with no help from their gradients."""
        return {self.names[number] for number in set(self.pairs).difference(self._ambiguous)}

    def _is_equal(self, link: Link) -> bool:
        """But for rounding. A weight that was scaled a little, as by folding, gets another gradient."""
        ours = link.ours.of(self._ours.read(link.ours.number))
        theirs = link.theirs.of(self._theirs.read(link.theirs.number))
        return bool(are_equal(ours, theirs, self._unit).all())

    def pair_the_rest(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """`gradients` are ours, by weight."""

        def vector(side: Arrays, number: int, gradient: torch.Tensor) -> Vector:
            return Vector(number, side.read(number).reshape(-1), comparable(gradient).reshape(-1))

        def is_short(side: Arrays, number: int) -> bool:
            return 0 < size_of(side.shapes[number]) <= t.LONGEST_VECTOR

        ours = [
            vector(self._ours, number, gradients[name])
            for number, name in enumerate(self.names)
            if number not in self.pairs and name in gradients and is_short(self._ours, number)
        ]
        theirs = [
            vector(self._theirs, number, self._their_gradient(number))
            for number in self._unclaimed()
            if self._has_gradient(number) and is_short(self._theirs, number)
        ]
        links = [link for own in ours for other in theirs for link in links_between(own, other, self._unit)]
        for number in (n for n in self._ambiguous if self.names[n] in gradients):
            links += self._to_each_copy(self.pairs.pop(number), comparable(gradients[self.names[number]]))
        for number, found in chosen(links, self._ours, self._theirs).items():
            self.pairs[number] = [replace(link, distance=0.0) for link in found]

    def _to_each_copy(self, links: list[Link], gradient: np.ndarray) -> Iterator[Link]:
        """Cloned layers have equal weights, and only their gradients tell them apart."""
        for link in links:
            for copy in filter(self._has_gradient, self._copies[link.theirs.number]):
                theirs = replace(link.theirs, number=copy)
                apart = distance(link.ours.of(gradient), theirs.of(comparable(self._their_gradient(copy))))
                yield replace(link, theirs=theirs, distance=min(apart, t.ALIKE))

    def _has_gradient(self, number: int) -> bool:
        return gradient_key(self.their_names[number]) in self._recording.entries

    def _their_gradient(self, number: int) -> torch.Tensor:
        return self._recording[gradient_key(self.their_names[number])]

    def _unclaimed(self) -> list[int]:
        taken = {link.theirs.number for links in self.pairs.values() for link in links}
        return [number for number in range(len(self.their_names)) if number not in taken]

    def gradients(
        self, own: Collection[str], unsettled: Mapping[str, torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[str]]:
        """Their gradients in our layout, by our weight; and the weights of either side that stay unchecked.

        `own` names our weights that have a gradient, and `unsettled` holds those that `settled` leaves out.
        """
        found = {}
        parts: dict[int, list[Rows]] = defaultdict(list)
        for number, links in self.pairs.items():
            have_gradients = self.names[number] in own and all(
                self._has_gradient(e.theirs.number) for e in links
            )
            if have_gradients and share_covered(links, self._ours) == 1:
                rest = np.zeros(self._ours.shapes[number])
                values = as_ours(links, lambda each: as_numbers(self._their_gradient(each)), rest)
                dtype = self._their_gradient(links[0].theirs.number).dtype
                found[self.names[number]] = torch.from_numpy(np.array(values, order="C")).to(dtype)
                for link in links:
                    parts[link.theirs.number].append(link.theirs)
        alone = {name: gradient for name, gradient in unsettled.items() if name not in found}
        return found, self._unchecked(parts, alone)

    def _unchecked(self, parts: Mapping[int, list[Rows]], alone: Mapping[str, torch.Tensor]) -> list[str]:
        """A gradient that is next to nothing, as a key's bias gets, needs no check."""
        numbers = list(filter(self._has_gradient, range(len(self.their_names))))
        sizes, rests = [0.0], {}
        for number in numbers:
            gradient = np.abs(comparable(self._their_gradient(number)))
            sizes.append(float(gradient.max(initial=0)))
            rests[number] = float(gradient[~covered(parts.get(number, ()), gradient.shape)].max(initial=0))
        least = self._furthest * max(sizes)
        theirs = [self.their_names[number] for number, rest in rests.items() if rest > least]
        ours = [name for name, each in alone.items() if np.abs(comparable(each)).max(initial=0) > least]
        return theirs or (ours if numbers else [])

    def rows(self) -> Iterator[PairRow]:
        for number, name in enumerate(self.names):
            for link in self.pairs.get(number, ()):
                yield PairRow("weight", name, self.their_names[link.theirs.number], link.view, link.distance)
            if number not in self.pairs:
                yield PairRow("weight", name, None)
        yield from (PairRow("weight", None, self.their_names[number]) for number in self._unclaimed())


def _copies_in(arrays: Arrays) -> list[list[int]]:
    """For each array, all that have its very values."""
    groups: dict[object, list[int]] = defaultdict(list)
    for number, shape in enumerate(arrays.shapes):
        groups[shape, zlib.crc32(np.ascontiguousarray(arrays.read(number)).data)].append(number)
    of_each = {number: group for group in groups.values() for number in group}
    return [of_each[number] for number in range(len(arrays.shapes))]
