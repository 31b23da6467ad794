"""The basic checks: each layer's findings, their culprits, run-to-run variation and crashes."""

from collections.abc import Iterator
from dataclasses import replace

from ...candidates import failures
from ...judge.budget import is_of_digits
from ...judge.revisions import with_variation
from ...worker.protocol import trace
from ..examine import Examination
from ..findings import Findings
from ..step import Step
from .whole_program import WholeProgram
from .wiped_out import with_wiped_out


def judge_layers(step: Step) -> Iterator[Findings]:
    layers, result = step.layers, step.result
    result.calls, result.graph = layers.calls, layers.header.graph
    result.ops_on_cpu = failures.fallbacks_in(step.candidate.runs, layers.header)
    yield Findings(with_wiped_out(layers, layers.judged))


def name_culprits(step: Step) -> None:
    """Add the layers' faults to the culprits. This waits for the checks that may excuse a layer."""
    is_budgeted = step.job.tolerance.is_budget  # which names the others later, if they stand
    judged = [
        item for item in step.judged if item.role != "call" and not (is_budgeted and is_of_digits(item))
    ]
    step.result.culprits.add_faults(step.layers, judged)


def mark_variation(step: Step) -> Iterator[Findings]:
    revised = with_variation(step.judged, step.candidate.runs.distinct)
    yield Findings(revised=dict(zip(step.judged, revised, strict=True)))


def report_crash(step: Step) -> Iterator[Findings]:
    yield crashes_in(step.layers)


def crashes_in(layers: Examination) -> Findings:
    """The candidate's first crash, and any more that it met when it was made to run on."""
    candidate, failure = layers.candidate, failures.crash_in(layers.candidate.stored)
    if failure is None:
        return Findings()
    if not (failure.call.module or candidate.description.execution.sees_ops):
        failure = WholeProgram(layers, candidate.recording(failure.stage or trace.WHOLE)).locate(failure)
    further = failures.further_crashes(candidate.runs, layers.header)
    place = failure.call, failure.phase, failure.op
    return Findings(
        crashes=[failure, *(f for f in further if (f.call, f.phase, f.op) != place)], shown_in=layers
    )


def check_reference(step: Step) -> Iterator[Findings]:
    """Judge a reference that is narrower than float64 against the arbiter: it may be the wrong side."""
    if step.by_reference is step.direct:
        return
    examined = step.bench.examine_other(step.reference, step.by_reference.reference)
    if examined.faults:
        step.result.departs = "both" if step.result.has_fault else "reference"
        yield Findings([replace(item, side="reference") for item in examined.faults], shown_in=examined)
