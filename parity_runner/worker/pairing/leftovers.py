"""What it means that some of our tensors found no partner: a wrong output, or a break in the pairs."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..protocol import thresholds as t
from ..protocol.keys import CallId, Key
from ..protocol.ports import Break
from .fitting import distance
from .forms import size_of
from .outputs import is_regrouping, likeliest
from .places import Places
from .retracing import OtherInput, retraced
from .stored import is_float, label_of
from .tensors import TensorPairs, agreement_in


class Leftovers:
    def __init__(self, tensors: TensorPairs) -> None:
        self._tensors, self._flow = tensors, tensors.flow
        self._sizes = [size_of(shape) * tensors.is_float(n) for n, shape in enumerate(tensors.ours.shapes)]
        self._their_sizes = list(map(size_of, tensors.theirs.shapes))
        # For each size of our tensors, how many they could have: whole, or else one sample at a time.
        counts = Counter(self._their_sizes)
        self._their_counts = {
            size: counts[size] or counts[size // shape[0]] // shape[0]
            for size, shape in zip(self._sizes, tensors.ours.shapes)
            if size >= t.SHORTEST_ROW
        }

    def pair_wrong_outputs(self) -> None:
        """Give an output that is too far off to pair the array that is meant for it, so that it is judged."""
        tensors = self._tensors
        for key, number in self._flow.outputs.items():
            if number in tensors.pairs or number in tensors.misshapen:
                continue
            among = self._among_results(number) if tensors.results else self._in_dump(number)
            shape, names = tensors.ours.shapes[number], {n: tensors.keys[n].name for n in among}
            meant = likeliest(shape, key.name, names, tensors.theirs.shapes)
            if meant is None:
                continue
            is_as_large = self._their_sizes[meant] == size_of(shape)
            if is_as_large and (not tensors.results or is_regrouping(shape, tensors.theirs.shapes[meant])):
                tensors.take(number, meant)
            elif is_as_large or number == tensors.first_output:
                tensors.misshapen[number] = tensors.keys[meant]

    def _among_results(self, output: int) -> list[int]:
        """A second output is theirs only by its name, or if it stops short at one of our inner tensors."""
        tensors = self._tensors
        taken = {link.theirs.number for n in self._flow.outputs.values() for link in tensors.pairs.get(n, ())}
        names = {key.name for key, number in self._flow.outputs.items() if number == output}
        unrelated = {
            n
            for n in tensors.unclaimed
            if tensors.keys[n].name not in names and output != tensors.first_output
        }
        return [number for number in tensors.results if number not in taken | unrelated]

    def _in_dump(self, output: int) -> list[int]:
        """A dump does not say which array is the output, and may only have been cut short."""
        tensors, size = self._tensors, size_of(self._tensors.ours.shapes[output])
        left = [
            n
            for n in reversed(tensors.unclaimed)
            if self._their_sizes[n] == size
            and is_float(tensors.values, tensors.keys[n]) == tensors.is_float(output)
        ]
        is_last = left[:1] == [len(tensors.keys) - 1] and not self._goes_on(output)
        return left if tensors.pairs and (is_last or self._sizes.count(size) == 1) else []

    def _goes_on(self, end: int) -> bool:
        """Whether they have spare arrays for what we expect before `end`, and so were not cut short."""
        places, pairs = self._tensors.places, self._tensors.pairs
        earlier = places.like_earlier(end)
        needed: Counter[int] = Counter()
        for number in places.expected_before(end, self._sizes, self._their_counts):
            links = next((pairs[n] for n in earlier[number] if n in pairs), [])
            needed.update([self._their_sizes[link.theirs.number] for link in links] or [self._sizes[number]])
        spare = Counter(self._their_sizes[number] for number in self._tensors.unclaimed)
        return sum((needed & spare).values()) >= t.MOST * sum(needed.values()) > 0

    def rivals_of_outputs(self) -> list[str]:
        """A dump's spare arrays that may be what the engine really returns."""
        tensors, found = self._tensors, []
        outputs = set() if tensors.results else set(self._flow.outputs.values()).intersection(tensors.pairs)
        for output in sorted(outputs):
            size, partner = self._sizes[output], tensors.pairs[output][0].theirs.number
            if size < t.MANY or self._their_sizes[partner] != size:
                continue
            values = tensors.theirs.read(partner)
            for number in (n for n in tensors.unclaimed if self._their_sizes[n] == size):
                spare, least = tensors.theirs.read(number).reshape(values.shape), agreement_in(tensors.dtype)
                apart = distance(values, spare)
                is_like_no_other = self._sizes.count(size) == 1 and apart < t.ALIKE
                is_another_run = is_like_no_other and not _differ_by_a_bias(values, spare, least)
                if apart > least and (is_another_run or _is_made_from(values, spare)):
                    found.append(label_of(tensors.keys[number]))
        return found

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
            found = retraced(tensors, first)
            if found:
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
        return Break(nodes[expected[0]].key, charged, nodes[off].key, self._goes_on(off))

    def _before(self, found: OtherInput, off: Key, is_no_end: bool) -> Break:
        """If our input has a partner, they have it too, and go wrong on the way from there to the call."""
        tensors, flow, node = self._tensors, self._flow, self._flow.nodes[found.ours]
        on_the_way = flow.around([node.maker, flow.callers[found.call] or found.call])
        charged = on_the_way if found.ours in tensors.pairs else self._charged_with(found.ours)
        return Break(node.key, charged, off, is_no_end, found.call, label_of(tensors.keys[found.theirs]))

    def _charged_with(self, number: int) -> CallId:
        return Places(self._flow, {*self._tensors.pairs, number}).charged_with(number)


def _is_made_from(values: np.ndarray, spare: np.ndarray) -> bool:
    """Whether it keeps their order, and their ties, as a cap does. A ReLU's input breaks ties."""
    steps, spare_steps = np.sign(np.diff(values)), np.sign(np.diff(spare))
    return bool(spare_steps.any() and ((spare_steps == steps) | (spare_steps == 0)).all())


def _differ_by_a_bias(values: np.ndarray, spare: np.ndarray, agreement: float) -> bool:
    added, axes = values - spare, range(values.ndim)
    biases = (added.mean(tuple(other for other in axes if other != axis), keepdims=True) for axis in axes)
    return any(distance(values, spare + bias) <= agreement for bias in biases if bias.size < values.size)
