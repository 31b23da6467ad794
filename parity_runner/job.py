"""One job, from its checked config to its tables."""

import contextlib
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import replace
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
from .judge.gaps import gap
from .launch.workers import Progress, Worker, WorkerLost
from .scratch import scratch_folder
from .tables.tables import Tables
from .verdicts import PASSES
from .wording import some_names
from .worker.protocol.errors import SetupError
from .worker.protocol.schema import Job, Model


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
    job, history, unvaried = _compared_once(job, output_dir, progress, live, varies_all=False)
    outcome = history.decisive.outcome
    if not (unvaried and (outcome.verdict in PASSES or outcome.unseen_phase)):
        return job, history
    if job.load_trace:
        detail = f"The constants {some_names(unvaried)} may hide a fault, and a trace's cannot be varied."
        history.latest.judged.append(gap("forward", "other_weights", detail))
        return job, history
    # The user's own weights have had the first word. Constants may still hide a fault.
    varied = _compared_once(replace(job, save_trace=None), output_dir, progress, live, varies_all=True)[1]
    if outcome.verdict in PASSES and varied.decisive.outcome.verdict in PASSES:
        history.notes.append(f"It also passes with random values in {some_names(unvaried)}.")
        return job, history
    return job, varied


def _compared_once(
    job: Job,
    output_dir: Path | None,
    progress: Progress | None,
    live: Callable[[Model], Worker] | None,
    varies_all: bool,
) -> tuple[Job, History, list[str]]:
    """And the constants that it left as they were."""
    history, unvaried = History(job.tolerance.fail_on), []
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
            cross = CrossChecks(job, sides, candidate, scratch, varies_all)
            Steps(cross, history, output_dir and output_dir.absolute()).run()
            unvaried = cross.match.unvaried if cross.match else []
    except (SetupError, WorkerLost) as error:
        history.latest.error = str(error)
    except OSError as error:
        history.latest.error = f"Cannot use {error.filename or 'the output folder'}: {error.strerror}."
    except Exception:
        history.latest.error = f"parity_runner itself failed; please report this.\n{traceback.format_exc()}"
    return job, history, unvaried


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
