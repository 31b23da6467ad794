"""Where a fault lies: between the last pair that agrees and the first that is off."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Collection, Mapping, Sequence

from ..protocol import thresholds as t
from ..protocol.keys import CallId
from .flow import Flow, Node


class Places:
    def __init__(self, flow: Flow, ends: Collection[int]) -> None:
        """`ends` are the nodes that pair, and the outputs."""
        self._flow, self._ends = flow, ends
        # By end: the unpaired tensors that it is the first to depend on, and so the first to vouch for.
        self.stretches: dict[int, list[int]] = {}
        seen = set(ends)
        for end in sorted(ends):
            stretch, pending = [], [end]
            while pending:
                fresh = [n for n in flow.nodes[pending.pop()].parents if n not in seen and self._counts(n)]
                seen.update(fresh)
                stretch += fresh
                pending += fresh
            self.stretches[end] = sorted(stretch)

    def _counts(self, number: int) -> bool:
        """A table is left out: a fault in rotary angles is better named at the attention than at the root."""
        node = self._flow.nodes[number]
        return not (node.is_table or node.is_given)

    def charged_with(self, end: int) -> CallId:
        return self._flow.around([self._flow.nodes[n].maker for n in (end, *self.stretches[end])])

    def expected_before(self, end: int, sizes: Sequence[int], their_counts: Mapping[int, int]) -> list[int]:
        """The tensors on the way to `end` that should have paired. `their_counts` is by size.

        One should if its like did in earlier layers. With none to go by, the other side's arrays of its size
        are taken to be the outputs of our outermost calls, as far as there are enough of them.
        """
        earlier, depths = self.like_earlier(end), self._flow.depths()
        by_size: dict[int, Counter[int]] = defaultdict(Counter)
        for size, depth in zip(sizes, depths):
            by_size[size][depth] += 1

        def is_expected(number: int) -> bool:
            if earlier[number]:
                return sum(each in self._ends for each in earlier[number]) >= t.MOST * len(earlier[number])
            counts, own = by_size[sizes[number]], depths[number]
            outer = sum(count for depth, count in counts.items() if depth < own)
            return outer < their_counts[sizes[number]]

        return [n for n in self.stretches[end] if sizes[n] >= t.SHORTEST_ROW and is_expected(n)]

    def first_among(self, numbers: Collection[int]) -> list[int]:
        """Those that are not computed from any of the others."""
        return [n for n, earlier in self._flow.earlier_pairs(numbers).items() if not earlier]

    def like_earlier(self, end: int) -> dict[int, list[int]]:
        """For each tensor on the way to `end`, those of the same name in the layers before."""
        nodes, alike = self._flow.nodes, defaultdict(list)
        for earlier, unpaired in self.stretches.items():
            for number in (earlier, *unpaired) if earlier < end else ():
                alike[_kind_of(nodes[number])].append(number)
        return {number: alike[_kind_of(nodes[number])] for number in self.stretches[end]}

    def where_gradients_part(self, distances: Mapping[int, float], agreement: float) -> CallId | None:
        """The call behind the first gradient that is suddenly off, and that passes its error on."""
        earlier, level = self._flow.earlier_pairs(self._ends), agreement
        for number in sorted(distances, reverse=True):
            limit = t.SUDDEN * level
            if distances[number] <= limit:
                level = max(level, distances[number])
            elif any(distances.get(before, 0.0) > limit for before in earlier[number]):
                users = [self.charged_with(end) for end in self._ends if number in earlier[end]]
                return self._flow.around(users) if users else None
        return None


def _kind_of(node: Node) -> object:
    return re.sub(r"\d+", "", node.key.module), node.key.role, node.key.name
