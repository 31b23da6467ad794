"""Whether the two sides of a job may have built other models, which must then be compared as built."""

from __future__ import annotations

from typing import Any, Mapping

DRIVERS_PYTHON = "PARITY_RUNNER_PYTHON"  # a variable. A side with an old torch has that read its checkpoints.

_OF_A_BUILD = ("python", "env", "imports")
_OF_A_TRACE = ("save_trace", "load_trace", "export_recorder")  # whose other side is elsewhere, or later


def may_differ(job: Mapping[str, Any]) -> bool:
    reference = job["reference"]
    return (
        reference["model"] is not None
        or any(job[key] != reference[key] for key in _OF_A_BUILD)
        or any(job[key] for key in _OF_A_TRACE)
    )
