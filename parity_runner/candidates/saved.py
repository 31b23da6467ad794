"""A trace that was recorded earlier, or on another computer, for `load_trace`."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from ..sides.room import RoomCheck
from ..sides.sides import Side
from ..wording import some_names
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.records import Loaded, TraceSummary
from ..worker.protocol.schema import Job, Optimizer, Setup
from .candidate import Candidate
from .origin import origin_of

_FIXED_BY_THE_TRACE = (
    *("batch_size", "image_size", "input_scale", "input_layout", "gradient_layout", "seed", "mode"),
    *("backward", "repeats", "steps", "clip_grad_norm", "loss_scale", "check_overwrites"),
)


class Saved(Candidate):
    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        trace.verify(str(folder))
        self._read(folder)
        self.job, self.notes = _job_as_recorded(job, self.summary)

    @classmethod
    def takes(cls, job: Job) -> bool:
        return bool(job.load_trace)

    @classmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        return cls(job, Path(job.load_trace or ""))

    def _read(self, folder: Path) -> None:
        answers = folder / trace.EXPERIMENTS
        self.folder, self.stored = folder, trace.load_summary(str(folder))
        self.answers = json.loads(answers.read_text()) if answers.exists() else {}

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        room.check(reference.description.size)
        pair_up()
        loaded, own = reference.start_loading(self.folder)(), self.description.state
        # A weight that the trace's model lists, but its workload lacks, was kept unshared on purpose.
        lone = [e.name for e in loaded.unmatched if e.is_parameter and not (e.here and e.name in own)]
        if lone and not self.job.reference.model:
            raise SetupError(f"The trace is of another model: only one of the two has {some_names(lone)}.")
        self._take_code_from(reference)
        return loaded

    @property
    def shares_weights(self) -> bool | None:
        """A job that judges a trace need not have the checkpoint, since the trace holds it."""
        job, had_checkpoint = self.job, self.summary.origin.job.model.weights
        if job.share_weights is None and had_checkpoint and not (job.reference.model or job.model.weights):
            return True
        return job.share_weights

    @property
    def is_the_jobs_model(self) -> bool:
        """A trace's own arguments are never used, as they could name code to run."""
        return self.summary.origin.job.model.args == self.job.model.args

    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        if not (self.folder_of(step) / trace.CAPTURE).exists():
            raise SetupError(f"The trace ends after step {step - 1}.")
        last = self.recording(trace.LAYERS)
        self._read(self.folder_of(step))
        self._take_code_from(reference)
        for side in (reference, *others):
            side.go_on(self.folder, last)

    def _take_code_from(self, reference: Side) -> None:
        """Have reproducers use this job's model and keys, and never code that the trace names."""
        self.description.setup = _with_own_code(self.description.setup, self.job)
        self.description.recipe = None if self.job.reference.model else reference.description.recipe


def _job_as_recorded(job: Job, summary: TraceSummary) -> tuple[Job, list[str]]:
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
    """Take `imports`, `env` and `compile.options` from the job: a trace must not choose code to run."""
    compile_keys = replace(setup.compile, options=job.compile.options)
    return replace(setup, imports=job.imports, env=job.env, compile=compile_keys)


def _optimizer_as_recorded(job: Job, recorded: Optimizer) -> Optimizer:
    """The trace's optimizer. One that names the user's code is refused, unless this job names it too."""
    if job.has_optimizer and recorded.name == "none":
        raise SetupError("The trace was recorded without an optimizer, so it has no update to judge.")
    may_name_code = recorded._target_ or (recorded.name == "file" and recorded.args)
    if may_name_code and recorded != job.optimizer and not job.reference.optimizer.name:
        raise SetupError(
            f"The trace was recorded with {recorded._target_ or 'optimizer=file'} and the arguments "
            f"{recorded.args}. A trace cannot name code to run, so repeat its optimizer's keys."
        )
    return recorded
