"""Runs a sweep's jobs on a Hydra launcher, and merges the tables that they return.

This stands in for Hydra's basic sweeper, which stops at the first job that raises and keeps no results.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ...config.validate import ConfigError
from ...scratch import remove_abandoned
from ...tables.blind_samples import excusing_blind_samples
from ...tables.store import TableError, concat, read_tables, write_tables
from ...tables.tables import Tables
from ...views.progress import progress
from ...views.terminal import print_sweep
from ...worker.protocol.errors import SetupError
from ...worker.protocol.schema import Job
from .. import resume
from ..output import conclude, created, save
from .compose import plain_errors, rehearse
from .launchers import Launcher
from .overrides import as_typed, quoted
from .plan import Plan
from .remote import Submission
from .task import JobOutcome, Task, failed

_CHECKPOINT_S = 10  # between merges, each of which writes the whole union again


def run_sweep(plan: Plan) -> int:
    config = plan.config
    with plain_errors():
        folder = Path(os.path.abspath(config.hydra.sweep.dir))  # as Hydra names each job's
        context = HydraContext(plan.composer.hydra.config_loader, Callbacks(config))
    earlier = resume.earlier_sweep(config.resume, folder)
    task = Task(in_sweep=True, finished=resume.finished_jobs(earlier) if earlier else {})
    _settle_folder(config, folder)

    context.callbacks.on_multirun_start(config=config, config_name=plan.composer.name)
    sweep = _RunningSweep(plan, context, folder)
    try:
        with progress() as show:
            if plan.runs_here:
                task = dataclasses.replace(task, progress=sweep.counting(show))
            with plain_errors():
                launcher = Launcher(Submission(context, task, config, Singleton.get_state()))
            sweep.run(launcher, sweep.counting(show))
    except KeyboardInterrupt:
        with _uninterrupted():
            sweep.salvage(range(len(plan.jobs)))
            sweep.report()
            done = f"{len(sweep.results)} of {len(plan.jobs)} jobs finished"
            print(f"{done}. To run the rest, add resume={quoted(str(folder))}", file=sys.stderr)
        raise
    context.callbacks.on_multirun_end(config=config, config_name=plan.composer.name)
    with _uninterrupted():
        return sweep.report()


def _settle_folder(config: DictConfig, folder: Path) -> None:
    """Each job composes its config again, perhaps in another working folder."""
    config.hydra.sweep.dir = str(created(str(folder)))
    config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(str(folder))}")
    OmegaConf.save(config, folder / resume.SWEEP_MARK)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cost the tables."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _RunningSweep:
    def __init__(self, plan: Plan, context: HydraContext, folder: Path) -> None:
        self.plan, self.context, self.folder = plan, context, folder
        self.results: dict[int, Tables] = {}  # by job number
        self.reused = 0
        self.write_error: str | None = None
        self.started = datetime.now(UTC)
        self.next_checkpoint = 0.0

    def counting(self, show: Callable[[str], None]) -> Callable[[str], None]:
        return lambda step: show(f"{len(self.results)} of {len(self.plan.jobs)} done; {step}")

    def run(self, launcher: Launcher, show: Callable[[str], None]) -> None:
        numbers = range(len(self.plan.jobs))
        size = launcher.batch_size if launcher.batch_size > 0 else len(numbers)
        batches = deque(numbers[first : first + size] for first in numbers[::size])
        while batches:
            batch = batches.popleft()
            jobs = self.plan.jobs[batch.start : batch.stop]
            if not self.plan.runs_here:
                show(f"launching jobs {batch[0]} to {batch[-1]}")
            try:
                for number, result in launcher.launch(jobs, batch.start):
                    self._accept(number, result)
                    self._checkpoint()
                    show(f"job {number}: {self.results[number].runs['verdict'][0]}")
            except Exception as error:
                batches.extendleft(reversed(self._second_attempts(batch, error)))

    def salvage(self, numbers: range) -> None:
        """Takes from the disk the results that the launcher had not handed back."""
        wanted = {tuple(as_typed(self.plan.jobs[number])): number for number in numbers}
        for _, tables in resume.stored_jobs(self.folder):
            run = tables.runs.select(["overrides", "started_at"]).to_pylist()[0]
            number = wanted.get(tuple(run["overrides"] or ()))
            if number is not None and run["started_at"] and run["started_at"] >= self.started:
                self.results.setdefault(number, tables)

    def report(self) -> int:
        remove_abandoned(self.folder, at_any_depth=True)  # by jobs that their launcher killed
        if not self.results:
            return 2
        union = self._union()
        write_error = save(union, self.folder)
        skipped = f"Skipped {self.reused} of {len(self.plan.jobs)} jobs, which had finished before."
        print_sweep(union, None if write_error else self.folder, skipped if self.reused else "")
        return conclude(union, write_error or self.write_error)

    def _union(self) -> Tables:
        union = concat([self.results[number] for number in sorted(self.results)])
        return excusing_blind_samples(union) if self.plan.config.one_at_a_time else union

    def _checkpoint(self) -> None:
        if time.monotonic() >= self.next_checkpoint:
            with contextlib.suppress(TableError):  # the last write reports it, if it lasts
                write_tables(self._union(), self.folder)
            self.next_checkpoint = time.monotonic() + _CHECKPOINT_S

    def _accept(self, number: int, result: JobReturn | Exception) -> None:
        if isinstance(result, JobReturn):
            # The property would raise a failure, and print as well.
            result = result.return_value if result.status is JobStatus.COMPLETED else result._return_value
        outcome = result if isinstance(result, JobOutcome) else self._lost(number, result)
        tables, write_error = outcome.tables, outcome.write_error
        if outcome.earlier:
            tables = resume.taken_over(outcome.earlier, outcome.folder, as_typed(self.plan.jobs[number]))
            self.reused += 1
        assert tables is not None
        self.results[number] = tables
        if write_error or outcome.earlier or not _is_stored(tables, outcome.folder):
            write_error = _unpack(outcome)
            self.write_error = save(tables, outcome.folder) or write_error or self.write_error

    def _second_attempts(self, batch: range, error: Exception) -> list[range]:
        """One dead process takes down all of joblib's. The jobs that were running go again, each alone."""
        if len(batch) == 1:
            if batch[0] not in self.results:
                self._accept(batch[0], error)
            return []
        self.salvage(batch)
        missing = [number for number in batch if number not in self.results]
        running = {number for number in missing if self._job_and_folder(number)[1].exists()}
        if not running and len(missing) == len(batch):
            if not self.results:  # a launcher that cannot start one job will start none
                raise ConfigError(f"The launcher could not start the jobs: {_gist(error)}") from None
            running = {missing[0]}  # the same batch would fail in the same way, for ever
        return _batches(missing, alone=running)

    def _lost(self, number: int, error: object) -> JobOutcome:
        job, folder = self._job_and_folder(number)
        return failed(job, f"The launcher lost this job: {_gist(error)}", folder, self.plan.jobs[number])

    def _job_and_folder(self, number: int) -> tuple[Job, Path]:
        try:
            with plain_errors():
                config = self.context.config_loader.load_sweep_config(
                    self.plan.config, self.plan.jobs[number]
                )
                return rehearse(config, number), self.folder / str(config.hydra.sweep.subdir)
        except ConfigError:  # perhaps what the launcher failed on
            return Job(), self.folder / str(number)


def _batches(numbers: list[int], alone: set[int]) -> list[range]:
    """Stretches of consecutive jobs, since a launcher numbers a batch's jobs from its first."""
    batches: list[range] = []
    for number in numbers:
        if batches and batches[-1].stop == number and alone.isdisjoint({number - 1, number}):
            batches[-1] = range(batches[-1].start, number + 1)
        else:
            batches.append(range(number, number + 1))
    return batches


def _unpack(outcome: JobOutcome) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        for name, content in outcome.files.items():
            (outcome.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (outcome.folder / name).write_bytes(content)
    except OSError as error:
        return f"Cannot write {error.filename or outcome.folder}: {error.strerror}."
    return None


def _is_stored(tables: Tables, folder: Path) -> bool:
    """It is not if the job ran on a machine that shares no disk with this one."""
    try:
        return bool(read_tables(folder).runs["run_id"].equals(tables.runs["run_id"]))
    except TableError:
        return False


def _gist(error: object) -> str:
    if isinstance(error, SetupError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
