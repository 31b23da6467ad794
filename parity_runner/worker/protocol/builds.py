"""Whether the two sides of a job may have built other models, which must then be compared as built."""

from __future__ import annotations

from .schema import Job

DRIVERS_PYTHON = "PARITY_RUNNER_PYTHON"  # environment variable: a Python to read checkpoints for old torch


def may_differ(job: Job) -> bool:
    ours, theirs = ((side.python, side.env, side.imports) for side in (job, job.reference))
    is_elsewhere = job.save_trace or job.load_trace or job.export_recorder  # a side runs at another time
    return job.reference.model is not None or ours != theirs or bool(is_elsewhere)
