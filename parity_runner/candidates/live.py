"""A candidate that runs now, in a worker. Under `compare` and `watch`, that is the caller's process."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from ..launch.workers import WorkerLost
from ..sides.room import RoomCheck, builds_in_turn
from ..sides.sides import RunsScript, Side, Sides
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import DescribeWeights, Prepare, RecordTrace, Reply, Request
from ..worker.protocol.optimizers import candidate_optimizer
from ..worker.protocol.records import BuiltWeights, Description, Loaded
from ..worker.protocol.schema import Job
from .candidate import Candidate, Yardstick
from .loops import LoopWatch
from .origin import origin_of


class Live(Candidate):
    is_rebuildable = True
    _side: Side

    @classmethod
    def takes(cls, job: Job) -> bool:
        return True

    @classmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        return cls(job, scratch / "trace")

    @classmethod
    def of(cls, side: Side, job: Job, scratch: Path) -> Self:
        """Treat a side that has already loaded, such as the reference, as a candidate."""
        candidate = cls(job, scratch / side.role)
        candidate._side = side
        return candidate

    def start(self, sides: Sides) -> None:
        self._side = sides.start("candidate", self.job.setup, self.job.model)
        self._side.optimizer = candidate_optimizer(self.job)

    @property
    def description(self) -> Description:
        return self.stored.side if self.stored else self._side.description

    @property
    def settled(self) -> None:
        return None

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        is_large = self._side.builds_a_large_model()
        if is_large and builds_in_turn(self.job):
            return self._load_in_turn(reference, room)
        if is_large:
            room.rehearse()
        room.check(self.description.size)
        pair_up()
        self._prepare(self.description, reference, room)
        loading = [side.start_loading(self.folder) for side in (self._side, reference)]
        return [finish() for finish in loading][-1]

    def _load_in_turn(self, reference: Side, room: RoomCheck) -> Loaded:
        """Load with one built model in memory at a time. They are equal, so one describes both."""
        self._side.postpone()
        room.rehearse()
        room.check(reference.description.size)
        self._prepare(replace(reference.description, setup=self._side.setup), reference, room)
        loaded = reference.start_loading(self.folder)()
        self._load_alone()
        return loaded

    def _load_alone(self) -> None:
        self._side.start_loading(self.folder)()

    def _prepare(self, built: Description, reference: Side, room: RoomCheck) -> None:
        theirs = reference.description
        request = Prepare.between(str(self.folder), built, theirs.setup, theirs.can_watch_ops)
        keywords = built.argument_names if self.job.reference.model else None
        is_large_batch = reference.ask(replace(request, partners=reference.partners, keywords=keywords))
        if is_large_batch:
            room.rehearse()

    def built_weights(self) -> BuiltWeights:
        """The worker also stores the answer in its trace."""
        dtypes = [self.job.dtype, self.job.reference.dtype]
        return self._side.ask(DescribeWeights(dtypes, self.description.built_dtypes))

    def keep(self, request: Request[None]) -> None:
        self._side.keep(request)

    def record(
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        worker, failures, is_candidate = self._side.worker, {}, self._side.role == "candidate"
        loops = LoopWatch(worker, yardstick)
        try:
            reply = worker.send(
                RecordTrace(str(self.folder), input_gradients, origin_of(self.job), is_candidate)
            )
            if after_forward and (size := worker.wait_for("forward_bytes")):
                after_forward(size)
            reply()
        except WorkerLost as lost:
            if lost.failure.stage is None:
                raise
            failures = {lost.failure.stage: lost.failure, trace.LOST: lost.failure}
        self.stored = trace.load_summary(str(self.folder))
        self.runs.failures.update(failures)
        loops.finish(self.runs, self.folder)

    @property
    def can_run(self) -> bool:
        return self._side.is_usable

    @property
    def risks_callers_device(self) -> bool:
        return self._side.setup.device != "cpu" and not self._side.is_replaceable

    def ask(self, request: Request[Reply]) -> Reply | None:
        """Losing the worker in an experiment costs that experiment, and not the verdict."""
        try:
            return self._side.ask(request) if self.can_run else None
        except WorkerLost as error:
            self.notes.append(str(error))
            return None

    @property
    def run_script(self) -> RunsScript:
        """If the candidate has hung once, every reproducer is run as one that may hang."""
        has_hung = any(failure.cause == "hung" for failure in self.runs.failures.values())
        return lambda script, may_hang: self._side.run_script(script, may_hang or has_hung)

    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        if not self._side.is_original:
            raise SetupError(
                f"An experiment in step {step - 1} ended the candidate, and its state went with it."
            )
        last, earlier, self.folder = self.recording(trace.LAYERS), self.folder, self.folder_of(step)
        self.stored, self.answers, self.notes = None, {}, []
        reference.go_on(self.folder, last, prepares_from=earlier)
        self._side.go_on(self.folder)
        for side in others:
            side.go_on(self.folder, last)
        self._leave(earlier)

    def _leave(self, earlier: Path) -> None:
        """Delete a finished step's recordings, but not the later steps, which lie in step 1's folder."""
        is_first = earlier == self.first_folder
        for part in earlier.iterdir() if is_first else [earlier]:
            if part.is_dir() and part.name != trace.STEPS:
                shutil.rmtree(part)
