"""One job, from its checked config to its tables."""

import contextlib
import shutil
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from .comparison.checks.cross_checks import CrossChecks
from .comparison.report.rows import tables_of
from .comparison.result import Result
from .comparison.run import Comparison
from .comparison.sides.recorded_side import RecordedSide
from .comparison.sides.saved_trace import job_as_recorded, trace_destination
from .comparison.sides.sides import Sides
from .config.schema import Job, Model
from .launch.workers import Progress, Worker, WorkerLost
from .tables.tables import Tables
from .worker.protocol.errors import SetupError

_SCRATCH = ".work-"


def run_job(
    job: Job,
    output_dir: Path | None,
    progress: Progress | None = None,
    live: Callable[[Model], Worker] | None = None,
) -> Tables:
    """Whatever goes wrong becomes a verdict. Reproducers and kept tensors go to `output_dir`.

    `live` supplies workers in this process, for models that exist nowhere else.
    """
    started, result = time.time(), Result()
    try:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(_scratch_folder(output_dir, is_shared=live is not None))
            if job.load_trace:
                candidate = RecordedSide.saved(Path(job.load_trace))
                job, candidate.notes = job_as_recorded(job, candidate.summary)
            elif job.save_trace:
                candidate = RecordedSide(stack.enter_context(trace_destination(Path(job.save_trace))))
                stack.callback(candidate.seal)
            else:
                candidate = RecordedSide(scratch / "trace")
            sides = stack.enter_context(Sides(job, scratch, progress or (lambda step: None), live))
            comparison = Comparison(
                CrossChecks(job, sides, candidate, scratch), output_dir and output_dir.absolute()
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


@contextlib.contextmanager
def _scratch_folder(output_dir: Path | None, is_shared: bool) -> Iterator[Path]:
    """Beside the report, since the system's temporary folder is often memory."""
    if output_dir:
        output_dir.mkdir(parents=True, exist_ok=True)
    if output_dir and not is_shared:  # with other jobs, so any that is there was left by a killed driver
        for stale in output_dir.glob(f"{_SCRATCH}*"):
            shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=output_dir) as folder:
        yield Path(folder).absolute()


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
