"""Finding our forward pass's tensors among their values."""

from __future__ import annotations

from collections import Counter
from typing import Collection, Mapping, Sequence

import numpy as np
import torch

from ..base.recording import Recording
from ..protocol import thresholds as t
from ..protocol.formats import FLOAT32_UNIT, FORMATS, narrowest
from ..protocol.keys import LOSS, Key
from ..protocol.records import Failure
from .fitting import Fitting
from .forms import Arrays, Link, size_of
from .matching import Pairs, distance_of, match
from .outputs import match_outputs, may_hold
from .padding import Padding
from .passes import Partner, Passes
from .places import Places
from .stored import arrays_in, is_float
from .vetting import vetted


def agreement_in(dtype: str) -> float:
    """The distance below which a pair needs no further proof."""
    unit = FORMATS[dtype].unit
    return unit * (t.NARROW_AGREEMENT if unit > FLOAT32_UNIT else t.WIDE_AGREEMENT)


class TensorPairs:
    """Our tensors are numbered as the nodes of `flow`, and their arrays as `keys`."""

    def __init__(self, passes: Passes, values: Recording, dtype: str, padding: Padding) -> None:
        self.passes, self.values, self._asked, self._padding = passes, values, dtype, padding
        found = [key for key, entry in values.entries.items() if _is_a_value(key, entry)]
        self.keys = sorted(found, key=lambda key: not key.is_result)  # of equal copies, the first is taken
        self.theirs = arrays_in(values, self.keys)
        self.results = [n for n, key in enumerate(self.keys) if key.is_result]  # none in a dump
        self._padded: set[Key] = set()
        self.pairs: Pairs = {}
        self.distances: dict[int, float] = {}
        self.misshapen: dict[int, Key] = {}  # our outputs whose partner has another size

    def find(self) -> Failure | None:
        """After a gross fault, or much drift, the rest pairs only once the pairs so far are anchored."""
        most = -1
        tried: set[int] = set()
        anchors: dict[Key, Partner] = {}
        for _ in range(t.MOST_PAIRING_ROUNDS):
            failure = self._record(anchors)
            if failure:
                return failure
            found = self._matched_after(anchors)
            self.pairs, free = found, {number: distance_of(links) for number, links in found.items()}
            partners = self.partners
            self.distances = vetted(self.flow, free, self._measure, agreement_in(self.dtype))
            self.pairs = {number: found[number] for number in self.distances}
            # Nothing vouches for a far pair behind the last that holds, until we go on from it.
            unproven = set([number for number in found if number > max(self.pairs, default=-1)][:1]) - tried
            is_clear = all(free.get(number, 1.0) < t.MORE_THAN_FLIPS for number in self.needed_outputs)
            if is_clear or not (unproven or len(self.pairs) > max(most, 0)):
                break
            most, tried = len(self.pairs), tried | unproven
            keys = (self.flow.nodes[number].key for number in (*self.pairs, *unproven))
            anchors = {key: partners[key] for key in keys}
        return None

    def _record(self, anchors: Mapping[Key, Partner]) -> Failure | None:
        self.flow, self.own, failure = self.passes.record(anchors)
        if not failure:
            if self._padding and not anchors:
                self._padded = self.passes.padded(self.own, self._padding)
            self.ours = arrays_in(self.own, [node.key for node in self.flow.nodes], self._valid_in)
        return failure

    def _matched_after(self, anchors: Mapping[Key, Partner]) -> Pairs:
        """A view of an anchored tensor is exact, and would take a far partner away from the tensor itself."""
        kept = {
            self.flow.numbers[key]: list(partner.links)
            for key, partner in anchors.items()
            if distance_of(partner.links) >= t.MAY_HIDE_A_BREAK and self._is_as_before(key, partner.links)
        }
        return dict(sorted({**kept, **self._matched()}.items()))

    def _is_as_before(self, key: Key, links: Sequence[Link]) -> bool:
        """Anchoring may send other tokens to an expert, which changes the numbers and shapes of tensors."""
        number, rows = self.flow.numbers.get(key), links[0].ours
        return number == rows.number and size_of(self.ours.shapes[number]) == size_of(rows.form.shape)

    def doubtful(self) -> set[int]:
        """The pairs that may be look-alikes: they are far off, and so is what we compute from them.

        A mere view of such a tensor agrees, and is as doubtful.
        """
        least, earlier = agreement_in(self.dtype), self.flow.earlier_pairs(self.pairs)
        origins: dict[int, int] = {}  # for each far pair and each of its views, that far pair
        cleared = set()
        for number, distance in self.distances.items():
            far = [origins[before] for before in earlier[number] if before in origins]
            copied = next((each for each in far if self._have_equal_partners(each, number)), None)
            if distance >= t.MAY_HIDE_A_BREAK or copied is not None:
                origins[number] = number if copied is None else copied
            elif distance <= least:
                cleared.update(far)
        return {number for number, origin in origins.items() if origin not in cleared}

    def _have_equal_partners(self, *numbers: int) -> bool:
        values = (self.partner(n).values(self.own[self.flow.nodes[n].key]).reshape(-1) for n in numbers)
        return torch.equal(*(each.double() for each in values))

    @property
    def partners(self) -> dict[Key, Partner]:
        return {self.flow.nodes[number].key: self.partner(number) for number in self.pairs}

    def partner(self, number: int) -> Partner:
        return Partner(
            self.pairs[number], self.ours.shapes[number], self.keys, self.values, self.ours.valid(number)
        )

    def _valid_in(self, key: Key) -> np.ndarray | None:
        return self._padding.valid_in(self.own.entries[key]["shape"]) if key in self._padded else None

    @property
    def dtype(self) -> str:
        """The one that was asked for, or a narrower one that most of a dump's paired arrays have."""
        stored = Counter(self.stored_in(number) for number in self.pairs)
        return narrowest(self._asked, *(name for name, _ in stored.most_common(1)))

    def stored_in(self, number: int) -> str:
        """The dtype that a dump rounded this pair's values to. A program's own casts are not excused so."""
        stored = {self.values.entries[key]["dtype"] for key in self.partner(number).their_keys}
        return narrowest(self._asked, *(() if self.results else stored.intersection(FORMATS)))

    @property
    def places(self) -> Places:
        return Places(self.flow, {*self.pairs, *self.flow.outputs.values()})

    @property
    def first_output(self) -> int | None:
        """The model's main output: its first of several floats."""
        outputs = list(self.flow.outputs.values())
        floats = [n for n in outputs if self.is_float(n) and size_of(self.ours.shapes[n]) > 1]
        return next(iter(floats or outputs), None)

    @property
    def needed_outputs(self) -> list[int]:
        """A port may leave out a second output. In a dump, one that is missing may as well be wrong."""
        first = self.first_output
        outputs = list(self.flow.outputs.values()) if not self.results or first is None else [first]
        return [number for number in outputs if size_of(self.ours.shapes[number])]

    @property
    def sizes(self) -> list[int]:
        """Of our tensors. One that holds no floats counts as empty."""
        return [size_of(shape) * self.is_float(number) for number, shape in enumerate(self.ours.shapes)]

    @property
    def their_sizes(self) -> list[int]:
        return list(map(size_of, self.theirs.shapes))

    def is_float(self, number: int) -> bool:
        return is_float(self.own, self.flow.nodes[number].key)

    def _measure(self, anchors: Collection[int], measured: Collection[int]) -> dict[int, float]:
        keys = {number: self.flow.nodes[number].key for number in measured}
        partners = {key: self.partner(number) for number, key in keys.items()}
        distances = self.passes.distances(partners, {keys[number] for number in anchors})
        return {number: distances[key] for number, key in keys.items()}

    def _matched(self) -> Pairs:
        outputs = set(self.flow.outputs.values())
        ours = _without(self.ours, [n for n in range(len(self.flow.nodes)) if not self.is_float(n)])
        theirs = _without(
            self.theirs, [n for n, key in enumerate(self.keys) if not is_float(self.values, key)]
        )
        pairs = match(ours, theirs, agreement_in(self._asked))
        taken = {link.theirs.number for n, links in pairs.items() if n not in outputs for link in links}
        among = {number: self._may_be_output(number, pairs.get(number, []), taken) for number in outputs}
        self._given = {n: links for n, links in pairs.items() if self.flow.nodes[n].is_given}
        inner = {n: links for n, links in pairs.items() if n not in outputs and n not in self._given}
        return dict(
            sorted({**inner, **match_outputs(self.ours, self.theirs, among, bool(self.results))}.items())
        )

    def _may_be_output(self, number: int, found: list[Link], taken: set[int]) -> list[int]:
        """Their arrays that one of our outputs may be. An inner tensor's partner is not."""
        alike = [n for n, key in enumerate(self.keys) if is_float(self.values, key) == self.is_float(number)]
        if self.results:
            return self._among_results(number, [n for n in alike if self.keys[n].is_result])
        if found and all(link.view != "permuted" for link in found):
            return [link.theirs.number for link in found]
        shape = self.ours.shapes[number]
        return [n for n in alike if n not in taken and may_hold(shape, self.theirs.shapes[n])]

    def _among_results(self, number: int, results: list[int]) -> list[int]:
        """A name that both sides use for outputs of one size means the same."""
        sizes = {key.name: size_of(self.ours.shapes[n]) for key, n in self.flow.outputs.items()}
        own = {key.name for key, n in self.flow.outputs.items() if n == number}
        shared = [n for n in results if sizes.get(self.keys[n].name) == size_of(self.theirs.shapes[n])]
        return [n for n in shared if self.keys[n].name in own] or [n for n in results if n not in shared]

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

    def take(self, number: int, theirs: int) -> None:
        """Pair one of our outputs with an array of its size, however far off that is."""
        self.pairs[number] = [Fitting(self.ours, number, self.theirs, theirs).as_it_lies()]
        self.distances[number] = max(t.ALIKE, distance_of(self.pairs[number]))

    def fill_gaps(self) -> Failure | None:
        """Our own values stand in for padding, and must be those of a replay with these anchors."""
        failure = None
        if any(partner.has_gaps for partner in self.partners.values()):
            _, self.own, failure = self.passes.record(self.partners)
        return failure


def _is_a_value(key: Key, entry: dict[str, object]) -> bool:
    if key.is_result:
        return key.role == "output"
    return key.role in ("input", "output") and key.module != LOSS and not entry.get("alias")


def _without(arrays: Arrays, numbers: Collection[int]) -> Arrays:
    """The arrays with some made empty, so that no search finds them and all keep their numbers."""
    hidden = set(numbers)
    return arrays._replace(shapes=[(0,) if n in hidden else shape for n, shape in enumerate(arrays.shapes)])
