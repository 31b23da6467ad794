"""Whose fault it is when a model raises, hangs or dies."""

import re
from dataclasses import replace

from ..worker.protocol import trace
from ..worker.protocol.records import Failure, RecordingHeader, Runs, TraceSummary

_NAMES_A_DEVICE = re.compile("on the same device|Input type .* and weight type")


def crash_in(summary: TraceSummary | None) -> Failure | None:
    """The candidate's crash, if any, taken from whichever of its runs locates it best.

    A failure of the recording by layer alone is the observer's doing, and no crash.
    """
    if summary is None:
        return None
    failures = {name: each for name, each in summary.runs.failures.items() if each.stage != trace.GOING_ON}
    is_eager = summary.side.execution.sees_ops
    stages = (trace.LOST, trace.PLAIN, trace.VARIATION, trace.OWN, *(() if is_eager else (trace.WHOLE,)))
    fatal = next((failures[stage] for stage in stages if stage in failures), None)
    if not fatal or fatal.stage == trace.UPDATE:  # the step itself can still be judged
        return None
    by_layer = failures.get(trace.LAYERS)
    if by_layer and by_layer.phase == fatal.phase:
        fatal = by_layer if is_eager else replace(by_layer, error=fatal.error)
    if fatal.op_error and fatal.op_error[:80] not in fatal.error:
        fatal = replace(fatal, error=f"{fatal.error}\n{fatal.op_error}")
    return fatal


def further_crashes(runs: Runs, header: RecordingHeader) -> list[Failure]:
    """The crashes after the first, found by running on with the CPU standing in for failing ops."""
    return [*header.failed_ops, *filter(None, [runs.failures.get(trace.GOING_ON)])]


def fallbacks_in(runs: Runs, header: RecordingHeader) -> list[str]:
    """The ops that the backend itself sent to the CPU, without those that we sent there after a crash."""
    return sorted(set(header.ops_on_cpu) - {failure.op for failure in further_crashes(runs, header)})


def is_bad_input(reference: Failure | None, candidate: Failure | None) -> bool:
    return bool(reference and candidate and reference.phase == candidate.phase == "forward")


def error_message(reference: Failure | None, candidate: Failure | None, dtype: str) -> str | None:
    """The job's error message if the reference raised. None if it did not, or if the verdict is a crash."""
    if reference is None:
        return None
    module = reference.call.module
    place = f"the {reference.phase} pass of {f'`{module}`' if module else 'the model'}"
    if candidate is None:
        hint = " If it cannot run in float64, set reference.dtype=float32." if dtype == "float64" else ""
        if _NAMES_A_DEVICE.search(reference.error):
            hint = " The model names a device of its own, so set reference.device to that."
        return f"The reference alone raises, in {place}.{hint}\n{reference.error}"
    if is_bad_input(reference, candidate):
        return f"Both sides raise in {place}, so the input may not suit it.\n{candidate.error}"
    return None
