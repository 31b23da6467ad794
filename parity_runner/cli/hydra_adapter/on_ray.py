"""A batch of jobs as Ray tasks."""

import os
import signal
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from omegaconf import DictConfig, OmegaConf

from .remote import Results, Submission, result_or_error


def launch(submission: Submission, batch: Sequence[Sequence[str]], first: int) -> Results:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    settings: Any = OmegaConf.to_container(submission.config.hydra.launcher.ray, resolve=True)
    if not ray.is_initialized():
        ray.init(**settings["init"] or {})
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # ray.init takes it, to exit at once
    task = ray.remote(_run).options(**settings["remote"] or {})
    waiting: dict[Any, int] = {}
    try:
        for number, overrides in enumerate(batch, first):
            # Composed here, since a node need not have the user's YAML file.
            config = submission.config_of(overrides, number, f"job_id_for_{number}")
            waiting[task.remote(submission, config)] = number
        while waiting:
            for ready in ray.wait(list(waiting))[0]:
                yield waiting.pop(ready), result_or_error(ray.get, ready)
    finally:
        for reference in waiting:
            ray.cancel(reference)


def _run(submission: Submission, config: DictConfig) -> JobReturn:
    submission.arrive()
    return submission.run(config)
