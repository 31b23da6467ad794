"""Judging strays: results of a run with no hooks attached that differ from the recorded run's.

That run has been judged, so a stray result passes if round-off could move it as far from there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.observations import of_stray
from ...wording import some_names
from ...worker.protocol import probes
from ...worker.protocol.keys import ROOT
from ...worker.protocol.measurements import TensorRow
from ..examine import Examination
from ..findings import Findings
from ..inquiry import judge
from ..step import Step
from .dropouts import judge_masks
from .whole_program import WholeProgram


def judge_strays(
    layers: Examination, rows: Sequence[TensorRow], earlier: Sequence[Judged] = ()
) -> list[Judged]:
    """Atomic adds in a narrow dtype round many times, so a layer that was seen to vary so sets the unit."""
    precision = layers.unobserved_precision
    spreads = [
        item.observation.spread.get("rms", 0.0)
        for item in earlier
        if item.observation and item.finding.cause in ("summation_order", "accumulator")
    ]
    if precision.is_narrow:
        precision = precision._replace(unit=max([precision.unit, *spreads]))
    return judge(layers, [of_stray(row, precision) for row in rows], are_strays=True)


def check_unobserved_runs(step: Step) -> Iterator[Findings]:
    yield _judged_strays(step.layers, step.by_reference, step.judged)
    yield judge_masks(step)


def _judged_strays(layers: Examination, by_reference: Examination, earlier: Sequence[Judged]) -> Findings:
    """Judge the strays. `by_reference` is needed because only the reference knows which weights train."""
    rows = layers.candidate.runs.strays or []
    lacking = [
        r for r in rows if r.problem == "in_some_runs" and r.dtype is None and r.key.role == "param_grad"
    ]
    given = by_reference.reference.ask(probes.OWN_GRADIENTS.of(by_reference.recording)) if lacking else None
    untrained = [row for row in lacking if given is not None and row.key.name not in given]
    found = _located(layers, [row for row in rows if row not in untrained], earlier)
    if untrained or (lacking and not by_reference.candidate.runs.distinct):
        sides = "On both sides" if untrained == lacking else "In the candidate"
        found.lead_note = (
            f"{sides}, {some_names([row.key.name for row in lacking])} get a gradient only if "
            "the inputs require one, as under a reentrant checkpoint."
        )
    return found


def _located(layers: Examination, rows: Sequence[TensorRow], earlier: Sequence[Judged]) -> Findings:
    """Judge the strays, and where they fail, try to name the module that causes it."""
    candidate, program = layers.candidate, WholeProgram(layers, layers.recording)
    # Observing switches compiled code and fast paths off. To test those, modules are run again as units.
    is_repeatable = rows and candidate.description.execution.sees_ops and not candidate.runs.distinct
    if not is_repeatable:
        return _as_results(layers, rows, earlier)
    compiled = program.check_parts(candidate.description.self_compiled)
    if compiled.judged:
        return compiled
    found = _as_results(layers, rows, earlier)
    has_wrong_value = any(item.is_fault and item.finding.cause != "missing" for item in found.judged)
    located = program.check_parts([ROOT]) if has_wrong_value else Findings()
    return located if located.judged else found


def _as_results(layers: Examination, rows: Sequence[TensorRow], earlier: Sequence[Judged]) -> Findings:
    judged = judge_strays(layers, rows, earlier)
    has_exempt_race = any(item.exempt and item.finding.cause == "race" for item in earlier)
    judged = [
        replace(item, role="end_to_end", run=row.run, exempt=item.exempt or has_exempt_race)
        for item, row in zip(judged, rows, strict=True)
    ]
    return Findings(judged, shown_in=layers, is_of_whole_program=True)
