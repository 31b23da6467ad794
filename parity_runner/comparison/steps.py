"""A job's steps: starting the sides, comparing each step, and taking every side on to the next."""

import shutil
from pathlib import Path

from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import FollowStep, PrepareNext
from .checks.cross_checks import CrossChecks
from .checks.culprits import Culprits
from .checks.drift import FreeTraining
from .checks.micro_batches import share_batch_layout
from .history import History
from .opening import Opening
from .result import Result
from .run import Comparison
from .sides.optimizers import candidate_optimizer, reference_optimizer
from .sides.saved_trace import take_code_from


class Steps:
    def __init__(self, cross: CrossChecks, history: History, output_dir: Path | None) -> None:
        self._cross, self._job, self._history, self._output_dir = cross, cross.job, history, output_dir
        self._first, self._scratch = cross.candidate, cross.scratch
        self._opening_notes: list[str] = []
        self._free: FreeTraining | None = None
        self._saved_bytes = 0

    def run(self) -> None:
        history = self._history
        self._enter(1)
        self._open(history.latest)
        for step in range(1, self._job.steps + 1):
            if step > 1:
                history.begin(self._result_for(step))
                self._go_on(step)
            if self._job.load_trace:
                take_code_from(self._job, self._reference.description, self._cross.candidate.description)
            result, is_explained = history.latest, not history.has_failed
            result.notes = [*self._opening_notes, *self._of_batch.notes]
            result.judged += self._of_batch.judged
            result.culprits = Culprits(self._output_dir if is_explained else None, is_explained)
            comparison = Comparison(self._cross, self._reference, self._reference_loaded, result)
            try:
                comparison.run(self._free)
            finally:
                self._keep_trace()
            if result.crash or result.error:
                break

    def _enter(self, step: int) -> None:
        cross = self._cross
        cross.scratch = self._scratch / f"step-{step}"
        cross.scratch.mkdir()
        cross.sides.step = step
        cross.candidate = self._first.at_step(step)

    def _result_for(self, step: int) -> Result:
        earlier = self._history.latest
        return Result(step, batch_size=earlier.batch_size, environments=earlier.environments)

    def _open(self, result: Result) -> None:
        opening = Opening(self._cross, result)
        self._reference, self._reference_loaded = opening.reference, opening.load()
        self._opening_notes = result.notes
        self._of_batch = share_batch_layout(self._cross, self._reference)
        self._prepare_training()

    def _prepare_training(self) -> None:
        job, cross = self._job, self._cross
        if job.has_optimizer:
            if cross.candidate.side:
                cross.candidate.side.ask(candidate_optimizer(job))
            self._reference.ask(reference_optimizer(job))
        if job.steps > 1:
            cross.start_followers(self._reference)
        if job.has_optimizer and job.steps > 1 and job.end_to_end:
            self._free = FreeTraining(cross, self._scratch / "free")
            self._history.notes = self._free.notes

    def _keep_trace(self) -> None:
        if self._job.save_trace:
            self._cross.candidate.store()

    def _go_on(self, step: int) -> None:
        cross, job = self._cross, self._job
        earlier, earlier_scratch, candidate = cross.candidate, cross.scratch, cross.candidate.side
        if candidate and not candidate.is_original:
            raise SetupError(
                f"An experiment in step {step - 1} ended the candidate, and its state went with it."
            )
        self._enter(step)
        followers = [self._reference, *cross.followers]
        for side in followers:
            is_anchored = side is self._reference or side.description.is_arbiter
            side.ask(FollowStep(earlier.recording(trace.LAYERS), is_anchored))
        if candidate:
            self._reference.ask(PrepareNext(str(earlier.folder), str(cross.candidate.folder)))
        for side in filter(None, [candidate, *followers]):
            side.go_on(cross.candidate.folder)
        shutil.rmtree(earlier_scratch)
        if job.save_trace:
            self._saved_bytes += earlier.size
            if self._saved_bytes > job.max_trace_gb * 1e9:
                raise SetupError(
                    f"The trace passed max_trace_gb={job.max_trace_gb:g}. Lower steps or raise the limit."
                )
        elif not job.load_trace:
            earlier.delete()
