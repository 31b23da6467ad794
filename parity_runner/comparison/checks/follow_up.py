"""Answering what the user would ask next: which side is off, and under which conditions."""

from collections.abc import Iterator

from ...judge.combine import Judged
from ...verdicts import FAULTS
from ...worker.protocol import probes, trace
from ...worker.protocol.kernel_checks import KERNEL_ROLES
from ...worker.protocol.messages import ListWarnings
from ..examine import Examination
from ..findings import Findings
from ..report import notes
from ..report.patterns import on_unused_patterns
from ..step import Step
from .weights import how_weights_differ

_OF_FORMULAS = ("formula", "draw", "state")  # roles that no way of running the candidate would change


def ask_who_departs(step: Step) -> None:
    result, culprit = step.result, step.result.outcome.culprit
    is_open = step.job.tolerance.policy == "calibrated" and not result.departs
    if is_open and culprit and culprit.is_fault and culprit.role not in KERNEL_ROLES:
        result.departs = _who_departs(step, culprit)


def _who_departs(step: Step, culprit: Judged) -> str | None:
    """Which side is at odds with its own float64, or with finite differences."""
    decisive = step.examined[-1]
    if culprit.role == "state":
        return "neither"
    if culprit.role in _OF_FORMULAS and step.of_formulas:
        return _whose_formula_is_wrong(step, step.of_formulas, culprit)
    if step.insides.is_judged_by_own_model:
        return "both" if culprit.role == "derivative" and not step.job.reference.model else "candidate"
    is_same_code = not step.bench.insides_may_differ and not step.result.releases_differ
    if culprit.role == "derivative":
        return "both" if is_same_code else "reference"
    if culprit.run or culprit.role == "masks":  # it is at odds with itself
        return "candidate"
    if is_same_code:
        return "candidate" if decisive.reference.description.is_arbiter else None
    own = decisive.by(step.bench.widened()) if step.candidate.is_rebuildable else None
    if own is None or own.failure:
        return None
    is_own_fault = any(item.owner == culprit.owner for item in own.faults)
    return "candidate" if is_own_fault else _whose_formula_is_wrong(step, decisive, culprit)


def _whose_formula_is_wrong(step: Step, examined: Examination, culprit: Judged) -> str:
    """Of two that differ. Only a backward formula can be wrong by itself."""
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


def add_notes(step: Step) -> Iterator[Findings]:
    job, result, candidate, paired = step.job, step.result, step.candidate, step.bench.correspondence
    decisive, is_fault, culprit = step.examined[-1], result.outcome.verdict in FAULTS, result.outcome.culprit
    is_of_running = is_fault and not (culprit and culprit.role in _OF_FORMULAS)
    if is_of_running and candidate.is_rebuildable and not candidate.description.execution.sees_ops:
        eager = step.bench.examine_other(step.bench.eager(), decisive.reference)
        fails = eager.candidate.runs.failures or eager.faults
        yield Findings(lead_note="It fails in eager mode too." if fails else "In eager mode it passes.")
    if paired.sharing and is_fault and culprit and result.departs != "candidate":
        result.conclusion = how_weights_differ(paired.sharing, paired.varied_alone, culprit.owner)
    if candidate.runs.distinct or candidate.runs.variation:
        yield Findings(lead_note=notes.on_strict_determinism(candidate))
    yield Findings(notes=result.culprits.notes(has_recipe=bool(candidate.description.recipe)))
    yield Findings(notes=notes.on_conditions(job, candidate, decisive, step.judged))
    # These come first, as a misspelt name may be behind the verdict.
    for note in reversed(
        on_unused_patterns(job, candidate.description, step.reference.description, step.judged)
    ):
        yield Findings(lead_note=note)
    result.warnings = {"candidate": candidate.runs.warnings, "reference": step.reference.ask(ListWarnings())}
