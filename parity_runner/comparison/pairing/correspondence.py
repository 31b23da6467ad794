"""Which of the reference's weights, calls, tensors and draws goes with which of the candidate's.

Weights are paired once, as they were built, before either side takes anything from the other. Calls, their
tensors and their draws are paired for each recording, if their names and shapes do not simply agree.
"""

import tempfile
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ...candidates.candidate import Candidate
from ...judge.weights import Relation
from ...sides.sides import Side
from ...wording import some_names
from ...worker.protocol.errors import SetupError
from ...worker.protocol.messages import DescribeWeights
from ...worker.protocol.partners import Partners
from ...worker.protocol.ports import PADDING_MASK, FindOutputs, TakeOutputs
from ...worker.protocol.records import BuiltWeights, Description, Loaded, releases_differ
from ...worker.protocol.thresholds import GROSS
from ..examine import Examination
from .calls import PairedUp
from .names import match_names
from .values import pair_rows
from .weights import Sharing, renamed_by_value

_UNRELATED = (
    "The results differ, but nearly all of the two sides' weights are unrelated, so that says nothing. "
    "Load the same checkpoint into both{}."
)
_ONLY_VARIED = (
    "The results differ once the constants {} are varied, but the sides' weights are not the same ones, so "
    "a right converter might make up for that. Check with trained or random weights."
)


