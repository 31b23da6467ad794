"""Which weights the sides share, which each keeps, and which constants are varied.

A weight is compared before it is replaced, and is replaced only if it says nothing about the user's program.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from ...judge.weights import Difference, Relation, difference_between, with_common_factors
from ...worker.protocol import thresholds
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.keys import module_of
from ...worker.protocol.records import BuiltWeight, BuiltWeights

_COUNTER = "num_batches_tracked"  # converters drop it, and only a BatchNorm with no momentum reads it
# The relations that two random initialisations can have. Any other is the work of the user's code.
_OF_MERE_DRAWS = (Relation.UNRELATED, Relation.CORRELATED, Relation.LAST_DIGITS, Relation.OTHER_CONSTANT)
_OF_FOLDING = (Relation.SCALED, Relation.CLOSE, Relation.CORRELATED, Relation.LAST_DIGITS)


def renamed_by_value(
    candidate: Mapping[str, BuiltWeight], reference: Mapping[str, BuiltWeight]
) -> dict[str, str]:
    """The candidate's name for each of the reference's weights that is its equal under another name.

    Many constants are equal, so those pair up only within a module. Two constant buffers may mean anything.
    """

    def by_value(own: Mapping[str, BuiltWeight], other: Collection[str]) -> dict[Hashable, str]:
        names = defaultdict(list)
        for name, weight in own.items():
            if name not in other and weight.is_saved:
                place = None if weight.constant is None and len(weight.sample) > 1 else module_of(name)
                names[weight.kind == "parameter", weight.rounded_digest, *weight.shape, place].append(name)
        return {value: alike[0] for value, alike in names.items() if len(alike) == 1}

    theirs, ours = by_value(candidate, reference), by_value(reference, candidate)
    pairs = {name: theirs[value] for value, name in ours.items() if value in theirs}
    return {
        own: other
        for own, other in pairs.items()
        if reference[own].constant is None or {reference[own].kind, candidate[other].kind} != {"buffer"}
    }


@dataclass
class Sharing:
    """How the two sides' weights relate, and what follows from that. All names are the candidate's."""

    candidate: BuiltWeights
    reference: BuiltWeights
    wanted: bool | None  # the key `share_weights`
    releases_differ: bool
    fused: Collection[str]  # the candidate's weights that are several of the reference's
    differences: dict[str, Difference] = field(init=False)  # for each pair that is not equal
    kept: list[str] = field(init=False)

    def __post_init__(self) -> None:
        theirs, ours = self.candidate.tensors, self.reference.tensors
        self.pairs = {name: (theirs[name], ours[name]) for name in theirs if name in ours}
        self.one_sided = {n: each for n, each in {**theirs, **ours}.items() if n not in self.pairs}
        found = {name: difference_between(*pair) for name, pair in self.pairs.items()}
        self.differences = {
            name: each
            for name, each in with_common_factors(found, self.pairs).items()
            if each.relation != Relation.EQUAL and not name.endswith(_COUNTER)
        }
        self.kept = [name for name in self.differences if not self._is_replaced(name)]

    def _is_replaced(self, name: str) -> bool:
        """Whether the candidate takes the reference's values for this weight, which differs."""
        pair = self.pairs[name]
        if self.wanted is False or (self.wanted and "buffer" not in {each.kind for each in pair}):
            return bool(self.wanted)
        relation = self.differences[name].relation
        is_permutation = relation == Relation.REORDERED and "int" in pair[0].dtype  # as `randperm` draws
        # With one seed, a fused weight and its separate parts start with the same numbers.
        starts_alike = relation == Relation.EDITED and name in self.fused
        if relation not in _OF_MERE_DRAWS and not (is_permutation or starts_alike):
            return False
        # An old torch cannot tell what was drawn. Go by the other side, or else take parameters as drawn.
        known = {each.is_drawn for each in pair if each.constant is None} - {None}
        are_drawn = known == {True} or (not known and pair[0].kind == "parameter")
        constants = sum(each.constant is not None for each in pair)
        return are_drawn and constants <= self.releases_differ

    def kept_of(self, *kinds: str) -> list[str]:
        return [name for name in self.kept if self.pairs[name][1].kind in kinds]

    def kept_as(self, *relations: Relation) -> list[str]:
        return [name for name in self.kept if self.differences[name].relation in relations]

    @property
    def wide(self) -> list[str]:
        """The buffers that the reference was built to hold in more digits than the candidate."""
        dtypes = {name: [each.dtype for each in self.pairs[name]] for name in self.kept_of("buffer")}
        return [
            name
            for name, (theirs, ours) in dtypes.items()
            if {theirs, ours} <= set(FORMATS) and FORMATS[theirs].unit > FORMATS[ours].unit
        ]

    @property
    def are_unrelated(self) -> bool:
        """Whether the sides hold two different sets of weights, so that other results say nothing."""
        if not any(self.pairs[name][1].is_saved for name in self.kept_as(Relation.UNRELATED)):
            return False
        telling = {
            name: len(ours.sample) >= thresholds.FEWEST_TO_TELL
            for name, (theirs, ours) in self.pairs.items()
            if ours.kind == "parameter" and None in (theirs.constant, ours.constant)
        }
        names = [name for name, is_large in telling.items() if is_large] or list(telling)
        unrelated = [n for n in names if self.differences.get(n, (None,))[0] == Relation.UNRELATED]
        return bool(names) and len(unrelated) >= thresholds.NEARLY_ALL * len(names)

    # Constants

    @property
    def _folded_into(self) -> set[str]:
        """The modules into which a one-sided module was folded, as a BatchNorm is into a convolution."""
        holders = {module_of(name) for name in self.pairs}
        if all(module_of(name) in holders for name, each in self.one_sided.items() if each.is_saved):
            return set()
        # Rounding to a narrow dtype may hide the little that a new BatchNorm does.
        unequal = {
            name
            for name, (theirs, ours) in self.pairs.items()
            if theirs.digest != ours.digest and theirs.dtype == ours.dtype
        }
        changed = unequal.difference(self.differences).union(self.kept_as(*_OF_FOLDING))
        return {module_of(name) for name in changed if self.pairs[name][1].kind == "parameter"}

    @property
    def shared_constants(self) -> list[str]:
        """The constant weights that can get the same random values on both sides."""
        allowed = {*self.candidate.variable, *self.differences}.intersection(self.pairs).difference(self.kept)
        folded = self._folded_into
        return [name for name in self.reference.variable if name in allowed and module_of(name) not in folded]

    @property
    def lone_constants(self) -> list[str]:
        """The constant weights to vary on the one side that has them. None, if a module was folded away."""
        variable = [*self.candidate.variable, *self.reference.variable]
        lone = {name: self.one_sided[name] for name in variable if name in self.one_sided}
        # A frozen 1/4 hides nothing, and may stand for a number in the other side's code.
        hiding = [
            name
            for name, each in lone.items()
            if each.is_trained or round(each.constant or 0, thresholds.TYPED_DIGITS) in (0, 1)
        ]
        return [] if self._folded_into else hiding

    @property
    def doubtful_constants(self) -> list[str]:
        """The constants that a correct converter may have dropped or changed, so varying them is risky."""
        if self.kept_of("parameter", "statistic"):
            return [*self.shared_constants, *self.lone_constants]
        lone = {name: self.one_sided[name] for name in self.lone_constants}
        theirs, ours = (
            Counter(
                (math.prod(each.shape), each.constant) for name, each in lone.items() if name in side.tensors
            )
            for side in (self.candidate, self.reference)
        )
        has_other_weights = any(
            each.kind == "parameter" and n not in lone for n, each in self.one_sided.items()
        )
        if has_other_weights or (theirs - ours and ours - theirs):
            return list(lone)
        # These may be mere tables of ones, which no checkpoint would change.
        helpers = {name for name, each in self.candidate.tensors.items() if not each.is_trained}
        if theirs == ours:  # only their names differ, so one side's are not varied without the other's
            helpers |= {name for name, each in lone.items() if not each.is_trained}
        return [name for name, each in lone.items() if each.kind == "buffer" or name in helpers]
