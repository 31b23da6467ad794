"""Findings and notes on how the two sides' weights differed as they were built."""

import math
from collections.abc import Iterator, Sequence

from ...judge.evidence import Finding
from ...judge.weights import Relation
from ...verdicts import FAULTS
from ...wording import first_few, number, some_names
from ...worker.protocol import probes
from ...worker.protocol.keys import CallId, is_within, module_of
from ..findings import Findings
from ..pairing.weights import Sharing
from ..step import Step

_MOST_DESCRIBED = 3
_HOW = {
    Relation.LAST_DIGITS: "differs in its last digits",
    Relation.ROUNDED: "is rounded on one side",
    Relation.SCALED: "is the reference's scaled by {}",
    Relation.SHIFTED: "is the reference's shifted by {}",
    Relation.TRANSPOSED: "is the reference's transposed",
    Relation.REORDERED: "has the reference's values in another order",
    Relation.EDITED: "differs in some of its elements",
    Relation.CLOSE: "differs by {} of its size",
    Relation.CORRELATED: "differs by {} of its size",
    Relation.OTHER_CONSTANT: "has other values",
}


def check_weights(step: Step) -> Iterator[Findings]:
    paired, found = step.bench.correspondence, Findings(shown_in=step.layers)
    if kept := paired.kept:
        found.notes.append(f"Each side kept its own values in {some_names(kept)}, as they differ.")
    if paired.replaced:
        found.notes.append(f"The candidate took the reference's values for {some_names(paired.replaced)}.")
    for name, side in paired.untrained.items() if step.job.backward else ():
        other = "reference" if side == "candidate" else "candidate"
        finding = Finding("mismatch", "missing", f"The {other} trains `{name}`, and the {side} does not.")
        found.judged.append(step.finding_of_weight(name, "backward", finding))
    yield found


def check_idle_weights(step: Step) -> Iterator[Findings]:
    """Report unpaired weights that get no gradient, if the reference trains its own unpaired ones."""
    direct, sharing = step.by_reference, step.bench.correspondence.sharing
    if not (sharing and step.job.backward):
        return
    sizes = {n: math.prod(each.shape) for n, each in sharing.one_sided.items() if each.kind == "parameter"}
    theirs, ours = (
        [name for name in sizes if name in side.tensors] for side in (sharing.candidate, sharing.reference)
    )
    idle = [name for name in theirs if name not in direct.reply.recorded_gradients]
    trained = direct.reference.ask(probes.OWN_GRADIENTS.of(direct.recording)) if idle and ours else None
    if trained is None:
        return
    lacking = sum(sizes[n] for n in ours if n in trained) - sum(sizes[n] for n in theirs if n not in idle)
    if lacking <= 0 or sum(sizes[n] for n in theirs) != sum(sizes[n] for n in ours):
        return
    detail = f"No gradient reaches {some_names(idle)}, and the reference trains as many values."
    finding = Finding("mismatch", "missing", detail)
    yield Findings([step.finding_of_weight(idle[0], "backward", finding)], shown_in=direct)


def explain_by_weights(step: Step) -> None:
    """End a fault's summary with how the weights differ, unless the candidate computes badly anyway."""
    result, outcome, paired = step.result, step.result.outcome, step.bench.correspondence
    if paired.sharing and outcome.verdict in FAULTS and outcome.culprit and result.departs != "candidate":
        result.conclusion = _how_weights_differ(paired.sharing, paired.varied_alone, outcome.culprit.owner)


def _how_weights_differ(sharing: Sharing, varied_alone: Sequence[str], culprit: CallId) -> str:
    """Describe the differing weights in a sentence or two, starting with the culprit's own."""

    def is_elsewhere(name: str) -> bool:
        return not is_within(module_of(name), culprit.module)

    clauses = [f"`{name}` {_how(sharing, name)}" for name in sorted(sharing.kept, key=is_elsewhere)]
    opening = (
        "Elsewhere, the weights differ" if all(map(is_elsewhere, sharing.kept)) else "The weights differ"
    )
    sentences = [f"{opening}: {'; '.join(first_few(clauses, _MOST_DESCRIBED))}."] if clauses else []
    if lone := [name for name in varied_alone if not is_elsewhere(name)]:
        sentences.append(
            f"Only one side has {some_names(lone)}, which was varied to see whether the other follows."
        )
    return " ".join(sentences)


def _how(sharing: Sharing, name: str) -> str:
    (theirs, ours), (relation, figure) = sharing.pairs[name], sharing.differences[name]
    if relation == Relation.CLOSE and ours.kind == "parameter":
        return f"differs by {number(figure)} of its size, as after a few updates"
    if relation != Relation.UNRELATED:
        return _HOW[relation].format(number(figure))
    for other, each in sharing.reference.tensors.items():
        if each.digest == theirs.digest and theirs.constant is None:
            return f"has the values of the reference's `{other}`"
    for side, weight in (("candidate", theirs), ("reference", ours)):
        if weight.is_drawn or weight.constant is not None:
            return f"still has its initial values in the {side}, as if it was never loaded"
    return "is unrelated to the reference's, as if it was never loaded"
