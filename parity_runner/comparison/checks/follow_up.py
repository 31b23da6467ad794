"""Notes that help the user with a verdict: what else was tried, and how the comparison was made."""

from collections.abc import Iterator

from ...verdicts import FAULTS
from ...worker.protocol.keys import is_within
from ...worker.protocol.messages import ListWarnings
from ..findings import Findings
from ..report import notes
from ..report.patterns import on_unused_patterns
from ..step import Step
from .formulas import FORMULA_ROLES


def try_eager_mode(step: Step) -> Iterator[Findings]:
    """When a compiled, scripted or exported model fails, say whether the eager one fails too."""
    candidate, outcome = step.candidate, step.result.outcome
    if outcome.verdict not in FAULTS or (outcome.culprit and outcome.culprit.role in FORMULA_ROLES):
        return
    if candidate.is_rebuildable and not candidate.description.execution.sees_ops:
        eager = step.bench.examine_other(step.bench.eager(), step.examined[-1].reference)
        fails = eager.candidate.runs.failures or eager.faults
        yield Findings(lead_note="It fails in eager mode too." if fails else "In eager mode it passes.")


def add_notes(step: Step) -> Iterator[Findings]:
    job, result, candidate = step.job, step.result, step.candidate
    if candidate.runs.distinct or candidate.runs.variation:
        yield Findings(lead_note=notes.on_strict_determinism(candidate))
    if candidate.expects_reproducers:
        yield Findings(notes=result.culprits.notes(has_recipe=bool(candidate.description.recipe)))
    yield Findings(notes=notes.on_conditions(job, candidate, step.examined[-1], step.judged))
    result.unused = [] if step.crash else _unused_layers(step)
    # These come first, as a misspelt name may be behind the verdict.
    for note in reversed(
        on_unused_patterns(job, candidate.description, step.reference.description, step.judged)
    ):
        yield Findings(lead_note=note)
    result.warnings = {"candidate": candidate.runs.warnings, "reference": step.reference.ask(ListWarnings())}


def _unused_layers(step: Step) -> list[str]:
    """The replay may be another implementation's, whose layers the candidate lacks, or does call."""
    own = (name for name in step.layers.reply.unused if name in step.candidate.description.modules)
    return [name for name in own if not any(is_within(call.module, name) for call in step.direct.calls)]
