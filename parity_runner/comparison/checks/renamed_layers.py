"""Placing the difference between two torch models by value, where their layers have other names."""

from collections.abc import Iterator
from dataclasses import replace

from ...candidates.live import Live
from ...judge.combine import Judged
from ...judge.formulas import OTHER_FORMULA, is_same
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...wording import some_names
from ...worker.protocol import probes, trace
from ...worker.protocol.keys import CallId, is_inside, module_of
from ...worker.protocol.ports import PairByValue
from ...worker.protocol.records import Runs
from ..explain.names import named_call
from ..findings import Findings
from ..inquiry import judge_formulas
from ..pairing.values import ValuePairs
from ..report.notes import on_small_differences
from ..step import Step

_UNRELATED = (
    "No weight or layer of the two sides pairs up, by name or by value, so other results say nothing. "
    "Load the same checkpoint into both."
)
_ONLY_DIFFERENCED = "has no partner, so the candidate's was held against finite differences."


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
    unchecked = pairs.reply.unchecked_gradients
    notes = [f"The gradient of {some_names(unchecked)} {_ONLY_DIFFERENCED}"] if unchecked else []
    judged = [
        *by_name.judged,
        *_inner(judged, by_name),
        *(_false_gradients(step, pairs) if unchecked else ()),
    ]
    return replace(by_name, judged=judged, notes=[*by_name.notes, *notes], lead_note=note)


def _false_gradients(step: Step, pairs: ValuePairs) -> Iterator[Judged]:
    """The forward passes agree, so a weight in another form, such as 1 + g, needs only a true gradient."""
    calls, recording = step.layers.calls, step.candidate.recording(trace.LAYERS)
    of_each_kind: dict[tuple[str | None, str], CallId] = {}
    for name in (
        row.ours for row in pairs.reply.rows if row.kind == "weight" and row.ours and not row.theirs
    ):
        owner = CallId(module_of(name), 0)
        if owner in calls and not is_exempt(step.job.tolerance, owner):
            of_each_kind.setdefault((calls[owner].kind, name.rpartition(".")[2]), owner)
    for call in dict.fromkeys(of_each_kind.values()):
        checks = pairs.replay.reference.ask(probes.DERIVATIVES_OF_CALL.of(recording, call)) or ()
        if any(check.found.answer == "wrong" for check in checks):
            detail = (
                f"The gradients of {named_call(calls, call)} disagree with finite differences, and its "
                "weights pair with none of the reference's. If that is meant, name it in tolerance.exempt."
            )
            yield gap("backward", "unpaired", detail)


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
