"""A batch of jobs as a Slurm array, or as submitit's processes on this machine."""

import dataclasses
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

import submitit
from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import OmegaConf

from ...worker.protocol.errors import SetupError
from .remote import Results, Submission, result_or_error

_LONGEST_PAUSE_S = 30  # between questions to Slurm's controller, which everyone shares


def launch(submission: Submission, cluster: str, batch: Sequence[Sequence[str]], first: int) -> Results:
    numbers = range(first, first + len(batch))
    jobs = _executor(submission, cluster).map_array(_Job(submission), batch, numbers)
    waiting = dict(zip(numbers, jobs, strict=True))
    try:
        for number in _as_they_end(dict(waiting), asks_slurm=cluster == "slurm"):
            yield number, _result_of(waiting.pop(number))
    finally:
        for job in reversed(waiting.values()):  # or each that ends would let a queued one start
            job.cancel(check=False)


def _executor(submission: Submission, cluster: str) -> submitit.Executor:
    settings: Any = OmegaConf.to_container(submission.config.hydra.launcher, resolve=True)
    del settings["_target_"]
    common = {field.name for field in dataclasses.fields(BaseQueueConf)}
    settings = {name if name in common else f"{cluster}_{name}": value for name, value in settings.items()}
    at_creation = {name: settings.pop(name) for name in settings.keys() & {"slurm_max_num_timeout"}}
    executor = submitit.AutoExecutor(settings.pop("submitit_folder"), cluster, **at_creation)
    executor.update_parameters(**settings)
    return executor


@dataclasses.dataclass
class _Job(submitit.helpers.Checkpointable):
    """One that is preempted, or has time limits to spare, is queued again and starts over."""

    submission: Submission

    def __call__(self, overrides: Sequence[str], number: int) -> JobReturn:
        warn_of_the_end = signal.getsignal(signal.SIGUSR2)

        def out_of_time(*args: Any) -> None:
            try:
                warn_of_the_end(*args)  # type: ignore[misc,operator]
            except submitit.core.utils.UncompletedJobError:
                raise SetupError("The job ran out of time. Raise hydra.launcher.timeout_min.") from None

        def ended(*args: Any) -> None:
            # Slurm ends our workers with the same signal, so there is no using the time that is left.
            if _is_preempted(job_id) and not subprocess.run(["scontrol", "requeue", job_id]).returncode:
                raise SystemExit(-signal.SIGTERM)
            raise SetupError("The scheduler ended the job, as it does one that is cancelled or out of time.")

        job_id = submitit.JobEnvironment().job_id
        signal.signal(signal.SIGUSR2, out_of_time)
        signal.signal(signal.SIGTERM, ended)
        self.submission.arrive()
        return self.submission.run(self.submission.config_of(overrides, number, job_id))


def _is_preempted(job_id: str) -> bool:
    if submitit.JobEnvironment().cluster != "slurm":
        return False
    described = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True).stdout
    return re.search(r"\sPreemptTime=(?!None)", described) is not None


def _as_they_end(jobs: dict[int, Any], asks_slurm: bool) -> Iterator[int]:
    """submitit asks `sacct`, so where Slurm keeps no accounts it waits for ever for a job that was killed."""
    started, seen = time.monotonic(), set()
    while True:
        queued = _slurm_queue() if asks_slurm else None
        seen |= queued or set()
        for number, job in list(jobs.items()):
            if job.job_id not in queued if queued is not None and job.job_id in seen else job.done():
                del jobs[number]
                yield number
        if not jobs:
            return
        time.sleep(min(1 + (time.monotonic() - started) / 20, _LONGEST_PAUSE_S) if asks_slurm else 0.5)


def _slurm_queue() -> set[str] | None:
    """None if the controller does not answer."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    no_filters = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(command, env=no_filters, capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def _result_of(job: Any) -> JobReturn | Exception:
    if job.done() and job.paths.result_pickle.exists():  # `done` has a network file system look again
        return result_or_error(job.result)
    last_words = " ".join((job.stderr() or "").splitlines()[-3:])
    return SetupError(f"Job {job.job_id} ended without a result. {last_words[-400:]}".strip())
