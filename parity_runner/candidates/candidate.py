"""What every kind of candidate offers: a trace for each step, and answers to questions if it can give any."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from ..sides.room import RoomCheck
from ..sides.sides import RunsScript, Side, Sides
from ..worker.protocol import trace
from ..worker.protocol.generation import Stitched
from ..worker.protocol.messages import Recorded, Reply, Request
from ..worker.protocol.ports import PairedByValue
from ..worker.protocol.ranks import Assembled
from ..worker.protocol.records import BuiltWeights, Description, Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job

Yardstick = Callable[[], Side]  # gives an idle side, to count the calls and ops of a healthy pass


class BatchParts(NamedTuple):
    key: str  # the job's key that splits the batch
    parts: int


class Candidate(ABC):
    """The side under test. The default methods suit a candidate that is only a trace, and cannot run."""

    # Whether the job's model can be built again here as the candidate was: eagerly, or with other weights.
    is_rebuildable: ClassVar[bool] = False
    # Whether it is a torch program. Any other has no calls of its own, for a trial or a reproducer to make.
    is_torch: ClassVar[bool] = True
    # Whether a script in one process can usually show its faults, so that the lack of one is worth a note.
    expects_reproducers: ClassVar[bool] = True

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job  # the job as it really runs: a saved trace overrides some keys
        self.folder = self.first_folder = folder  # the traces of the current step and of step 1
        self.stored: TraceSummary | None = None  # None until this step has been recorded
        self.answers: dict[str, Any] = {}  # results of experiments by label, kept in a saved trace
        self.notes: list[str] = []  # for the report
        self.by_value: PairedByValue | None = None  # if its trace was made by pairing its values
        self.assembled: Assembled | None = None  # if its trace was put together from several ranks'
        self.stitched: Stitched | None = None  # if it was put together from steps of decoding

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
        """Its weights as they were built. If None, both sides simply load the trace's weights."""
        return self.description.weights

    @property
    def shares_weights(self) -> bool | None:
        """The value of the key `share_weights` that holds for this candidate."""
        return self.job.share_weights

    @property
    def settled(self) -> Loaded | None:
        """What a saved trace fixed when it was recorded, such as the varied constants. None if live."""
        return self.summary.loaded

    @property
    def is_the_jobs_model(self) -> bool:
        """Whether building `job.model` here gives the same model as this candidate's."""
        return True

    @property
    def batch_parts(self) -> BatchParts:
        """The parts that it runs the batch in, for which it needs the batch's layout."""
        return BatchParts("micro_batches", self.job.micro_batches)

    def keep(self, request: Request[None]) -> None:  # noqa: B027
        """Apply a setting, such as the batch's layout, for the rest of the job."""

    # Each step

    def record(  # noqa: B027
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        """Make this step's trace. `after_forward` is told its size so far, while the recording goes on."""

    @property
    def can_run(self) -> bool:
        return False

    @property
    def risks_callers_device(self) -> bool:
        """Whether it runs on a GPU in the caller's process, which one failed assert there would ruin."""
        return False

    def ask(self, request: Request[Reply]) -> Reply | None:
        """Send the candidate a request. Returns None if it cannot run."""
        return None

    @property
    def run_script(self) -> RunsScript | None:
        """A function that runs a reproducer under the candidate's set-up, if that is possible here."""
        return None

    def finish_step(self) -> None:  # noqa: B027
        """Called after each step's comparison, even one that raised."""

    @abstractmethod
    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        """Advance to training step `step`, together with the reference and the other sides."""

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
        """One of the current step's recordings, such as `trace.LAYERS`."""
        return Recorded(str(self.folder / name), self.runs.input_gradients and name != trace.OWN)

    def folder_of(self, step: int) -> Path:
        return Path(trace.folder_of_step(str(self.first_folder), step))