@dataclass
class Correspondence:
    """The defaults are for two sides that built the same model, in which everything goes with itself."""

    is_of_two_builds: bool = False
    partners: Partners = field(default_factory=Partners)
    sharing: Sharing | None = None  # how the weights relate, if the candidate can describe its own
    doubt: str | None = None  # why a difference between the two models' results would decide nothing
    unvaried: list[str] = field(default_factory=list)  # constants that are left for a second run
    untrained: dict[str, str] = field(default_factory=dict)  # by weight, the one side that does not train it
    names_fail: bool = False  # some module or parameter has no namesake, so values have to pair them
    output_rows: list[dict[str, Any]] = field(default_factory=list)  # for the table of pairs

    @classmethod
    def between(cls, candidate: Candidate, reference: Side, varies_all: bool) -> Self:
        """Pair the weights. `varies_all` also varies constants that a right converter may have dropped."""
        theirs, ours, other_model = (
            candidate.description,
            reference.description,
            candidate.job.reference.model,
        )
        found = cls(True, match_names(theirs, ours, other_model.rename if other_model else {}))
        if built := candidate.built_weights():
            own = reference.ask(DescribeWeights(built.dtypes, theirs.built_dtypes, found.partners))
            own = found._rename(own, renamed_by_value(built.tensors, own.tensors))
            are_two_releases = releases_differ(theirs.environment, ours.environment)
            found.sharing = Sharing(
                built, own, candidate.shares_weights, are_two_releases, found.partners.joined
            )
            found._keep(found.sharing)
            if not candidate.job.tolerance.is_budget:
                found._vary(found.sharing, varies_all, candidate.settled.varied if candidate.settled else [])
        elif other_model:
            found._keep_what_the_trace_lacks(candidate.summary.loaded, ours)
        found._compare_training(theirs, ours)
        if other_model:
            found.partners.drops_loss = theirs.lacks_loss
            found.names_fail = found._has_lone_names(theirs, ours)
        if candidate.job.has_optimizer:
            found._refuse_unshared_training(theirs, ours)
        return found

    def of_calls(self, direct: Examination, theirs: str) -> PairedUp:
        """Pair the reference's calls with the recording in the folder `theirs`. This costs it a step."""
        return PairedUp(direct, theirs, keeps_weights=self.names_fail and theirs != direct.recording.folder)

    def of_outputs(self, direct: Examination) -> TakeOutputs | None:
        """Pair the outputs by value, if they lie in other containers. The reference must take the result."""
        is_unfit = any(s.key.is_result and s.key.role == "output" and s.problem for s in direct.observations)
        may_skip_padding = PADDING_MASK in direct.reference.description.argument_names and any(
            s.key.role == "output" and s.measured and s.measured.rms > GROSS for s in direct.observations
        )
        if (
            direct.header.is_by_value
            or direct.header.continuations
            or not (direct.candidate.job.reference.model and (is_unfit or may_skip_padding))
        ):
            return None
        folder = tempfile.mkdtemp(prefix="outputs-", dir=direct.scratch.parent)  # it outlasts the step
        rows = direct.reference.ask(FindOutputs(direct.recording, folder))
        self.output_rows = pair_rows(rows, are_candidates=False)
        return TakeOutputs(folder) if rows else None

    @property
    def has_pairs(self) -> bool:
        """Whether any weight goes with one of the other side's, or neither side has any."""
        return not self.sharing or bool(self.sharing.pairs) or not self.sharing.one_sided

    @property
    def kept(self) -> list[str]:
        """The weights that differ, and of which each side keeps its own."""
        return self.partners.kept

    @property
    def replaced(self) -> list[str]:
        """The weights that differed, and for which the candidate took the reference's values."""
        return [n for n in self.sharing.differences if n not in self.sharing.kept] if self.sharing else []

    @property
    def varied_alone(self) -> list[str]:
        return self.partners.varied_alone

    def compares_all_of(self, weights: list[str]) -> bool:
        """Whether each of these weights' gradients can be compared with one of the reference's."""
        return self.partners.compared_among(weights) == set(weights)

    def _has_lone_names(self, candidate: Description, reference: Description) -> bool:
        lone_modules = set(candidate.modules).difference(map(self.partners.name_of, reference.modules))
        return bool(lone_modules or set(candidate.trained).difference(self.partners.compared or ()))

    def _rename(self, weights: BuiltWeights, names: dict[str, str]) -> BuiltWeights:
        self.partners.names = {own: names.get(name, name) for own, name in self.partners.names.items()}
        return replace(
            weights,
            tensors={names.get(name, name): each for name, each in weights.tensors.items()},
            variable=[names.get(name, name) for name in weights.variable],
        )

    def _keep(self, sharing: Sharing) -> None:
        partners = self.partners
        partners.kept, partners.derived, partners.wide = (
            sharing.kept,
            sharing.kept_of("parameter"),
            sharing.wide,
        )
        partners.reordered = sharing.kept_as(Relation.TRANSPOSED, Relation.REORDERED)
        partners.scaled = {
            name: sharing.differences[name].figure for name in sharing.kept_as(Relation.SCALED)
        }
        if sharing.are_unrelated:
            self.doubt = _UNRELATED.format("" if sharing.wanted else ", or set share_weights=true")

    def _keep_what_the_trace_lacks(self, loaded: Loaded, reference: Description) -> None:
        """Mark the weights that a saved trace lacks as kept: each side then uses its own values."""
        partners, lacking = self.partners, [each for each in loaded.unmatched if each.here]
        own = set(map(partners.name_of, reference.state))
        partners.kept = partners.uncompared = [each.name for each in lacking if each.name in own]
        partners.derived = [each.name for each in lacking if each.is_parameter]

    def _vary(self, sharing: Sharing, varies_all: bool, in_trace: list[str]) -> None:
        """`in_trace` names the constants that a loaded trace's own job varied."""
        doubtful, shared, partners = sharing.doubtful_constants, sharing.shared_constants, self.partners
        self.unvaried = [] if varies_all else [name for name in doubtful if name not in in_trace]
        partners.varied_alike = [name for name in shared if name not in self.unvaried]
        partners.varied_alone = [name for name in sharing.lone_constants if name not in self.unvaried]
        partners.uncompared = _uncompared(sharing, partners.varied_alike)
        in_doubt = doubtful if varies_all else [n for n in in_trace if n in doubtful or n not in shared]
        if in_doubt and not self.doubt:
            self.doubt = _ONLY_VARIED.format(some_names(in_doubt))

    def _compare_training(self, candidate: Description, reference: Description) -> None:
        """Work out whose gradients can be compared, and which weights only one side trains."""
        partners, sharing = self.partners, self.sharing
        paired = set(map(partners.name_of, reference.state)).intersection(candidate.state)
        trained = {
            "candidate": set(candidate.trained),
            "reference": set(map(partners.name_of, reference.trained)),
        }
        compared = paired.difference(partners.uncompared)
        for side, other in (("candidate", "reference"), ("reference", "candidate")):
            frozen = trained[other] - trained[side]
            if trained[side] - paired:  # it trains weights of its own, such as adapters, in their place
                compared -= frozen
            elif sharing:  # these gradients are not compared, so no replay would notice
                uncompared = {*partners.uncompared, *getattr(sharing, side).attributes}
                self.untrained.update(dict.fromkeys(sorted(frozen & uncompared), side))
        partners.compared = sorted(compared)

    def _refuse_unshared_training(self, candidate: Description, reference: Description) -> None:
        """Refuse training unless all trained weights are shared: one update would make the models differ."""
        partners = self.partners
        theirs, ours = set(candidate.trained), set(map(partners.name_of, reference.trained))
        if partners.derived:
            raise SetupError(
                f"With an optimizer, both models must start from the same weights, and they differ in "
                f"{some_names(partners.derived)}. Leave the optimizer out to see how, or set "
                "share_weights=true."
            )
        if unshared := sorted((ours | theirs) - partners.compared_among(ours & theirs)):
            raise SetupError(
                f"With an optimizer, both models must train the same weights, and they do not share "
                f"{some_names(unshared)}. reference.model.rename maps names that differ."
            )


def _uncompared(sharing: Sharing, varied: list[str]) -> list[str]:
    if not sharing.kept_of("parameter"):  # with equal parameters, running statistics can be compared
        return sharing.kept_of("buffer")
    # Permuting or scaling may leave a constant unchanged, so equal constants need not mean the same.
    constants = [
        name for name, (_, ours) in sharing.pairs.items() if ours.constant is not None and ours.is_saved
    ]
    return list(dict.fromkeys([*sharing.kept, *(name for name in constants if name not in varied)]))
