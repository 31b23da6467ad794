"""Finding our weights among theirs, so that their gradients can be compared through the same views."""

from __future__ import annotations

from collections import Counter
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
            if gradient_key(self.their_names[number]) in self._recording.entries
            and is_short(self._theirs, number)
        ]
        links = [link for own in ours for other in theirs for link in links_between(own, other, self._unit)]
        for number, found in chosen(links, self._ours, self._theirs).items():
            self.pairs[number] = [replace(link, distance=0.0) for link in found]

    def _their_gradient(self, number: int) -> torch.Tensor:
        return self._recording[gradient_key(self.their_names[number])]

    def _unclaimed(self) -> list[int]:
        taken = {link.theirs.number for links in self.pairs.values() for link in links}
        return [number for number in range(len(self.their_names)) if number not in taken]

    def _is_comparable(self, links: list[Link], claims: Counter[int]) -> bool:
        """A gradient is shared out among copies, so a weight that either side holds twice is left out."""
        are_single = all(claims[link.theirs.number] == 1 or not link.theirs.are_all for link in links)
        have_gradients = all(
            gradient_key(self.their_names[e.theirs.number]) in self._recording.entries for e in links
        )
        return are_single and have_gradients and share_covered(links, self._ours) == 1

    def gradients(self, own: Collection[str]) -> tuple[dict[str, torch.Tensor], list[str]]:
        """Their gradients in our layout, by our weight; and their weights that those leave unchecked."""
        claims = Counter(link.theirs.number for links in self.pairs.values() for link in links)
        spare = [n for n in self._unclaimed() if gradient_key(self.their_names[n]) in self._recording.entries]
        copied = {_value_of(self._theirs, number) for number in spare if self._theirs.read(number).std()}
        found = {}
        parts: dict[int, list[Rows]] = {number: [] for number in claims}
        for number, links in self.pairs.items():
            name = self.names[number]
            has_a_copy = copied and _value_of(self._ours, number) in copied
            if name in own and self._is_comparable(links, claims) and not has_a_copy:
                rest = np.zeros(self._ours.shapes[number])
                values = as_ours(links, lambda each: as_numbers(self._their_gradient(each)), rest)
                dtype = self._their_gradient(links[0].theirs.number).dtype
                found[name] = torch.from_numpy(np.array(values, order="C")).to(dtype)
                for link in links:
                    parts[link.theirs.number].append(link.theirs)
        return found, list(self._unchecked(parts))

    def _unchecked(self, parts: Mapping[int, list[Rows]]) -> Iterator[str]:
        """A gradient that is next to nothing, as a key's bias gets, needs no check."""
        numbers = [
            n for n, name in enumerate(self.their_names) if gradient_key(name) in self._recording.entries
        ]
        sizes, rests = [0.0], {}
        for number in numbers:
            gradient = np.abs(comparable(self._their_gradient(number)))
            sizes.append(float(gradient.max(initial=0)))
            rests[number] = float(gradient[~covered(parts.get(number, ()), gradient.shape)].max(initial=0))
        least = self._furthest * max(sizes)
        return (self.their_names[number] for number, rest in rests.items() if rest > least)

    def rows(self) -> Iterator[PairRow]:
        for number, name in enumerate(self.names):
            for link in self.pairs.get(number, ()):
                yield PairRow("weight", name, self.their_names[link.theirs.number], link.view, link.distance)
            if number not in self.pairs:
                yield PairRow("weight", name, None)
        yield from (PairRow("weight", None, self.their_names[number]) for number in self._unclaimed())


def _value_of(arrays: Arrays, number: int) -> tuple[int, ...]:
    """The same for weights that hold the same values in any order, to within bfloat16's rounding."""
    values = arrays.read(number)
    ends = torch.tensor([values.min(initial=np.inf), values.max(initial=-np.inf)]).bfloat16()
    return (size_of(arrays.shapes[number]), *ends.view(torch.int16).tolist())
