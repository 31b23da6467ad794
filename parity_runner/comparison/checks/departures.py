"""Which side is wrong, once a fault has been found. The answer is the report's `departs` column."""

from ...judge.combine import Judged
from ...worker.protocol import probes, trace
from ...worker.protocol.kernel_checks import KERNEL_ROLES
from ..examine import Examination
from ..step import Step
from .formulas import FORMULA_ROLES


def ask_who_departs(step: Step) -> None:
    result, culprit = step.result, step.result.outcome.culprit
    is_open = step.job.tolerance.policy == "calibrated" and step.candidate.is_torch and not result.departs
    if is_open and culprit and culprit.is_fault and culprit.role not in KERNEL_ROLES:
        result.departs = _who_departs(step, culprit)


def _who_departs(step: Step, culprit: Judged) -> str | None:
    """The side that disagrees with its own float64 or with finite differences, or "both" or "neither"."""
    decisive = step.examined[-1]
    if culprit.role in ("state", "call") or (culprit.observation and culprit.observation.is_by_value):
        return "neither"
    if culprit.role in FORMULA_ROLES and step.of_formulas:
        return _whose_formula_is_wrong(step, step.of_formulas, culprit)
    is_same_code = not step.bench.insides_may_differ and not step.result.releases_differ
    if culprit.role == "derivative":
        if step.of_derivatives is step.by_reference.reference:
            return "both" if is_same_code else "reference"
        return "candidate" if step.job.reference.model else "both"
    if step.insides.is_judged_by_own_model:
        return "candidate"
    if culprit.run or culprit.role == "masks":  # the candidate disagrees with its own other runs
        return "candidate"
    if is_same_code:
        return "candidate" if decisive.reference.description.is_arbiter else None
    own = decisive.by(step.bench.widened()) if step.candidate.is_rebuildable else None
    if own is None or own.failure:
        return None
    is_own_fault = any(item.owner == culprit.owner for item in own.faults)
    return "candidate" if is_own_fault else _whose_formula_is_wrong(step, decisive, culprit)


def _whose_formula_is_wrong(step: Step, examined: Examination, culprit: Judged) -> str:
    """When two formulas differ, test each by finite differences. Only a backward one can fail that."""
    if culprit.phase == "forward" or culprit.key.is_result:
        return "neither"
    sides = (
        (step.bench.widened(), step.candidate.recording(trace.LAYERS)),
        (examined.reference, examined.recording),
    )
    ours, theirs = (
        any(
            check.found.answer == "wrong"
            for check in side.ask(probes.DERIVATIVES_OF_CALL.of(recording, culprit.owner)) or ()
        )
        for side, recording in sides
    )
    return "both" if ours and theirs else "candidate" if ours else "reference" if theirs else "neither"
