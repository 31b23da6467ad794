"""One job, from its checked config to its tables."""

import contextlib
import functools
import shutil
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .comparison.bench import Bench
from .comparison.examined import Examined
from .comparison.result import Result
from .comparison.rows import tables_of
from .comparison.run import Comparison
from .comparison.saved import job_as_recorded, trace_destination
from .comparison.sides import Sides
from .config.schema import Job, Model
from .launch.workers import ProcessWorker, Progress, WorkerLost
from .tables.tables import Tables
from .worker.errors import SetupError

_SCRATCH = ".work-"


def run_job(
    job: Job,
    output_dir: Path | None,
    progress: Progress | None = None,
    live: Callable[[Model], Any] | None = None,
) -> Tables:
    """Whatever goes wrong becomes a verdict. Reproducers and kept tensors go to `output_dir`.

    `live` supplies models that exist only in this process, which then does the workers' part too.
    """
    started, result = time.time(), Result()
    try:
        with contextlib.ExitStack() as stack:
            # Beside the report, since the system's temporary folder is often memory.
            if output_dir:
                output_dir.mkdir(parents=True, exist_ok=True)
                for stale in (
                    () if live else output_dir.glob(f"{_SCRATCH}*")
                ):  # left by a driver that was killed
                    shutil.rmtree(stale, ignore_errors=True)
            scratch = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=output_dir))
            ).absolute()
            if job.load_trace:
                candidate = Examined.saved(Path(job.load_trace))
                job, candidate.notes = job_as_recorded(job, candidate.facts)
            elif job.save_trace:
                candidate = Examined(stack.enter_context(trace_destination(Path(job.save_trace))))
            else:
                candidate = Examined(scratch / "trace")
            if job.save_trace and not job.load_trace:
                stack.callback(candidate.seal)
            sides = stack.enter_context(Sides(job, scratch, progress or _silent, live))
            comparison = Comparison(
                Bench(job, sides, candidate, scratch), output_dir and output_dir.absolute()
            )
            result = comparison.result
            comparison.run()
    except (SetupError, WorkerLost) as error:
        result.error = str(error)
    except OSError as error:
        result.error = f"Cannot use {error.filename or 'the output folder'}: {error.strerror}."
    except Exception:
        result.error = f"parity_runner itself failed; please report this.\n{traceback.format_exc()}"
    return _tables(job, result, started, output_dir)


def error_tables(job: Job, message: str, output_dir: Path) -> Tables:
    return _tables(job, Result(error=message), time.time(), output_dir)


def _tables(job: Job, result: Result, started: float, output_dir: Path | None) -> Tables:
    run = {
        "run_id": uuid.uuid4().hex[:12],
        "started_at": datetime.fromtimestamp(started, UTC),
        "duration_s": time.time() - started,
        "output_dir": output_dir and str(output_dir.absolute()),
    }
    return tables_of(job, result, run)


def _silent(message: str) -> None:
    pass


@functools.cache
def environment_of(python: str | None) -> dict[str, Any]:
    """An interpreter's versions, or why it has none."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            worker = ProcessWorker("interpreter", python, (), Path(folder), Job().timeout, _silent)
            with contextlib.closing(worker):
                return worker.ask("versions")
    except (SetupError, WorkerLost) as error:
        return {"error": str(error)}
