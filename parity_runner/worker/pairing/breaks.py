"""Where the pairs break off: the first tensor that should pair and does not, or that they replace."""

from __future__ import annotations

from collections import Counter

from ..protocol import thresholds as t
from ..protocol.keys import CallId, Key
from ..protocol.ports import Break
from .places import Places
from .retracing import OtherInput, retraced
from .stored import label_of
from .tensors import TensorPairs, agreement_in


class Breaks:
    def __init__(self, tensors: TensorPairs) -> None:
        self._tensors, self._flow = tensors, tensors.flow
        self._sizes, self._their_sizes = tensors.sizes, tensors.their_sizes
        # For each size of our tensors, how many they could have: whole, or else one sample at a time.
        counts = Counter(self._their_sizes)
        self._their_counts = {
            size: counts[size] or counts[size // shape[0]] // shape[0]
            for size, shape in zip(self._sizes, tensors.ours.shapes)
            if size >= t.SHORTEST_ROW
        }

    def has_pairs(self, lost: Break | None) -> bool:
        """Whether any tensor shows that the two are the same model. Behind a break, a far one does not."""
        last = self._flow.numbers[lost.before] if lost else len(self._flow.nodes)
        limits = (
            (d, t.ALIKE if n <= last else t.MAY_HIDE_A_BREAK) for n, d in self._tensors.distances.items()
        )
        return any(distance < limit for distance, limit in limits)

    def first_break(self) -> Break | None:
        """Where the two sides part, if that is before the first pair that is off."""
        tensors, nodes = self._tensors, self._flow.nodes
        least = t.WITHOUT_EFFECT * agreement_in(tensors.dtype)
        off, lost = self._first_beyond(least), self._first_lost(max(t.MAY_HIDE_A_BREAK, least * t.MOST))
        first = self._flow.numbers[lost.key] if lost else len(nodes)
        if lost and (off is None or first <= off):
            # If its own layer shows nothing, the next may show which array stands in for it.
            users = [number for number, node in enumerate(nodes) if node.parents == [first]]
            found = retraced(tensors, first) or (retraced(tensors, users[0]) if users else None)
            if found and found.ours <= first:
                return self._before(found, lost.before, lost.is_no_end)
        if off is None or off not in tensors.pairs:
            return lost
        found = retraced(tensors, off)
        return self._before(found, nodes[off].key, False) if found and found.ours <= first else lost

    def _first_beyond(self, least: float) -> int | None:
        tensors = self._tensors
        ends = (n for n in tensors.places.stretches if n in tensors.pairs or n in tensors.needed_outputs)
        return next((n for n in ends if tensors.distances.get(n, 1.0) > least), None)

    def _first_lost(self, least: float) -> Break | None:
        """The first tensor that should pair and does not, on the way to the first pair that is far off."""
        tensors, nodes, off = self._tensors, self._flow.nodes, self._first_beyond(least)
        if off is None:
            return None
        expected = tensors.places.expected_before(off, self._sizes, self._their_counts)
        is_spare = self._sizes[off] in (self._their_sizes[number] for number in tensors.unclaimed)
        expected += [off] if off not in tensors.pairs and is_spare else []
        if not expected:
            return None
        # If both q and k are missing, a fault in one of their projections does not explain that.
        charged = self._flow.around(list(map(self._charged_with, tensors.places.first_among(expected))))
        call = tensors.own.call(charged)
        if call.is_leaf and call.parent and not call.largest_parameter:
            charged = call.parent  # another activation would still pair, so this one was given other values
        # A single spare array may be a step on the way to that tensor, at which the dump ends.
        is_no_end = self.goes_on(off) and len(tensors.unclaimed) > 1
        return Break(nodes[expected[0]].key, charged, nodes[off].key, is_no_end)

    def _before(self, found: OtherInput, off: Key, is_no_end: bool) -> Break:
        """If our input has a partner, they have it too, and go wrong on the way from there to the call."""
        tensors, flow, node = self._tensors, self._flow, self._flow.nodes[found.ours]
        caller, earlier = flow.callers[found.call] or found.call, flow.earlier_pairs(tensors.pairs)
        users = [flow.nodes[n].maker for n in earlier if found.ours in earlier[n] and self._agrees(n)]
        has_reached_it = any(flow.around([user, caller]) == caller for user in users)
        on_the_way = caller if has_reached_it else flow.around([node.maker, caller])
        charged = on_the_way if found.ours in tensors.pairs else self._charged_with(found.ours)
        return Break(node.key, charged, off, is_no_end, found.call, label_of(tensors.keys[found.theirs]))

    def _agrees(self, number: int) -> bool:
        return self._tensors.distances[number] <= agreement_in(self._tensors.dtype)

    def _charged_with(self, number: int) -> CallId:
        return Places(self._flow, {*self._tensors.pairs, number}).charged_with(number)

    def goes_on(self, end: int) -> bool:
        """Whether they have spare arrays for what we expect before `end`, and so were not cut short."""
        places, pairs = self._tensors.places, self._tensors.pairs
        earlier = places.like_earlier(end)
        needed: Counter[int] = Counter()
        for number in places.expected_before(end, self._sizes, self._their_counts):
            links = next((pairs[n] for n in earlier[number] if n in pairs), [])
            size, samples = self._sizes[number], self._tensors.ours.shapes[number][0]
            parts = [size] if size in self._their_sizes else [size // samples] * samples
            needed.update([self._their_sizes[link.theirs.number] for link in links] or parts)
        spare = Counter(self._their_sizes[number] for number in self._tensors.unclaimed)
        return sum((needed & spare).values()) >= t.MOST * sum(needed.values()) > 0
