"""What a job needs to run as Hydra would run it, in another process or on another machine."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from .task import Task

Results = Iterator[tuple[int, JobReturn | Exception]]


class Submission(NamedTuple):
    """It is pickled for each job."""

    context: HydraContext
    task: Task
    config: DictConfig  # the sweep's
    hydra_state: Any

    def arrive(self) -> None:
        """In the job's own process, before anything else."""
        Singleton.set_state(self.hydra_state)
        setup_globals()

    def config_of(self, overrides: Sequence[str], number: int, job_id: str) -> DictConfig:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = job_id, number
        return config

    def run(self, config: DictConfig) -> JobReturn:
        return run_job(self.task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)


def result_or_error(wait: Callable[..., JobReturn], *args: Any) -> JobReturn | Exception:
    try:
        return wait(*args)
    except Exception as error:
        return error
