"""Holding two builds against each other, before either takes anything from the other."""

from dataclasses import dataclass, field, replace

from ...candidates.candidate import Candidate
from ...judge.weights import Relation
from ...sides.sides import Side
from ...wording import some_names
from ...worker.protocol.messages import DescribeWeights
from ...worker.protocol.records import BuiltWeights, Description, Partners
from ...worker.protocol.schema import Job
from .names import match_names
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
class Match:
    partners: Partners
    sharing: Sharing | None = None  # a trace of format 1 or 2 gives its weights to both sides
    doubt: str | None = None  # why a difference between the two models' results would decide nothing
    unvaried: list[str] = field(default_factory=list)  # constants that are left for a second run
    untrained: dict[str, str] = field(default_factory=dict)  # by weight, the one side that does not train it

    @property
    def replaced(self) -> list[str]:
        return [n for n in self.sharing.differences if n not in self.sharing.kept] if self.sharing else []


def match_builds(job: Job, candidate: Candidate, reference: Side, varies_all: bool) -> Match:
    """And has the reference take the candidate's names."""
    theirs, ours = candidate.description, reference.description
    match = Match(match_names(theirs, ours, job.reference.model.rename if job.reference.model else {}))
    built = candidate.built_weights()
    if built:
        reference.take_names(match.partners)
        own = reference.ask(DescribeWeights(built.dtypes, theirs.built_dtypes))
        own = _renamed(own, renamed_by_value(built.tensors, own.tensors), match.partners)
        match.sharing = Sharing(
            built, own, candidate.shares_weights, theirs.is_another_release_than(ours), match.partners.joined
        )
        _keep(match, match.sharing)
        _vary(match, match.sharing, varies_all, candidate.settled.varied if candidate.settled else [])
        match.partners.uncompared = _uncompared(match.sharing, match.partners.varied_alike or [])
    elif job.reference.model:  # what the candidate kept for itself is not in the trace
        lacking = [each for each in candidate.summary.loaded.unmatched if each.here]
        match.partners.kept = [each.name for each in lacking if each.name in match.partners.compared]
        match.partners.uncompared = match.partners.kept
        match.partners.derived = [each.name for each in lacking if each.is_parameter]
    if theirs.state is not None:  # a trace of format 1 does not list its weights
        _compare_training(match, theirs, ours)
    reference.take_names(match.partners)
    return match


def _renamed(weights: BuiltWeights, names: dict[str, str], partners: Partners) -> BuiltWeights:
    partners.names = {own: names.get(name, name) for own, name in partners.names.items()}
    return replace(
        weights,
        tensors={names.get(name, name): each for name, each in weights.tensors.items()},
        variable=[names.get(name, name) for name in weights.variable],
    )


def _keep(match: Match, sharing: Sharing) -> None:
    partners = match.partners
    partners.kept, partners.derived, partners.wide = sharing.kept, sharing.kept_of("parameter"), sharing.wide
    partners.reordered = sharing.kept_as(Relation.TRANSPOSED, Relation.REORDERED)
    partners.scaled = {name: sharing.differences[name].figure for name in sharing.kept_as(Relation.SCALED)}
    if sharing.are_unrelated:
        match.doubt = _UNRELATED.format("" if sharing.wanted else ", or set share_weights=true")


def _vary(match: Match, sharing: Sharing, varies_all: bool, in_trace: list[str]) -> None:
    """`in_trace` names the constants that a loaded trace's own job varied."""
    doubtful, shared = sharing.doubtful_constants, sharing.shared_constants
    match.unvaried = [] if varies_all else [name for name in doubtful if name not in in_trace]
    match.partners.varied_alike = [name for name in shared if name not in match.unvaried]
    match.partners.varied_alone = [name for name in sharing.lone_constants if name not in match.unvaried]
    in_doubt = doubtful if varies_all else [n for n in in_trace if n in doubtful or n not in shared]
    if in_doubt and not match.doubt:
        match.doubt = _ONLY_VARIED.format(some_names(in_doubt))


def _uncompared(sharing: Sharing, varied: list[str]) -> list[str]:
    if not sharing.kept_of("parameter"):  # the two sides' statistics then describe the same values
        return sharing.kept_of("buffer")
    # A converter that permutes or scales its weights leaves no mark on a constant.
    constants = [
        name for name, (_, ours) in sharing.pairs.items() if ours.constant is not None and ours.is_saved
    ]
    return list(dict.fromkeys([*sharing.kept, *(name for name in constants if name not in varied)]))


def _compare_training(match: Match, candidate: Description, reference: Description) -> None:
    partners, sharing = match.partners, match.sharing
    paired = {partners.names[own] for own in reference.state or ()}.intersection(candidate.state or ())
    trained = {
        "candidate": set(candidate.trained),
        "reference": {partners.names[n] for n in reference.trained},
    }
    compared = paired.difference(partners.uncompared)
    for side, other in (("candidate", "reference"), ("reference", "candidate")):
        frozen = trained[other] - trained[side]
        if trained[side] - paired:  # it trains weights of its own, such as adapters, in their place
            compared -= frozen
        elif sharing:  # no gradient of these is compared, so none would be missed
            uncompared = {*partners.uncompared, *getattr(sharing, side).attributes}
            match.untrained.update(dict.fromkeys(sorted(frozen & uncompared), side))
    partners.compared = sorted(compared)
