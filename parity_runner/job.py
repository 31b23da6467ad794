"""One job, from its checked config to its tables."""

import contextlib
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from .candidates import candidate_for
from .comparison.bench import Bench
from .comparison.findings import Findings
from .comparison.history import History
from .comparison.report.rows import tables_of
from .comparison.result import Result
from .comparison.steps import Steps
from .judge.gaps import gap
from .launch.workers import Progress, Worker, WorkerLost
from .scratch import scratch_folder
from .sides.room import RoomCheck
from .sides.sides import Sides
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
    """Run the comparison. Returns the job as it ran (a loaded trace overrides keys) and the findings."""
    job, history, unvaried = _compared_once(job, output_dir, progress, live, varies_all=False)
    if not (unvaried and _may_hide_a_fault(history)):
        return job, history
    # The user's own weights showed no fault, but constants may hide one. Run again with those varied.
    varied = _compared_once(replace(job, save_trace=None), output_dir, progress, live, varies_all=True)[1]
    if all(each.decisive.outcome.verdict in PASSES for each in (history, varied)):
        history.notes.append(f"It also passes with random values in {some_names(unvaried)}.")
        return job, history
    return job, varied


def _may_hide_a_fault(history: History) -> bool:
    outcome = history.decisive.outcome
    return outcome.verdict in PASSES or outcome.unseen_phase is not None


def _compared_once(
    job: Job,
    output_dir: Path | None,
    progress: Progress | None,
    live: Callable[[Model], Worker] | None,
    varies_all: bool,
) -> tuple[Job, History, list[str]]:
    """As `compared`, and also returns the names of the constants that it left unvaried."""
    history, unvaried = History(job.tolerance.fail_on), []
    try:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder(output_dir))
            candidate = candidate_for(job, scratch, stack)
            job = candidate.job
            sides = stack.enter_context(Sides(job, scratch, progress or (lambda step: None), live))
            room, bench = RoomCheck(job, sides, scratch), Bench(candidate, sides, scratch)
            Steps(bench, history, output_dir and output_dir.absolute()).run(room, varies_all)
            unvaried = bench.correspondence.unvaried
            if unvaried and _may_hide_a_fault(history) and candidate.settled:
                detail = (
                    f"The constants {some_names(unvaried)} may hide a fault, and a trace's cannot be varied."
                )
                history.latest.take(Findings([gap("forward", "other_weights", detail)]))
                unvaried = []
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
