"""What the user should know of how a comparison was made, and of what it left out."""

from collections.abc import Sequence
from typing import Any

from ..config.schema import Job
from ..judge.combine import Judged
from ..judge.evidence import Finding
from ..worker import trace
from ..worker.errors import SetupError
from ..worker.keys import CallId, is_inside
from .audit import Audit
from .examined import Examined
from .extras import stand_in
from .result import Result
from .sides import Side

_COARSE = 0.02


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3]) + (
        f" and {len(names) - 3} more" if len(names) > 3 else ""
    )


def releases_differ(environments: dict[str, dict[str, Any]]) -> bool:
    ours, theirs = environments["candidate"], environments["reference"]
    return any(
        ours.get(name) != theirs.get(name)
        for name in ("torch", "torchvision")
        if name in ours and name in theirs
    )


def refuse_another_model(candidate: Examined, reference: Side, loaded: dict[str, Any]) -> None:
    names = [found["name"] for found in loaded["unmatched"] if found["is_parameter"]]
    if names:
        raise SetupError(
            f"The trace is of another model: only one of the two has the parameters {_some(names)}."
        )


def one_sided(
    result: Result, candidate: Examined, reference_loaded: dict[str, Any], audit: Audit
) -> list[Judged]:
    """Report the state and the calls that only one side has. Unshared weights leave the verdict open."""
    judged = []
    for role, other, found in (
        ("candidate", "reference", candidate.facts["unmatched"]),
        ("reference", "candidate", reference_loaded["unmatched"]),
    ):
        for each in found:
            side = role if each["here"] else other
            module, _, name = each["name"].rpartition(".")
            kind = "parameter" if each["is_parameter"] else "buffer"
            detail = f"Only the {side} has the {kind} `{each['name']}`."
            finding = Finding("inconclusive", "one_sided" if each["is_parameter"] else "unseen", detail)
            judged.append(stand_in(CallId(module, 0), "state", name, "forward", finding))
    if judged:
        names = [
            f"{item.observation.owner.module}.{item.observation.key.name}".lstrip(".") for item in judged
        ]
        result.notes.append(
            f"Only one side has {_some(names)}. reference.model.rename maps names that differ."
        )
    units = audit.reply["facts"].get("units", ())
    for side, calls in (
        ("candidate", audit.reply["only_recorded"]),
        ("reference", audit.reply["only_replayed"]),
    ):
        calls = [CallId(*call) for call in calls if not any(is_inside(call[0], unit) for unit in units)]
        if calls and not candidate.facts["failures"] and not audit.failure:
            finding = Finding(
                "inconclusive",
                "unseen",
                f"Only the {side} makes this call, so it was judged with its caller.",
            )
            judged += [stand_in(call, "call", "", "forward", finding) for call in calls]
            names = list(dict.fromkeys(call.module for call in calls))
            result.notes.append(
                f"Only the {side} calls {_some(names)}; each was judged as part of its caller."
            )
    return judged


def on_strict_determinism(candidate: Examined, strict: dict[str, Any]) -> str:
    if candidate.facts["setup"]["determinism"] == strict:
        return "It varies although determinism is strict."
    varies = candidate.ask("varies_with", determinism=strict)
    varies = candidate.answers.setdefault("varies_when_strict", varies)
    if varies is None:
        return "Whether determinism=strict removes the variation was not tried."
    return f"determinism=strict {'does not remove' if varies else 'removes'} the variation."


def on_conditions(job: Job, candidate: Examined, layers: Audit, judged: Sequence[Judged]) -> list[str]:
    facts, reference = candidate.facts, layers.reference.description
    allowed = sorted({item.observation.precision.allowed or "" for item in judged} - {""})
    exempt = sorted(
        {
            i.observation.owner.module
            for i in judged
            if i.exempt and i.finding.verdict in ("mismatch", "precision_loss")
        }
    )
    by_layer = facts["failures"].get(trace.LAYERS)
    untried = any(None in item.observation.experiments.get("nudged", ()) for item in judged)
    coarse = [
        item
        for item in judged
        if item.finding.cause == "summation_order"
        and item.role is None
        and item.observation.statistics.get("rms", 0) > _COARSE
    ]
    worst = max((item.observation.statistics["rms"] for item in coarse), default=0.0)
    possible = [
        (
            coarse,
            f"Long sums lose up to {worst:.0%} to rounding in "
            f"{_some(list(dict.fromkeys(item.observation.owner.module for item in coarse)))}.",
        ),
        (allowed, f"{' and '.join(allowed)} is on, so the layers that use it were judged at that precision."),
        (exempt, f"Exempt, and failing: {_some(exempt)}."),
        (
            facts["dropouts_off"],
            f"Dropout was switched off in {facts['dropouts_off']} places: its draws cannot be shared.",
        ),
        (
            not (facts["can_watch_ops"] and reference["can_watch_ops"]),
            "A release before torch 2.1 cannot be watched op by op, so no op is named in it, and decisions "
            "and casts inside a module are not followed.",
        ),
        (
            by_layer and not facts["failures"].get("lost") and len(facts["failures"]) == 1,
            "The model runs, but not under observation, so it was mostly judged whole. "
            f"{(by_layer or {}).get('error')}",
        ),
        (
            trace.WHOLE in facts["recordings"] and job.execution == "eager" and not by_layer,
            "Unobserved, the model gives other bits, so it was also judged whole.",
        ),
        (
            job.execution != "eager",
            f"execution={job.execution} was judged layer by layer, and as one whole program.",
        ),
        (
            not facts["input_gradients"] and not facts["failures"],
            "The model cannot give gradients for its inputs, so none were compared.",
        ),
        (
            job.backward
            and not facts["failures"]
            and not any(i.observation.phase == "backward" for i in judged),
            "No output has a gradient.",
        ),
        (
            untried and not candidate.side,
            "The trace lacks some experiments that need the live candidate; they were not done.",
        ),
    ]
    return [note for applies, note in possible if applies] + candidate.notes
