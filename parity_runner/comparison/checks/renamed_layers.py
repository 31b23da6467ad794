"""Placing the difference between two torch models by value, where their layers have other names."""

from dataclasses import replace

from ...candidates.live import Live
from ...judge.combine import Judged
from ...judge.formulas import OTHER_FORMULA, is_same
from ...judge.gaps import gap
from ...worker.protocol.keys import is_inside
from ...worker.protocol.ports import PairByValue
from ...worker.protocol.records import Runs
from ..findings import Findings
from ..inquiry import judge_formulas
from ..pairing.values import ValuePairs
from ..report.notes import on_small_differences
from ..step import Step
from .other_forms import without_other_forms

_UNRELATED = (
    "No weight or layer of the two sides pairs up, by name or by value, so other results say nothing. "
    "Load the same checkpoint into both."
)


def placed_by_value(step: Step, by_name: Findings) -> Findings:
    """For a torch port whose names fail: its model in float64 finds its tensors among the reference's."""
    pairs = _paired_by_value(step)
    if pairs is None or step.insides.paired is None:
        return by_name
    step.by_value = pairs
    first = next((item for item in by_name.judged if item.is_fault), None)
    if first and not (pairs.has_pairs or step.bench.correspondence.has_pairs):
        return Findings([gap("forward", "other_weights", _UNRELATED)], goes_first=True)
    if (
        step.insides.passes_directly
        and not by_name.judged
        and not is_same(step.insides.paired.reply.distance)
    ):
        return by_name  # the candidate itself agrees, so only its float64 form is wrong
    judged = [replace(item, role="formula") for item in judge_formulas(pairs.replay)]
    judged = without_other_forms(step, judged)
    broken = pairs.at_the_break(judged)
    judged = [*broken.judged, *(broken.revised.get(item) or item for item in judged)]
    faults = [item for item in judged if item.is_fault]
    if faults and (first is None or _is_finer(faults[0], first)):
        return Findings(judged, culprits={item: pairs.culprit_of(item) for item in faults})
    differing = [
        i for i in judged if i.finding.cause == OTHER_FORMULA and i.phase == "forward" and not i.is_fault
    ]
    largest = sorted(differing, key=lambda item: item.finding.error or 0.0)[-1:]
    note = on_small_differences(pairs.replay, largest) if largest else by_name.lead_note
    if first or faults:
        return by_name if faults else replace(by_name, lead_note=note)
    return replace(by_name, judged=[*by_name.judged, *_inner(judged, by_name)], lead_note=note)


def _is_finer(by_value: Judged, by_name: Judged) -> bool:
    """At the same place, the names' finding stands: it has a pattern, and perhaps a reproducer."""
    if by_value.observation and by_value.observation.problem:  # its words have the sides the other way round
        return False
    if by_value.phase != by_name.phase:  # a slight difference may show by name only in the gradients
        return by_value.phase == "forward"
    # By name, a wrong gradient may show only in the weights before it.
    is_earlier = by_value.role == "call" and by_name.key.differentiated.role == "parameter"
    return is_earlier or is_inside(by_value.owner.module, by_name.owner.module)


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
