"""The state and the calls that only one side has. The results show whether they matter."""

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.policy import is_exempt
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
    return found


def untracked_statistics(direct: Replay) -> Findings:
    """Running statistics that the reference updates, where the candidate has nothing that could hold them."""
    candidate = direct.recorded.summary
    if any(each.here and not each.is_parameter for each in candidate.loaded.unmatched):
        return Findings()
    found = Findings(replay=direct)
    for name in direct.reply.changed_statistics:
        if candidate.side.state is not None and name not in candidate.side.state:
            module, _, own_name = name.rpartition(".")
            finding = Finding(
                "mismatch", "missing", f"The reference updates `{name}`, and the candidate has none."
            )
            call = CallId(module, 0)
            found.judged.append(
                Judged.of_call(call, "state", own_name, "forward", finding, is_exempt(direct.tolerance, call))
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
