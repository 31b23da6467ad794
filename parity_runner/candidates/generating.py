"""A language model that decodes with its own generate(), cache and padding.

The reference scores the same tokens in one plain pass for each prompt. It finds its tensors among the pieces
that the steps of decoding gave, and those become the trace.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..judge.policy import excused_among
from ..launch.workers import WorkerLost
from ..sides.room import RoomCheck
from ..sides.sides import Side, Sides, arbiter_for
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.generation import Decode, DecodeWidened, InFloat64, Stitch, SurveyWidened
from ..worker.protocol.records import Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job
from .candidate import Yardstick
from .live import Live
from .origin import origin_of


class Generating(Live):
    is_rebuildable = expects_reproducers = False

    @classmethod
    def takes(cls, job: Job) -> bool:
        return job.generate.tokens is not None

    def start(self, sides: Sides) -> None:
        super().start(sides)
        self._sides = sides

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        self._reference, self._loaded = reference, super().load(reference, room, pair_up)
        if not (self.description.can_watch_ops and reference.description.can_watch_ops):
            raise SetupError("generate.tokens needs torch 2.1 or later on both sides.")
        return self._loaded

    @property
    def can_run(self) -> bool:
        """A call cannot be made again alone without its cache."""
        return False

    def record(
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        try:
            runs = self._side.ask(Decode(str(self.folder)))
        except WorkerLost as lost:
            if lost.failure.stage is None:
                raise
            runs = Runs(True, [trace.LAYERS], {lost.failure.stage: lost.failure, trace.LOST: lost.failure})
        loaded = replace(self._loaded, unmatched=[])
        self.stored = TraceSummary(origin_of(self.job), self._side.description, loaded, runs)
        self._side.close()  # the reference needs its memory
        if not runs.failures:
            self._stitch()

    def _stitch(self) -> None:
        tolerance, wide = self.job.tolerance, None
        if tolerance.layer_policy == "calibrated" and tolerance.scale <= 1:  # or else the judge has the word
            with contextlib.suppress(SetupError, WorkerLost):
                wide = self._in_float64()
        stitch = Stitch(str(self.folder), wide.agreeing if wide else None, not (wide and wide.slip))
        self.stitched = replace(self._reference.ask(stitch), in_float64=wide)
        if self.stitched.failure:
            raise SetupError(f"The reference raises on the generated tokens.\n{self.stitched.failure.error}")

    def _in_float64(self) -> InFloat64 | None:
        """Another model may differ on purpose, so only the candidate's own shows that decoding is wrong."""
        job, folder, reference = self.job, str(self.folder), self._reference
        setup, own = arbiter_for(job.setup), reference
        if job.reference.model or setup != reference.setup:
            own = self._sides.start("arbiter", setup, job.model)
            own.start_loading(self.folder)()
        if not own.ask(DecodeWidened(folder)):
            return None
        survey = SurveyWidened(folder, excused_among(job.tolerance, self.description.modules))
        found = reference.ask(survey) if own is not reference and reference.description.is_arbiter else None
        found = found if found and not found.slip else own.ask(survey)
        if own is not reference:
            own.close()
        return found
