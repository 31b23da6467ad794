"""What the summary says of a job's steps as a whole, and of their drift."""

import math
from collections.abc import Sequence

from ...verdicts import PASSES
from ...wording import first_few, number
from ..history import History, StepRow
from ..result import Drift

_APART = 0.01  # share of the mean loss so far at which a plot shows two curves
_FAR_AHEAD = 10  # a distance this many times the twins' gets a sentence of reassurance


def with_steps(reason: str, history: History, steps: int) -> str:
    """Add the step's number and the drift to `reason`, the summary of the decisive step."""
    result = history.decisive
    verdict = result.outcome.verdict
    if steps == 1 or (verdict == "error" and result.step == 1):
        return f"Step {result.step:,}. {reason}" if result.step > 1 else reason
    if verdict not in PASSES:
        return f"Step {result.step:,} of {steps:,}. {reason}"
    opening = f"Every one of {steps:,} steps is right."
    if unseen := [step.step for step in history.steps if step.verdict not in PASSES]:
        opening = (
            f"None of {steps:,} steps is wrong, though too little could be seen in {len(unseen):,} of them, "
            f"first in step {unseen[0]:,}."
        )
    chance = None if unseen else gap_by_chance(history.steps[-1].drift)
    return " ".join(filter(None, [opening, reason, _drift(history.steps), chance]))


def gap_by_chance(last: Drift) -> str | None:
    """A sentence for a passing run that drifted far more than its twins. One flipped decision can do that."""
    own, twins = last.weight_distance, last.twin_distance
    if own is None or twins is None or not math.inf > own > _FAR_AHEAD * twins:
        return None
    return (
        "Such a gap can open by chance: it takes one decision, such as a ReLU's, that flips in one run alone."
    )


def notes_on_steps(history: History) -> list[str]:
    decisive, steps = history.decisive, history.steps
    if decisive.outcome.verdict in PASSES:
        return history.notes
    others = [
        f"{s.step:,} ({s.verdict})" for s in steps if s.step != decisive.step and s.verdict not in PASSES
    ]
    listed = f"Other steps that do not pass: {', '.join(first_few(others, 3))}." if others else None
    return [*filter(None, [listed, _drift(steps)]), *history.notes]


def _drift(steps: Sequence[StepRow]) -> str | None:
    measured = [step for step in steps if step.drift.weight_distance is not None]
    if not measured:
        return None
    last = measured[-1].drift
    if spoilt := next((s.step for s in measured if not math.isfinite(s.drift.weight_distance or 0)), None):
        return f"Trained freely, the weights are no longer finite at step {spoilt:,}."
    parting = _first_apart(measured, [[step.candidate_loss] for step in measured])
    twins_parting = _first_apart(measured, [step.drift.twin_losses for step in measured])
    if parting and twins_parting:
        return (
            f"Trained freely, the loss curves part at step {parting:,}, as those of twins that differ "
            f"only by round-off do at step {twins_parting:,}."
        )
    curves = f"part at step {parting:,}" if parting else "stay together"
    sentence = (
        f"Trained freely, the loss curves {curves}, and the weights end {number(last.weight_distance)} apart."
    )
    if last.twin_distance is None:
        return sentence
    kept = "keep their curves together, and " if parting else ""
    return f"{sentence} Twins that differ only by round-off {kept}end {number(last.twin_distance)} apart."


def _first_apart(steps: Sequence[StepRow], losses: Sequence[Sequence[float | None]]) -> int | None:
    """The first step at which one of its `losses` is visibly off the reference's."""
    total = 0.0
    for count, (step, others) in enumerate(zip(steps, losses, strict=True), 1):
        own = step.drift.reference_loss
        if own is None or not math.isfinite(own):
            return None
        total += abs(own)
        if any(loss is not None and not abs(loss - own) <= _APART * total / count for loss in others):
            return step.step
    return None
