"""A port whose tensors are paired by value: what that leaves unchecked, and where a fault lies."""

from collections.abc import Iterator
from dataclasses import replace

from ...candidates.live import Live
from ...judge.combine import Judged
from ...judge.gaps import gap
from ...judge.policy import is_exempt, matches
from ...verdicts import FAULTS
from ...wording import some_names
from ...worker.protocol.keys import is_within
from ...worker.protocol.ports import PairByValue
from ...worker.protocol.records import Runs
from ..explain.names import named_call
from ..findings import Findings
from ..inquiry import judge_formulas
from ..pairing.values import ValuePairs
from ..step import Step

_UNRELATED = "Nothing in the two sides pairs up, by name or by value, so other results say nothing. {}"
_SAME_WEIGHTS = "Load the same checkpoint into both."
_SAME_BATCH = (
    "The port must have the reference's weights, and get its batch, which save_batch=FILE.npz writes."
)


def check_foreign_port(step: Step) -> Iterator[Findings]:
    """For a candidate that is only values. Those that pair have been judged as its layers."""
    if step.candidate.by_value is None:
        return
    pairs = step.by_value = ValuePairs(step.candidate.by_value, step.layers)
    step.result.dtype = step.candidate.description.dtype
    if not pairs.has_pairs:
        faults = dict.fromkeys(item for item in step.judged if item.is_fault)
        yield Findings(
            [gap("forward", "unpaired", _UNRELATED.format(_SAME_BATCH))], revised=faults, goes_first=True
        )
        return
    yield pairs.at_the_break(step.judged)
    yield _unchecked(step, pairs)


def _unchecked(step: Step, pairs: ValuePairs) -> Findings:
    reply, tolerance, found = pairs.reply, step.job.tolerance, Findings()

    def is_named(name: str) -> bool:
        return any(matches(name, pattern) for pattern in tolerance.exempt)

    for name, maker in reply.lacking.items():
        if name in reply.needed and not (is_named(name) or is_exempt(tolerance, maker)):
            detail = f"Nothing in the candidate comes near the reference's output `{name}`: it is left out, or far off."
            if reply.first_break:
                place = named_call(pairs.replay.calls, reply.first_break.charged_to)
                detail += f" The first tensor that pairs with nothing is in {place}."
            found.judged.append(gap("forward", "unpaired", detail))
        else:
            found.notes.append(f"The candidate does not give the reference's output `{name}`.")
    outputs, gradients = (
        [name for name in names if not is_named(name)]
        for names in (reply.unchecked_outputs, reply.unchecked_gradients)
    )
    if outputs:
        detail = (
            f"The candidate also gives {some_names(outputs)}, which nothing in the reference comes near. "
            "To leave such an output out, name it in tolerance.exempt."
        )
        found.judged.append(gap("forward", "unpaired", detail))
    if gradients:
        detail = (
            f"The gradient of {some_names(gradients)} pairs with none of the reference's, so it was not checked. "
            "Name it in tolerance.exempt, or set backward=false."
        )
        found.judged.append(gap("backward", "unpaired", detail))
    return found


def placed_by_value(step: Step, by_name: Findings) -> Findings:
    """For a torch port whose names fail: its model in float64 finds its tensors among the reference's."""
    pairs = _paired_by_value(step)
    if pairs is None:
        return by_name
    step.by_value = pairs
    first = next((item for item in by_name.judged if item.is_fault), None)
    if first and not (pairs.has_pairs or step.bench.correspondence.has_pairs):
        return Findings([gap("forward", "other_weights", _UNRELATED.format(_SAME_WEIGHTS))], goes_first=True)
    judged = [replace(item, role="formula") for item in judge_formulas(pairs.replay)]
    broken = pairs.at_the_break(judged)
    faults = [item for item in (*broken.judged, *judged) if item.is_fault]
    if not faults:
        return by_name if first else replace(by_name, judged=[*by_name.judged, *_inner(judged, by_name)])
    if first and not (
        first.phase == faults[0].phase and is_within(faults[0].owner.module, first.owner.module)
    ):
        return by_name
    return Findings([*broken.judged, *judged], culprits={item: pairs.culprit_of(item) for item in faults})


def _inner(judged: list[Judged], by_name: Findings) -> list[Judged]:
    """The findings on tensors that the names did not reach. One that decides nothing stays out."""
    known = {item.key for item in by_name.judged}
    return [item for item in judged if item.key not in known and item.finding.verdict != "inconclusive"]


def _paired_by_value(step: Step) -> ValuePairs | None:
    paired, widened, direct = step.insides.paired, step.insides.widened, step.insides.direct
    if paired is None or widened is None or paired.weights is None:
        return None
    folder = step.bench.scratch / "by_value"
    request = PairByValue(
        direct.recording,
        values=paired.own,
        weights=paired.weights,
        dtype="float64" if step.job.dtype == "float64" else "float32",
        folder=str(folder / "own"),
        into=str(folder / "paired"),
    )
    reply = widened.ask(request)
    if reply.failure:
        return None
    candidate = direct.candidate.summary
    recorded = Live.of(direct.reference, step.job, step.bench.scratch)
    recorded.stored = candidate._replace(runs=Runs(candidate.runs.input_gradients))
    recording = direct.recording._replace(folder=request.into)
    replay = replace(
        direct,
        candidate=recorded,
        reference=widened,
        recording=recording,
        keep_in=None,
        judged_as=candidate.side,
    )
    return None if replay.failure else ValuePairs(reply, replay, is_candidates=True)


def explain_by_pairs(step: Step) -> None:
    """Fill the table of pairs, and end a fault's summary with the other side's name for its tensor."""
    pairs, result, culprit = step.by_value, step.result, step.result.outcome.culprit
    result.pairs = pairs.table() if pairs else step.bench.correspondence.output_rows
    if pairs and culprit and culprit.finding.verdict in FAULTS:
        result.conclusion = f"{pairs.about(culprit)} {result.conclusion}".strip()
