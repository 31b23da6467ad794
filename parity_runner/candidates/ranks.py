"""A model that is spread over several processes with torch.distributed.

Each rank records its own pieces of the tensors. The reference, on one device, finds how they fit together,
and the whole tensors become the trace.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..judge.policy import excused_among
from ..launch.group import RanksLost
from ..launch.workers import WorkerLost
from ..sides.room import RoomCheck
from ..sides.sides import Side, Sides, arbiter_for
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import Reply, Request
from ..worker.protocol.ranks import (
    SPLIT_THE_BATCH,
    Assemble,
    Assembled,
    RankGoOn,
    RankRuns,
    RecordRank,
    RunRank,
    Spread,
)
from ..worker.protocol.records import Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job, Setup
from .candidate import BatchParts, Candidate, Yardstick
from .live import Live
from .origin import origin_of

_OWN, _WIDENED = "ranks", "widened"  # subfolders of a step's trace


class Ranks(Live):
    is_rebuildable = expects_reproducers = False

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        self._settings: list[Request[None]] = []
        self._spread: list[Side] = []
        self._widened: Side | None = None

    @classmethod
    def takes(cls, job: Job) -> bool:
        return job.ranks > 1

    def start(self, sides: Sides) -> None:
        super().start(sides)
        self._sides = sides

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        self._reference, self._loaded = reference, super().load(reference, room, pair_up)
        if self._scheme == "file" and not self.description.has_parallelize:
            raise SetupError("parallel=file needs a model file that defines parallelize(model).")
        if not (reference.description.can_watch_ops and reference.description.execution.sees_ops):
            raise SetupError("ranks needs an eager reference, on torch 2.1 or later.")
        return self._loaded

    @property
    def _scheme(self) -> str:
        return self.job.parallel or ("file" if self.description.has_parallelize else "ddp")

    @property
    def batch_parts(self) -> BatchParts:
        return BatchParts("ranks", self.job.ranks if self._scheme in SPLIT_THE_BATCH else 1)

    def keep(self, request: Request[None]) -> None:
        super().keep(request)
        self._settings.append(request)

    @property
    def can_run(self) -> bool:
        """A call with collectives in it cannot be made again alone."""
        return False

    def record(
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        loaded = replace(self._loaded, unmatched=[])
        self.stored = TraceSummary(origin_of(self.job), self._side.description, loaded, Runs(False))
        self.runs.recordings, own = [trace.LAYERS], str(self.folder / _OWN)
        try:
            self._ask(self._side, RecordRank(own))
            ran = self._ask(self._side, RunRank(own))
        except RanksLost as lost:
            self._give_up(lost)
        else:
            self._assemble(ran)

    def _ask(self, side: Side, request: Request[Reply]) -> Reply:
        if side not in self._spread:
            self._spread.append(side)
            store = self.first_folder.parent / f"store-{len(self._spread)}"
            side.ask(Spread(str(store), self._scheme))
        return side.ask(request)

    def _give_up(self, lost: RanksLost) -> None:
        failure = lost.failure
        if failure.stage is None and lost.is_unanimous:
            raise SetupError(f"The model cannot be spread with parallel={self._scheme}.\n{failure.error}")
        is_observers = failure.stage == trace.LAYERS and failure.cause == "raised" and self._runs_unobserved()
        self.runs.failures[trace.LAYERS if is_observers else trace.LOST] = replace(
            failure, stage=trace.LAYERS
        )
        for name in (trace.LAYERS, trace.PLAIN, trace.UPDATE):
            trace.write_empty(self.folder / name)

    def _runs_unobserved(self) -> bool:
        side = self._another("candidate", self.job.setup)
        try:
            self._ask(side, RunRank(str(self.folder / _OWN)))
        except RanksLost:
            return False
        side.close()
        return True

    def _another(self, role: str, setup: Setup) -> Side:
        side = self._sides.start(role, setup, self.job.model)
        side.optimizer = self._side.optimizer if self.job.clip_grad_norm else None
        side.start_loading(self.folder)()
        for request in self._settings:
            side.keep(request)
        return side

    def _assemble(self, ran: RankRuns) -> None:
        job, runs = self.job, self.runs
        is_widened = _asks_formulas(job) and self.description.dtype != "float64"
        widened = self._record_widened() if is_widened else None
        for side in self._spread if job.steps == 1 else ():  # the reference needs their memory
            side.close()
        self.assembled = found = assembled(self, self._reference, str(self.folder / _OWN), widened, ran.runs)
        runs.strays, runs.distinct, runs.runs = found.strays, found.distinct, len(ran.runs)
        runs.loss, runs.warnings, runs.adaptations = ran.loss, ran.warnings, ran.notes

    def _record_widened(self) -> str | None:
        """Record the step on as many ranks in float64. None if the model cannot run so."""
        job, folder = self.job, str(self.folder / _WIDENED)
        with contextlib.suppress(SetupError, WorkerLost):
            if self.folder == self.first_folder:
                setup = replace(arbiter_for(job.setup), ranks=job.ranks, parallel=job.parallel)
                self._widened = self._another("ranks in float64", setup)
            if self._widened and self._widened.is_original:
                self._ask(self._widened, RecordRank(folder, follows=str(self.folder / _OWN)))
                return folder
        return None

    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        if not self._side.is_original:
            raise SetupError(f"The ranks could not be observed in step {step - 1}, and so cannot go on.")
        last, earlier, self.folder = self.recording(trace.LAYERS), self.folder, self.folder_of(step)
        self.stored, self.assembled, self.answers, self.notes = None, None, {}, []
        reference.go_on(self.folder, last, prepares_from=earlier)
        self._side.ask(RankGoOn(str(self.folder)))
        if self._widened and self._widened.is_original:
            self._widened.ask(RankGoOn(str(self.folder), takes_state_from=str(earlier / _OWN)))
        for side in others:
            side.go_on(self.folder, last)
        self._leave(earlier)


def _asks_formulas(job: Job) -> bool:
    """Whether any difference in float64 is a fault. A looser policy leaves that to the judge."""
    return (
        job.tolerance.policy == "calibrated" and job.tolerance.scale <= 1 and job.reference.dtype == "float64"
    )


def assembled(
    candidate: Candidate, reference: Side, folder: str, widened: str | None = None, runs: Sequence[str] = ()
) -> Assembled:
    """Have the reference write the candidate's trace from the ranks' recordings in `folder`."""
    job = candidate.job
    excused = excused_among(job.tolerance, reference.description.modules)
    has_update = job.has_optimizer or job.steps > 1
    found = reference.ask(
        Assemble(str(candidate.folder), folder, widened, _asks_formulas(job), list(runs), has_update, excused)
    )
    if found.failure:
        raise SetupError(f"The reference raises on this batch.\n{found.failure.error}")
    return found
