"""Finding our forward pass's tensors among their values."""

from __future__ import annotations

from collections import Counter
from typing import Collection, Iterator

from ..base.recording import Recording
from ..protocol import thresholds as t
from ..protocol.formats import FLOAT32_UNIT, FORMATS, narrowest
from ..protocol.keys import LOSS, Key
from ..protocol.ports import Break, PairRow
from ..protocol.records import Failure
from .fitting import Fitting
from .forms import Arrays, Link, size_of
from .matching import Pairs, distance_of, match
from .outputs import likeliest, match_outputs, may_hold
from .passes import Partner, Passes
from .places import Places
from .stored import Padding, arrays_in, is_float, label_of
from .vetting import vetted


def agreement_in(dtype: str) -> float:
    """The distance below which a pair needs no further proof."""
    unit = FORMATS[dtype].unit
    return unit * (t.NARROW_AGREEMENT if unit > FLOAT32_UNIT else t.WIDE_AGREEMENT)


class TensorPairs:
    """Our tensors are numbered as the nodes of `flow`, and their arrays as `keys`."""

    def __init__(self, passes: Passes, values: Recording, dtype: str, padding: Padding) -> None:
        self._passes, self.values, self._asked, self._padding = passes, values, dtype, padding
        found = [key for key, entry in values.entries.items() if _is_a_value(key, entry)]
        self.keys = sorted(found, key=lambda key: not key.is_result)  # of equal copies, the first is taken
        self._theirs = arrays_in(values, self.keys)
        self.results = [n for n, key in enumerate(self.keys) if key.is_result]  # none in a dump
        self.pairs: Pairs = {}
        self.distances: dict[int, float] = {}
        self.misshapen: dict[int, Key] = {}  # our outputs whose partner has another size

    def find(self) -> Failure | None:
        """After a gross fault, or much drift, the rest pairs only once the pairs so far are anchored."""
        most = -1
        for _ in range(t.MOST_PAIRING_ROUNDS):
            flow, own, failure = self._passes.record(self.partners)
            if failure:
                return failure
            self.flow, self.own = flow, own
            self._ours = arrays_in(own, [node.key for node in flow.nodes], self._padding)
            self.pairs = found = self._matched()
            free = {number: distance_of(links) for number, links in found.items()}
            self.distances = vetted(flow, free, self._measure, agreement_in(self.dtype))
            self.pairs = {number: found[number] for number in self.distances}
            is_clear = all(free.get(number, 1.0) < t.MORE_THAN_FLIPS for number in self.needed_outputs)
            if is_clear or len(self.pairs) <= max(most, 0):
                break
            most = len(self.pairs)
        self._pair_wrong_outputs()
        if any(partner.has_gaps for partner in self.partners.values()):
            # Our own values fill the gaps, and must be those that a replay with these anchors will compute.
            _, self.own, failure = self._passes.record(self.partners)
        return failure

    @property
    def partners(self) -> dict[Key, Partner]:
        return {self.flow.nodes[number].key: self.partner(number) for number in self.pairs}

    def partner(self, number: int) -> Partner:
        return Partner(self.pairs[number], self._ours.shapes[number], self.keys, self.values, self._padding)

    @property
    def dtype(self) -> str:
        """The narrowest that was asked for, or that a dump's paired arrays have."""
        paired = (self.keys[link.theirs.number] for links in self.pairs.values() for link in links)
        stored = set() if self.results else {self.values.entries[key]["dtype"] for key in paired}
        return narrowest(self._asked, *stored.intersection(FORMATS))

    @property
    def places(self) -> Places:
        return Places(self.flow, {*self.pairs, *self.flow.outputs.values()})

    @property
    def first_output(self) -> int | None:
        """The model's main output: its first of several floats."""
        outputs = list(self.flow.outputs.values())
        floats = [n for n in outputs if self._is_float(n) and size_of(self._ours.shapes[n]) > 1]
        return next(iter(floats or outputs), None)

    @property
    def needed_outputs(self) -> list[int]:
        """A port may leave out a second output. In a dump, one that is missing may as well be wrong."""
        first = self.first_output
        return list(self.flow.outputs.values()) if not self.results or first is None else [first]

    def _is_float(self, number: int) -> bool:
        return is_float(self.own, self.flow.nodes[number].key)

    def _measure(self, anchors: Collection[int], measured: Collection[int]) -> dict[int, float]:
        keys = {number: self.flow.nodes[number].key for number in measured}
        partners = {key: self.partner(number) for number, key in keys.items()}
        distances = self._passes.distances(partners, {keys[number] for number in anchors})
        return {number: distances[key] for number, key in keys.items()}

    def _matched(self) -> Pairs:
        outputs = set(self.flow.outputs.values())
        ours = _without(self._ours, [n for n in range(len(self.flow.nodes)) if not self._is_float(n)])
        theirs = _without(
            self._theirs, [n for n, key in enumerate(self.keys) if not is_float(self.values, key)]
        )
        pairs = match(ours, theirs, agreement_in(self._asked))
        taken = {link.theirs.number for n, links in pairs.items() if n not in outputs for link in links}
        among = {number: self._may_be_output(number, pairs.get(number, []), taken) for number in outputs}
        self._given = {n: links for n, links in pairs.items() if self.flow.nodes[n].is_given}
        inner = {n: links for n, links in pairs.items() if n not in outputs and n not in self._given}
        return dict(sorted({**inner, **match_outputs(self._ours, self._theirs, among)}.items()))

    def _may_be_output(self, number: int, found: list[Link], taken: set[int]) -> list[int]:
        """Their arrays that one of our outputs may be. An inner tensor's partner is not."""
        alike = [n for n, key in enumerate(self.keys) if is_float(self.values, key) == self._is_float(number)]
        if self.results:
            return [n for n in alike if self.keys[n].is_result]
        if found and all(link.view != "permuted" for link in found):
            return [link.theirs.number for link in found]
        shape = self._ours.shapes[number]
        return [n for n in alike if n not in taken and may_hold(shape, self._theirs.shapes[n])]

    @property
    def unclaimed(self) -> list[int]:
        """Their arrays that are in no pair."""
        taken = {
            link.theirs.number for links in (*self.pairs.values(), *self._given.values()) for link in links
        }
        places = [self.values.entries[key]["offset"] for key in self.keys]  # an output shares its layer's
        held = {places[number] for number in taken}
        return [
            n
            for n, key in enumerate(self.keys)
            if places[n] not in held and key not in self.misshapen.values()
        ]

    def _pair_wrong_outputs(self) -> None:
        """Give an output that is too far off to pair the array that is meant for it, so that it is judged."""
        for key, number in self.flow.outputs.items():
            if number in self.pairs or number in self.misshapen:
                continue
            shape, shapes = self._ours.shapes[number], self._theirs.shapes
            names = {n: self.keys[n].name for n in self._meant_for(number)}
            meant = likeliest(shape, key.name, names, shapes)
            if meant is not None and size_of(shapes[meant]) == size_of(shape):
                self.pairs[number] = [Fitting(self._ours, number, self._theirs, meant).as_it_lies()]
                self.distances[number] = max(t.ALIKE, distance_of(self.pairs[number]))
            elif meant is not None and number == self.first_output:
                self.misshapen[number] = self.keys[meant]

    def _meant_for(self, output: int) -> list[int]:
        """A dump does not say which array is the output, and may only have been cut short."""
        if self.results:
            taken = {link.theirs.number for n in self.flow.outputs.values() for link in self.pairs.get(n, ())}
            left = [n for n in self.results if n not in taken]
            return left if output == self.first_output else [n for n in left if n in self.unclaimed]
        sizes, size = self._sizes()[0], size_of(self._ours.shapes[output])
        left = [n for n in reversed(self.unclaimed) if size_of(self._theirs.shapes[n]) == size]
        left = [n for n in left if is_float(self.values, self.keys[n]) == self._is_float(output)]
        is_evident = sizes.count(size) == 1 or (
            left[:1] == [len(self.keys) - 1] and not self._goes_on(output)
        )
        return left if self.pairs and is_evident else []

    def _goes_on(self, end: int) -> bool:
        """Whether they have spare arrays for what we expect before `end`, and so were not cut short."""
        sizes, their_sizes = self._sizes()
        places = self.places
        needed: Counter[int] = Counter()
        earlier = places.like_earlier(end)
        for number in places.expected_before(end, sizes, their_sizes):
            links = next((self.pairs[n] for n in earlier[number] if n in self.pairs), None)
            needed.update([their_sizes[link.theirs.number] for link in links] if links else [sizes[number]])
        spare = Counter(their_sizes[number] for number in self.unclaimed)
        return sum((needed & spare).values()) >= t.MOST * sum(needed.values()) > 0

    def _sizes(self) -> tuple[list[int], list[int]]:
        own = [size_of(shape) * self._is_float(n) for n, shape in enumerate(self._ours.shapes)]
        return own, list(map(size_of, self._theirs.shapes))

    def first_break(self) -> Break | None:
        """The first tensor that should pair and does not, on the way to the first pair that is far off."""
        places, nodes = self.places, self.flow.nodes
        ends = [n for n in places.stretches if n in self.pairs or n in self.needed_outputs]
        least = max(t.MAY_HIDE_A_BREAK, t.WITHOUT_EFFECT * agreement_in(self.dtype) * t.MOST)
        off = next((n for n in ends if self.distances.get(n, 1.0) > least), None)
        expected = [] if off is None else places.expected_before(off, *self._sizes())
        if off is None or not expected:
            return None
        charged = Places(self.flow, {*self.pairs, expected[0]}).charged_with(expected[0])
        call = self.own.call(charged)
        if call.is_leaf and call.parent and not call.largest_parameter:
            charged = call.parent  # another activation would still pair, so this one was given other values
        return Break(nodes[expected[0]].key, charged, nodes[off].key, self._goes_on(off))

    def _are_proven(self, lost: Break | None) -> set[int]:
        """The pairs to list. Behind a break, and at a dump's output, a far one may be any look-alike."""
        first = self.flow.numbers[lost.before] if lost else len(self.flow.nodes)
        declared = set(self.flow.outputs.values()) if self.results else set()
        return {
            number
            for number, distance in self.distances.items()
            if number in declared or distance < (t.ALIKE if number < first else t.MAY_HIDE_A_BREAK)
        }

    def rows(self, lost: Break | None) -> Iterator[PairRow]:
        proven = self._are_proven(lost)
        outputs, places = set(self.flow.outputs.values()), self.places
        charged = {n: places.charged_with(end) for end in self.pairs for n in (end, *places.stretches[end])}
        for number, node in enumerate(self.flow.nodes):
            if node.is_given or not (number in outputs or self._is_float(number)):
                continue
            row = PairRow("output" if number in outputs else "tensor", label_of(node.key), None)
            row.key, row.charged_to = node.key, charged.get(number)
            links = self.pairs[number] if number in proven else []
            for link in links:
                theirs = label_of(self.keys[link.theirs.number])
                yield PairRow(
                    row.kind, row.ours, theirs, link.view, self.distances[number], row.key, row.charged_to
                )
            if not links:
                yield row
        for key in (self.keys[number] for number in self.unclaimed):
            if key.is_result or is_float(self.values, key):
                yield PairRow("output" if key.is_result else "tensor", None, label_of(key))


def _is_a_value(key: Key, entry: dict[str, object]) -> bool:
    if key.is_result:
        return key.role == "output"
    return key.role in ("input", "output") and key.module != LOSS and not entry.get("alias")


def _without(arrays: Arrays, numbers: Collection[int]) -> Arrays:
    """The arrays with some made empty, so that no search finds them and all keep their numbers."""
    hidden = set(numbers)
    return arrays._replace(shapes=[(0,) if n in hidden else shape for n, shape in enumerate(arrays.shapes)])
