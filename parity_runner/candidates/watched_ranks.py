"""A step that the ranks of the user's own job have recorded, under `watch`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from ..sides.room import RoomCheck
from ..sides.sides import Side
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import Prepare
from ..worker.protocol.records import Description, Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job
from .candidate import Candidate, Yardstick
from .origin import origin_of
from .ranks import assembled


class WatchedRanks(Candidate):
    """`job.model.path` is the folder of the ranks' recordings. The reference already has their weights."""

    expects_reproducers = False

    @classmethod
    def takes(cls, job: Job) -> bool:
        return job.ranks > 1 and job.model.source == "live"

    @classmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        return cls(job, scratch / "trace")

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        self._reference, built = reference, reference.description
        dtypes = dict.fromkeys(set(built.state).difference(built.trained), "float32")
        sides = [self.job.dtype, built.setup.dtype]
        reference.ask(Prepare(str(self.folder), sides, dtypes, "replayed", self.job.device != "cpu", []))
        loaded = reference.start_loading(self.folder)()
        side = Description(self.job.setup, built.environment, {}, True, [], None, built.modules, built.state)
        self.stored = TraceSummary(origin_of(self.job), side, loaded, Runs(False, [trace.LAYERS], strays=[]))
        return loaded

    def record(
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        self.assembled = assembled(self, self._reference, str(self.job.model.path))

    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        raise SetupError("A watched step is checked by itself.")
