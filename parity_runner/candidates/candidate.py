"""What every kind of candidate offers: a trace for each step, and answers to questions if it can give any."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from ..sides.room import RoomCheck
from ..sides.sides import RunsScript, Side, Sides
from ..worker.protocol import trace
from ..worker.protocol.messages import Recorded, Reply, Request
from ..worker.protocol.records import BuiltWeights, Description, Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job

Yardstick = Callable[[], Side]  # gives an idle side that shows how many calls and ops a pass should need


class Candidate(ABC):
    """The defaults suit one that is only a trace, and can run nothing."""

    # Whether the job's model can be built again here as the candidate was: eagerly, or with other weights.
    is_rebuildable: ClassVar[bool] = False

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job  # as it is run, which a candidate may have a say in
        self.folder = self.first_folder = folder  # of the present step's trace, and of the first's
        self.stored: TraceSummary | None = None  # once there is a trace
        self.answers: dict[str, Any] = {}  # by label, for a saved trace to keep
        self.notes: list[str] = []  # for the report

    @classmethod
    @abstractmethod
    def takes(cls, job: Job) -> bool:
        """Whether the job asks for this kind."""

    @classmethod
    @abstractmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        """`scratch` is a folder that lasts as long as the job, and `cleanup` runs when that ends."""

    # The job's beginning

    def start(self, sides: Sides) -> None:  # noqa: B027
        """Begin to build the model, and return, so that the reference builds its own meanwhile."""

    @abstractmethod
    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        """Call `pair_up`, and give both sides the weights and the batch. Returns the reference's reply."""

    def built_weights(self) -> BuiltWeights | None:
        """None if it cannot describe them. Both sides then take the trace's."""
        return self.description.weights

    @property
    def shares_weights(self) -> bool | None:
        """As the key `share_weights`."""
        return self.job.share_weights

    @property
    def settled(self) -> Loaded | None:
        """What was chosen before this job began, such as the constants that were varied."""
        return self.summary.loaded

    @property
    def is_the_jobs_model(self) -> bool:
        """Whether a side that builds the job's model gets this candidate's."""
        return True

    def keep(self, request: Request[None]) -> None:  # noqa: B027
        """A setting for the rest of the job, such as where its batch lies."""

    # Each step

    def record(  # noqa: B027
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        """Make this step's trace. `after_forward` is told its size so far, while the recording goes on."""

    @property
    def can_run(self) -> bool:
        return False

    def ask(self, request: Request[Reply]) -> Reply | None:
        """None if it cannot run."""
        return None

    @property
    def run_script(self) -> RunsScript | None:
        """How to try a reproducer under its set-up."""
        return None

    def finish_step(self) -> None:  # noqa: B027
        """Once the step has been compared, or has failed to be."""

    @abstractmethod
    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        """To that step, and take those sides along."""

    # Its trace

    @property
    def summary(self) -> TraceSummary:
        assert self.stored is not None
        return self.stored

    @property
    def description(self) -> Description:
        return self.summary.side

    @property
    def runs(self) -> Runs:
        return self.summary.runs

    def recording(self, name: str) -> Recorded:
        """One of this step's, such as `trace.LAYERS`."""
        return Recorded(str(self.folder / name), self.runs.input_gradients and name != trace.OWN)

    def folder_of(self, step: int) -> Path:
        return Path(trace.folder_of_step(str(self.first_folder), step))
