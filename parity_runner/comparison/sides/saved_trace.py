"""Saving a candidate's trace, and taking one up again."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...scratch import scratch_folder
from ...wording import some_names
from ...worker.protocol.errors import SetupError
from ...worker.protocol.records import Description, Origin, TraceSummary, Unmatched
from ...worker.protocol.schema import Job, Model, Optimizer, Setup
from ...worker.protocol.trace import MANIFEST

_FIXED_BY_THE_TRACE = (
    *("batch_size", "image_size", "input_scale", "input_layout", "gradient_layout", "seed", "mode"),
    *("backward", "repeats", "steps", "clip_grad_norm", "loss_scale", "check_overwrites"),
)


def model_label(model: Model) -> str:
    return (
        Path(model.path).name if model.source == "file" and model.path else model.name or model._target_ or ""
    )


def origin_of(job: Job) -> Origin:
    path = Path(job.model.path) if job.model.source == "file" and job.model.path else None
    text = path.read_bytes().replace(b"\r\n", b"\n") if path and path.is_file() else None
    return Origin(job, model_label(job.model), hashlib.sha256(text).hexdigest() if text else None)


def job_as_recorded(job: Job, summary: TraceSummary) -> tuple[Job, list[str]]:
    """The job with the trace's own candidate and batch, and notes on it."""
    now, then = origin_of(job), summary.origin
    setup = _with_own_code(summary.side.setup, job)
    same_file = now.model_digest and now.model_digest == then.model_digest
    if now.model_label != then.model_label and not same_file:
        raise SetupError(f"The trace is of another model: {then.model_label}, and not {now.model_label}.")
    recorded = replace(job, **vars(setup), **{name: getattr(then.job, name) for name in _FIXED_BY_THE_TRACE})
    recorded.optimizer = _optimizer_as_recorded(job, then.job.optimizer)
    notes = []
    if now.model_digest != then.model_digest:
        notes.append("The model file has changed since the trace was recorded.")
    if left_out := [name for name in summary.side.setup.imports if name not in job.imports]:
        notes.append(f"The trace's `imports` had {some_names(left_out)}. Reproducers import only this job's.")
    return recorded, notes


def _with_own_code(setup: Setup, job: Job) -> Setup:
    """Each of these keys can name code to load or a program to start, so the trace has no say in them."""
    compile_keys = replace(setup.compile, options=job.compile.options)
    return replace(setup, imports=job.imports, env=job.env, compile=compile_keys)


def take_code_from(job: Job, reference: Description, loaded: Description) -> None:
    """The loaded trace's reproducers are then built from this job's own model and keys."""
    loaded.setup = _with_own_code(loaded.setup, job)
    loaded.recipe = None if job.reference.model else reference.recipe


def _optimizer_as_recorded(job: Job, recorded: Optimizer) -> Optimizer:
    """Loading runs no code, so a trace may name none, nor give arguments to code that is not torch's."""
    if job.has_optimizer and recorded.name == "none":
        raise SetupError("The trace was recorded without an optimizer, so it has no update to judge.")
    may_name_code = recorded._target_ or (recorded.name == "file" and recorded.args)
    if may_name_code and recorded != job.optimizer and not job.reference.optimizer.name:
        raise SetupError(
            f"The trace was recorded with {recorded._target_ or 'optimizer=file'} and the arguments "
            f"{recorded.args}. A trace cannot name code to run, so repeat its optimizer's keys."
        )
    return recorded


def refuse_other_parameters(unmatched: list[Unmatched]) -> None:
    if names := [each.name for each in unmatched if each.is_parameter]:
        raise SetupError(f"The trace is of another model: only one of the two has {some_names(names)}.")


@contextlib.contextmanager
def trace_destination(target: Path) -> Iterator[Path]:
    """A folder to record in, which becomes `target` if it is sealed."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SetupError(f"save_trace={target} already exists. Remove it or name another folder.")
    with contextlib.ExitStack() as stack:
        try:
            recorded = stack.enter_context(scratch_folder(target.parent)) / "trace"
        except OSError as error:
            raise SetupError(f"save_trace={target} cannot be written: {error.strerror}.") from None
        try:
            yield recorded
        finally:
            if (recorded / MANIFEST).exists():
                recorded.replace(target)
