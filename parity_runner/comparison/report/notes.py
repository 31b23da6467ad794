"""What the user should know of how a comparison was made, and of what it left out."""

from collections.abc import Sequence
from typing import Any

from ...config.schema import Job
from ...judge.combine import Judged
from ...wording import some_names
from ...worker.protocol import trace
from ...worker.protocol.keys import PACKS_SEQUENCES
from ..checks.replay import Replay
from ..sides.recorded_side import RecordedSide

_COARSE = 0.02


def on_strict_determinism(candidate: RecordedSide, strict: dict[str, Any]) -> str:
    if candidate.facts["setup"]["determinism"] == strict:
        return "It varies although determinism is strict."
    varies = candidate.ask("varies_with", determinism=strict)
    varies = candidate.answers.setdefault("varies_when_strict", varies)
    if varies is None:
        return "Whether determinism=strict removes the variation was not tried."
    return f"determinism=strict {'does not remove' if varies else 'removes'} the variation."


def on_conditions(job: Job, candidate: RecordedSide, layers: Replay, judged: Sequence[Judged]) -> list[str]:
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
        and item.observation.precision.is_narrow
        and item.observation.statistics.get("rms", 0) > _COARSE
    ]
    worst = max((item.observation.statistics["rms"] for item in coarse), default=0.0)
    possible = [
        (
            coarse,
            f"Long sums lose up to {worst:.0%} to rounding in "
            f"{some_names(list(dict.fromkeys(item.observation.owner.module for item in coarse)))}.",
        ),
        (allowed, f"{' and '.join(allowed)} is on, so the layers that use it were judged at that precision."),
        (exempt, f"Exempt, and failing: {some_names(exempt)}."),
        (
            any(PACKS_SEQUENCES in call.get("ops", ()) for call in layers.calls.values()),
            "TransformerEncoder gives zeros for padded positions in inference, so those were left out.",
        ),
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
            job.execution == "eager"
            and not by_layer
            and (trace.WHOLE in facts["recordings"] or (facts.get("strays") and not facts["distinct"])),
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
    return [note for applies, note in possible if applies] + facts.get("adaptations", []) + candidate.notes
