"""Whose fault it is when a model raises, hangs or dies."""

from typing import Any

from ...worker.protocol import trace

Failure = dict[str, Any]  # its cause and error, and the call, phase and op that were running


def crash_in(facts: dict[str, Any]) -> Failure | None:
    """How a trace's own program failed, placed as exactly as any of its runs can place it.

    A failure of the recording by layer alone is the observer's doing, and no crash.
    """
    failures = facts.get("failures", {})
    is_eager = not facts or facts["setup"]["execution"] == "eager"
    stages = ("lost", trace.PLAIN, trace.VARIATION, trace.OWN, *(() if is_eager else (trace.WHOLE,)))
    fatal = next((failures[stage] for stage in stages if stage in failures), None)
    if not fatal:
        return None
    by_layer = failures.get(trace.LAYERS)
    if by_layer and by_layer.get("phase") == fatal.get("phase"):
        fatal = by_layer if is_eager else {**by_layer, "error": fatal["error"]}
    if fatal.get("op_error") and fatal["op_error"][:80] not in fatal["error"]:
        fatal = {**fatal, "error": f"{fatal['error']}\n{fatal['op_error']}"}
    return {"call": ["", 0], "phase": "forward", **fatal}


def is_bad_input(reference: Failure | None, candidate: Failure | None) -> bool:
    return bool(reference and candidate and reference.get("phase") == candidate["phase"] == "forward")


def error_message(reference: Failure | None, candidate: Failure | None, dtype: str) -> str | None:
    """Why the job could not run, unless it could, or the failure is the candidate's crash."""
    if reference is None:
        return None
    module = reference.get("call", [""])[0]
    place = f"the {reference.get('phase', 'forward')} pass of {f'`{module}`' if module else 'the model'}"
    if candidate is None:
        hint = " If it cannot run in float64, set reference.dtype=float32." if dtype == "float64" else ""
        return f"The reference alone raises, in {place}.{hint}\n{reference['error']}"
    if is_bad_input(reference, candidate):
        return f"Both sides raise in {place}, so the input may not suit it.\n{candidate['error']}"
    return None
