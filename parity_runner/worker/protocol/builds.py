"""Whether the two sides of a job may have built other models, which must then be compared as built."""

from __future__ import annotations

from .schema import Job

DRIVERS_PYTHON = "PARITY_RUNNER_PYTHON"  # a variable. A side with an old torch has that read its checkpoints.


def may_differ(job: Job) -> bool:
    ours, theirs = ((side.python, side.env, side.imports) for side in (job, job.reference))
    is_elsewhere = job.save_trace or job.load_trace or job.export_recorder  # one side, or it comes later
    return job.reference.model is not None or ours != theirs or bool(is_elsewhere)
