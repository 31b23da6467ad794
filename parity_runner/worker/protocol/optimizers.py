"""Which optimizer each side trains with."""

from __future__ import annotations

from dataclasses import replace

from .messages import OPTIMIZER_FORMS, OptimizerChoice
from .schema import Job


def candidate_optimizer(job: Job) -> OptimizerChoice | None:
    return OptimizerChoice(job.optimizer, is_plain=False) if job.has_optimizer else None


def reference_optimizer(job: Job) -> OptimizerChoice | None:
    """The candidate's optimizer, overridden by `reference.optimizer`. Not fused or foreach, unless asked."""
    own = job.reference.optimizer
    chosen = own if own.name else replace(job.optimizer, args={**job.optimizer.args, **own.args})
    is_plain = not set(own.args).intersection(OPTIMIZER_FORMS)
    return OptimizerChoice(chosen, is_plain) if job.has_optimizer else None
