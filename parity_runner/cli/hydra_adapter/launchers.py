"""Gets all that can be got out of one of Hydra's launchers.

They return a batch whole or not at all, and leave it running when interrupted. submitit and Ray keep a
handle on each job, which their launchers hide: holding those gives each job's result, and a way to cancel.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

Results = Iterator[tuple[int, JobReturn | Exception]]


def default_batch_size(launcher: Launcher) -> int:
    """How many jobs to hand over at once. Results are merged, and memory freed, between batches."""
    return {"BasicLauncher": 1, "LocalLauncher": 2, "SlurmLauncher": 1000}.get(type(launcher).__name__, 100)


def launch(launcher: Launcher, batch: Sequence[Sequence[str]], first: int) -> Results:
    """Yields each job's number and its result, or why it has none. Raises if the batch is lost as one."""
    package = type(launcher).__module__
    if "hydra_submitit_launcher" in package:
        return _on_submitit(launcher, batch, first)
    if package.endswith("hydra_ray_launcher.ray_launcher"):
        return _on_ray(launcher, batch, first)
    return enumerate(launcher.launch(batch, first), first)


def _on_submitit(launcher: Launcher, batch: Sequence[Sequence[str]], first: int) -> Results:
    import submitit

    jobs: list[Any] = []
    try:
        with _handles(submitit.Executor, "map_array", jobs.extend, lambda: len(jobs) == len(batch)):
            launcher.launch(batch, first)
        for number, job in enumerate(jobs, first):
            yield number, _result(job.result)
    finally:
        for job in jobs:
            if not job.done():
                job.cancel(check=False)


def _on_ray(launcher: Launcher, batch: Sequence[Sequence[str]], first: int) -> Results:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from hydra_plugins.hydra_ray_launcher import _core

    references: list[Any] = []
    waiting: dict[Any, int] = {}
    try:
        with _handles(_core, "launch_job_on_ray", references.append, lambda: len(references) == len(batch)):
            launcher.launch(batch, first)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # ray.init takes it, to exit at once
        waiting = {reference: number for number, reference in enumerate(references, first)}
        while waiting:
            for ready in ray.wait(list(waiting))[0]:
                yield waiting.pop(ready), _result(ray.get, ready)
    finally:
        for reference in waiting:
            ray.cancel(reference)


class _AllSubmitted(Exception):
    """Leaves the launcher before it starts to wait."""


@contextlib.contextmanager
def _handles(
    owner: Any, name: str, keep: Callable[[Any], None], is_all: Callable[[], bool]
) -> Iterator[None]:
    """Keeps what the function that submits jobs returns, and ends the block once all are submitted."""
    submit = getattr(owner, name)

    def submit_and_keep(*args: Any, **kwargs: Any) -> Any:
        handle = submit(*args, **kwargs)
        keep(handle)
        if is_all():
            raise _AllSubmitted
        return handle

    setattr(owner, name, submit_and_keep)
    try:
        with contextlib.suppress(_AllSubmitted):
            yield
    finally:
        setattr(owner, name, submit)


def _result(wait: Callable[..., JobReturn], *args: Any) -> JobReturn | Exception:
    try:
        return wait(*args)
    except Exception as error:
        return error
