"""Where a step's NaNs or infinities start, and whether float64 has them too."""

import math
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.updates import UPDATE
from ...worker.protocol.keys import LOSS, ROOT, CallId, Phase, module_of
from ..explain.names import named_call
from ..findings import Findings
from ..result import Result

_AFTERMATH = Finding("inconclusive", "unseen", "Not compared. It comes after a NaN that both sides have.")


def explain_non_finite(result: Result, spoilt_weight: str | None) -> bool:
    """Say where the NaNs or infinities start, and return whether the replayed step has any.

    `spoilt_weight` names a weight that already had one before the step.
    """
    start = _start_in(result)
    if start is None:
        return False
    if _is_one_sided(start):
        result.conclusion = (
            "float64 does not have it, so it is a kernel's fault."
            if start.finding.verdict == "mismatch"
            else "float64 does not have it: the formula is right, and the dtype cannot hold its values."
        )
        return True
    # Kernels spread a NaN in different ways, and none is at fault for that.
    spread = filter(_is_one_sided, result.judged)
    result.take(Findings(revised={item: replace(item, finding=_AFTERMATH) for item in spread}))
    _blame(result, start.owner, start.phase, _finding_of_shared(result, start, spoilt_weight))
    return True


def explain_unrepeated(result: Result, spoilt_gradient: str | None, is_distributed: bool) -> None:
    """Report a NaN or infinity that the user's loop had, and our copy of the step did not.

    It was in the gradient of the parameter `spoilt_gradient`, or in the loss if that is None.
    """
    if spoilt_gradient is None:
        _blame(result, CallId(ROOT, 0), "forward", Finding("inconclusive", "outside", _IN_THE_LOSS))
        return
    others = "another rank, " if is_distributed else ""
    detail = (
        f"The gradient of `{spoilt_gradient}` has a NaN or an infinity, and not when the call is made again. "
        f"It comes from {others}code outside the model, or a fault that does not repeat."
    )
    owner = CallId(module_of(spoilt_gradient), 0)
    _blame(result, owner, "backward", Finding("inconclusive", "outside", detail))


_IN_THE_LOSS = (
    "A NaN or an infinity starts in the loss, from finite outputs. To have the loss tried in float64, "
    "name this step in at_steps."
)


def _is_one_sided(item: Judged) -> bool:
    found = item.observation and item.observation.measured
    return bool(found and found.has_one_sided_extremes and not item.finding.is_blind)


def _start_in(result: Result) -> Judged | None:
    """The tensor where the trouble starts. An infinity that vanishes again, as a mask's does, is skipped."""
    first_infinite = None
    for item in result.judged:
        found = item.observation and item.observation.measured
        if not found:
            continue
        if _is_one_sided(item):
            return item
        if found.shared_nan:
            return first_infinite or item
        if found.shared_infinite:
            first_infinite = first_infinite or item
        elif item.phase == "forward" and item.key.role == "output" and not item.key.is_result:
            first_infinite = None
    return first_infinite


def _finding_of_shared(result: Result, start: Judged, spoilt_weight: str | None) -> Finding:
    if spoilt_weight:
        return Finding(
            "inconclusive", "shared_nan", f"`{spoilt_weight}` had a NaN or an infinity before this step."
        )
    if start.observation and start.observation.is_given:
        return Finding("inconclusive", "shared_nan", "The batch has a NaN or an infinity.")
    if start.owner.module == LOSS:
        return Finding("inconclusive", "outside", _IN_THE_LOSS)
    name = named_call(result.calls, start.owner)
    place = f"the update of {name}" if start.phase == UPDATE else f"the {start.phase} pass of {name}"
    opening = f"A NaN or an infinity starts in {place}."
    if start.phase != UPDATE and _is_finite_in_float64(result):
        detail = (
            f"{opening} float64 has it only from the values that earlier layers rounded, and not on its own."
        )
        return Finding("precision_loss", "unstable", detail)
    whose = "optimizer" if start.phase == UPDATE else "model"
    return Finding(
        "inconclusive", "shared_nan", f"{opening} float64 has it too, so it is the {whose}'s own mathematics."
    )


def _is_finite_in_float64(result: Result) -> bool:
    """Whether the unanchored reference stays finite in the first kind of result that is not finite."""
    rows = [row for row in result.end_to_end.rows if row.key.role != "loss"]
    role = next((row.key.role for row in rows if row.is_spoilt_in_both or math.isinf(row.max_abs)), None)
    return role is not None and not any(row.is_spoilt_in_both for row in rows if row.key.role == role)


def _blame(result: Result, owner: CallId, phase: Phase, finding: Finding) -> None:
    result.take(Findings([Judged.of_call(owner, "gap", "non_finite", phase, finding)], goes_first=True))
    result.notes = [note for note in result.notes if not note.startswith("Both sides have NaNs")]
