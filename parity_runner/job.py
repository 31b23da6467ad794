"""One job, from its checked config to its tables."""

import contextlib
import time
import traceback
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from .comparison.checks.cross_checks import CrossChecks
from .comparison.history import History
from .comparison.report.rows import tables_of
from .comparison.result import Result
from .comparison.sides.recorded_side import RecordedSide
from .comparison.sides.saved_trace import job_as_recorded, trace_destination
from .comparison.sides.sides import Sides
from .comparison.steps import Steps
from .config.schema import Job, Model
from .launch.workers import Progress, Worker, WorkerLost
from .scratch import scratch_folder
from .tables.tables import Tables
from .worker.protocol.errors import SetupError


def run_job(
    job: Job,
    output_dir: Path | None,
    progress: Progress | None = None,
    live: Callable[[Model], Worker] | None = None,
) -> Tables:
    """Whatever goes wrong becomes a verdict. Reproducers and kept tensors go to `output_dir`.

    `live` supplies workers in this process, for models that exist nowhere else.
    """
    started = time.time()
    return finished_tables(*compared(job, output_dir, progress, live), started, output_dir)


def compared(
    job: Job, output_dir: Path | None, progress: Progress | None, live: Callable[[Model], Worker] | None
) -> tuple[Job, History]:
    """The job as it was run, which a loaded trace has a say in, and what was found."""
    history = History(job.tolerance.fail_on)
    try:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder(output_dir))
            if job.load_trace:
                candidate = RecordedSide.saved(Path(job.load_trace))
                job, candidate.notes = job_as_recorded(job, candidate.summary)
            elif job.save_trace:
                candidate = RecordedSide(stack.enter_context(trace_destination(Path(job.save_trace))))
                stack.callback(candidate.seal)
            else:
                candidate = RecordedSide(scratch / "trace")
            sides = stack.enter_context(Sides(job, scratch, progress or (lambda step: None), live))
            Steps(
                CrossChecks(job, sides, candidate, scratch), history, output_dir and output_dir.absolute()
            ).run()
    except (SetupError, WorkerLost) as error:
        history.latest.error = str(error)
    except OSError as error:
        history.latest.error = f"Cannot use {error.filename or 'the output folder'}: {error.strerror}."
    except Exception:
        history.latest.error = f"parity_runner itself failed; please report this.\n{traceback.format_exc()}"
    return job, history


def error_tables(job: Job, message: str, output_dir: Path) -> Tables:
    return finished_tables(job, History((), Result(error=message)), time.time(), output_dir)


def finished_tables(job: Job, history: History, started: float, output_dir: Path | None) -> Tables:
    run = {
        "run_id": uuid.uuid4().hex[:12],
        "started_at": datetime.fromtimestamp(started, UTC),
        "duration_s": time.time() - started,
        "output_dir": output_dir and str(output_dir.absolute()),
    }
    return tables_of(job, history, run)
