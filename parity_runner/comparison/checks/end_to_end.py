"""How far apart the two sides' results are when each runs on its own, with no anchoring."""

from collections.abc import Iterator

from ...judge.revisions import by_absolute_policy
from ..findings import Findings
from ..result import Drift
from ..step import Step


def measure_end_to_end(step: Step) -> Iterator[Findings]:
    job, result = step.job, step.result
    if not job.end_to_end:
        return
    found = result.end_to_end = step.free_run.differences(step.direct, step.insides.draws)
    if found.losses:
        result.loss, reference_loss = found.losses
        result.drift = Drift(None if job.trains_freely else reference_loss)
    if found.failure:
        result.error = f"The reference raises when it runs on its own.\n{found.failure.error}"
    elif job.tolerance.policy == "absolute":
        ends, excused = by_absolute_policy(step.judged, found.rows, job.tolerance)
        yield Findings(ends, revised=excused)


def measure_drift(step: Step) -> None:
    if step.free_training:
        setting = step.free_run.setting(step.direct, step.insides.draws)
        step.result.drift = step.free_training.step(setting, step.layers.coarsest_precision)
