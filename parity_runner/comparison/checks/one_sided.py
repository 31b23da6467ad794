"""The state and the calls that only one side has. The results show whether they matter."""

from collections.abc import Iterator

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...wording import some_names
from ...worker.protocol.keys import CallId, Role, is_inside
from ...worker.protocol.records import Loaded
from ...worker.protocol.thresholds import MOST
from ..examine import Examination
from ..findings import Findings
from ..step import Step


def list_one_sided(step: Step) -> Iterator[Findings]:
    known, loaded = (
        list(step.bench.correspondence.kept),
        (step.candidate.summary.loaded, step.reference_loaded),
    )
    if step.by_value and step.by_value.weights:
        # A port's buffers have other names too, and show in its results.
        buffers = [each.name for side in loaded for each in side.unmatched if not each.is_parameter]
        known += [*step.by_value.weights, *buffers]
    yield _of_state(*loaded, known)
    yield _of_modules(step)


def _of_modules(step: Step) -> Findings:
    """Where most names pair up, their rows say more: they also list the reference's own modules."""
    by_value = step.by_value.report() if step.by_value else None
    if by_value and not step.candidate.is_torch:
        return by_value
    by_name = step.insides.paired.report() if step.insides.paired else _of_calls(step.by_reference)
    if not (by_value and by_value.judged):  # a bare function has no layers to list
        return by_name
    if sum(not item.finding.is_blind for item in by_name.judged) > MOST * len(by_name.judged):
        by_value.judged = by_name.judged
    return by_value


def _of_state(candidate: Loaded, reference: Loaded, kept: list[str]) -> Findings:
    found, names = Findings(), []
    for role, other, loaded in (("candidate", "reference", candidate), ("reference", "candidate", reference)):
        for each in (each for each in loaded.unmatched if each.name not in kept):
            module, _, name = each.name.rpartition(".")
            kind = "parameter" if each.is_parameter else "buffer"
            detail = f"Only the {role if each.here else other} has the {kind} `{each.name}`."
            found.judged.append(_unseen(CallId(module, 0), "state", name, detail))
            names.append(each.name)
    if names:
        found.notes.append(
            f"Only one side has {some_names(names)}. reference.model.rename maps names that differ."
        )
    return found


def check_untracked_statistics(step: Step) -> Iterator[Findings]:
    """Report running statistics that the reference updates, if the candidate has no buffer for them."""
    state, unmatched = step.candidate.description.state, step.candidate.summary.loaded.unmatched
    if any(each.here and not each.is_parameter for each in unmatched):
        return
    judged, updated = [], step.by_reference.reply.changed_statistics if unmatched else []
    for name in (name for name in updated if name not in state):
        detail = f"The reference updates `{name}`, and the candidate has none."
        judged.append(step.finding_of_weight(name, "forward", Finding("mismatch", "missing", detail)))
    yield Findings(judged, shown_in=step.by_reference)


def check_renamed_statistics(step: Step) -> Iterator[Findings]:
    """Report running statistics that the two sides keep under other names, and update in other ways."""
    paired, varied = step.insides.paired, step.bench.correspondence.varied_alone
    if paired and step.insides.widened:
        for name in [name for name in paired.reply.other_statistics if name not in varied][:1]:
            detail = (
                f"None of the candidate's running statistics has the new values of the reference's `{name}`."
            )
            finding = Finding("mismatch", "other_formula", detail)
            yield Findings([step.finding_of_weight(name, "forward", finding)], shown_in=step.by_reference)


def _of_calls(replay: Examination) -> Findings:
    found = Findings()
    if replay.candidate.runs.failures or replay.failure:  # a side that stopped early lacks calls anyway
        return found
    if stitched := replay.candidate.stitched:
        return found if stitched.in_float64 and stitched.in_float64.slip else _of_unplaced_calls(replay)
    for side, made in (("candidate", replay.reply.only_recorded), ("reference", replay.reply.only_replayed)):
        calls = [
            call for call in made if not any(is_inside(call.module, unit) for unit in replay.header.units)
        ]
        detail = f"Only the {side} makes this call, so it was judged with its caller."
        found.judged += [_unseen(call, "call", "", detail) for call in calls]
        if names := list(dict.fromkeys(call.module for call in calls)):
            found.notes.append(
                f"Only the {side} calls {some_names(names)}; each was judged as part of its caller."
            )
    return found


def _of_unplaced_calls(replay: Examination) -> Findings:
    calls = replay.reply.only_replayed
    detail = "Decoding has no tensors that join up to its own, so it was judged with its caller."
    names = some_names(list(dict.fromkeys(call.module for call in calls)))
    note = f"Decoding has no tensors that join up to those of {names}; each was judged as part of its caller."
    return Findings([_unseen(call, "call", "", detail) for call in calls], [note] if calls else [])


def _unseen(call: CallId, role: Role, name: str, detail: str) -> Judged:
    return Judged.of_call(call, role, name, "forward", Finding("inconclusive", "unseen", detail))
