"""One job, as Hydra calls it: here, or in a launcher's process on any machine."""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...config.validate import ConfigError, checked
from ...job import error_tables, run_job
from ...launch.imported import gathering_imports
from ...tables.tables import Tables
from ...worker.protocol.schema import Job
from .. import imported_files
from ..fingerprint import fingerprint
from ..output import save
from ..resume import SWEEP_MARK, Finished
from .compose import job_of
from .overrides import as_typed


@dataclass(frozen=True)
class JobOutcome:
    folder: Path
    tables: Tables | None = None
    earlier: Path | None = None  # in place of tables: the folder of the same job in an earlier sweep
    write_error: str | None = None
    # By their paths within the folder, where the job ran on a machine that shares no disk with the driver.
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """It is pickled for the launcher, and never raises: in Hydra a job that raises ends the sweep."""

    in_sweep: bool = False
    finished: Mapping[str, Finished] = field(default_factory=dict)  # by fingerprint
    progress: Callable[[str], None] | None = None
    cwd: str = field(default_factory=os.getcwd)
    driver: int = field(default_factory=os.getpid)

    def __call__(self, config: DictConfig) -> JobOutcome:
        if os.getppid() == self.driver:
            _end_with_parent(self.driver)
        hydra = HydraConfig.get()
        folder, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
        job = Job()
        # Paths are relative to where the command was typed, wherever the launcher starts its workers.
        with contextlib.chdir(self.cwd if os.path.isdir(self.cwd) else os.getcwd()):
            try:
                job = job_of(config, hydra.job.num if self.in_sweep else 0)
                job = checked(job)
            except ConfigError as error:
                return failed(job, str(error), folder, overrides)
            if self.in_sweep:
                job = _with_own_folders(job, str(hydra.sweep.subdir))

            # Taken here, as the environment that counts is this machine's.
            digest = fingerprint(job)
            earlier = self.finished.get(digest or "")
            if earlier and _can_reuse(earlier, job, folder, Path(hydra.sweep.dir)):
                return JobOutcome(folder, earlier=earlier.folder)
            if self.in_sweep:
                tables = _run_resumably(job, folder, self._progress_of(hydra.job.num))
            else:
                tables = run_job(job, folder, self.progress)
        outcome = _saved(tables.with_run_columns(overrides=as_typed(overrides), fingerprint=digest), folder)
        is_elsewhere = self.in_sweep and not Path(hydra.sweep.dir, SWEEP_MARK).exists()
        return dataclasses.replace(outcome, files=_attachments(folder)) if is_elsewhere else outcome

    def _progress_of(self, number: int) -> Callable[[str], None] | None:
        report = self.progress
        return report and (lambda step: report(f"job {number}: {step}"))


def failed(job: Job, message: str, folder: Path, overrides: Sequence[str]) -> JobOutcome:
    """The outcome of a job that could not run."""
    for name in ("batch_size", "seed", "repeats"):
        if abs(getattr(job, name) or 0) >= 2**63:  # too large for its column
            job = dataclasses.replace(job, **{name: None})  # type: ignore[arg-type]
    return _saved(error_tables(job, message, folder).with_run_columns(overrides=as_typed(overrides)), folder)


def _run_resumably(job: Job, folder: Path, progress: Callable[[str], None] | None) -> Tables:
    with gathering_imports() as imported:
        tables = run_job(job, folder, progress)
    imported_files.store(imported.stamps(), folder, tables.runs["run_id"][0].as_py())
    return tables


def _saved(tables: Tables, folder: Path) -> JobOutcome:
    return JobOutcome(folder, tables, write_error=save(tables, folder))


def _attachments(folder: Path) -> dict[str, bytes]:
    parts = ("reproducers", "kept", imported_files.FOLDER)
    paths = (path for part in parts for path in (folder / part).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def _with_own_folders(job: Job, name: str) -> Job:
    """Each job keeps its own trace. A path that is itself one trace is loaded by all of them."""
    shared = job.load_trace is not None and _is_one_trace(Path(job.load_trace))
    return dataclasses.replace(
        job,
        save_trace=job.save_trace and os.path.join(job.save_trace, name),
        load_trace=job.load_trace and (job.load_trace if shared else os.path.join(job.load_trace, name)),
    )


def _is_one_trace(path: Path) -> bool:
    return path.is_file() or any(path.glob("*.json"))


def _can_reuse(earlier: Finished, job: Job, folder: Path, sweep_folder: Path) -> bool:
    if earlier.folder != folder and earlier.folder.is_relative_to(sweep_folder):
        return False  # the jobs were renumbered, and another is about to write there
    has_its_trace = job.save_trace is None or os.path.exists(job.save_trace)
    return has_its_trace and imported_files.are_unchanged(earlier.imported)


@functools.cache
def _end_with_parent(parent: int) -> None:
    """joblib's workers would outlive a driver that is killed, and go on with the jobs in their queue."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
