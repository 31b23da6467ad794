"""The state and the calls that only one side has. The results show whether they matter."""

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...wording import some_names
from ...worker.protocol.keys import CallId, is_inside
from ...worker.protocol.records import Loaded, Partners
from .findings import Findings
from .replay import Replay


def one_sided_state(candidate: Loaded, reference: Loaded, partners: Partners | None) -> Findings:
    found, names, partners = Findings(), [], partners or Partners({}, {}, [])
    for role, other, loaded in (("candidate", "reference", candidate), ("reference", "candidate", reference)):
        for each in (each for each in loaded.unmatched if each.name not in partners.kept):
            module, _, name = each.name.rpartition(".")
            kind = "parameter" if each.is_parameter else "buffer"
            detail = f"Only the {role if each.here else other} has the {kind} `{each.name}`."
            found.judged.append(_unseen(CallId(module, 0), "state", name, detail))
            names.append(each.name)
    if names:
        found.notes.append(
            f"Only one side has {some_names(names)}. reference.model.rename maps names that differ."
        )
    if partners.constants:
        found.notes.append(f"Each side kept its own values in the buffers {some_names(partners.constants)}.")
    if partners.replaced:
        found.lead_note = (
            f"The candidate's buffers {some_names(partners.replaced)} got the reference's values. "
            "If they are constants, build both models with the same weights to check them."
        )
    if partners.derived:
        found.notes.append(
            f"One side's {some_names(partners.derived)} seem computed from the other's, "
            "so each side kept its own, and no weight was varied or calibrated."
        )
    return found


def one_sided_calls(replay: Replay) -> Findings:
    found = Findings()
    if replay.recorded.runs.failures or replay.failure:  # a side that stopped early lacks calls anyway
        return found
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


def _unseen(call: CallId, role: str, name: str, detail: str) -> Judged:
    return Judged.of_call(call, role, name, "forward", Finding("inconclusive", "unseen", detail))
