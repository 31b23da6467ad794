"""A port that is no torch model: an engine's dump, an ONNX file or a JAX function.

It has values, but no calls. The reference finds its own tensors among those values, and the ones that pair
become the trace.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from ..launch.workers import WorkerLost
from ..sides.room import RoomCheck
from ..sides.sides import Side, Sides
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.formats import AS_BUILT, narrowest
from ..worker.protocol.messages import Prepare, Recorded
from ..worker.protocol.ports import FOREIGN_SOURCES, PairByValue, RunPort
from ..worker.protocol.records import Description, Loaded, Runs, TraceSummary
from ..worker.protocol.schema import Job
from .candidate import Candidate, Yardstick
from .origin import origin_of


class Foreign(Candidate):
    is_torch = expects_reproducers = False

    @classmethod
    def takes(cls, job: Job) -> bool:
        return job.model.source in FOREIGN_SOURCES

    @classmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        return cls(job, scratch / "trace")

    def start(self, sides: Sides) -> None:
        self._worker = sides.worker("candidate", self.job.setup, self.job.model)

    @property
    def is_the_jobs_model(self) -> bool:
        return False

    @property
    def description(self) -> Description:
        return self.summary.side

    def load(self, reference: Side, room: RoomCheck, pair_up: Callable[[], None]) -> Loaded:
        """The port holds its own weights, so the reference's are not varied. Nor are its buffers rounded."""
        self._reference, built = reference, reference.description
        room.check(built.size)
        if not built.can_watch_ops or not built.execution.sees_ops:
            raise SetupError(
                f"model={self.job.model.source} needs an eager reference, on torch 2.1 or later."
            )
        untrained = dict.fromkeys(set(built.state).difference(built.trained), "float32")
        dtypes = ["float32" if self.job.dtype == AS_BUILT else self.job.dtype, built.setup.dtype]
        reference.ask(
            Prepare(str(self.folder), dtypes, untrained, "replayed", built.setup.device != "cpu", [])
        )
        loaded = reference.start_loading(self.folder)()
        side = Description(replace(self.job.setup, dtype=dtypes[0]), {}, {}, True, [], None, built.modules)
        self.stored = TraceSummary(origin_of(self.job), side, loaded, Runs(input_gradients=True, strays=[]))
        return loaded

    def record(
        self, input_gradients: bool, yardstick: Yardstick, after_forward: Callable[[int], None] | None = None
    ) -> None:
        values, as_it_is = self._run()
        side, folder = self.description, self.folder
        request = PairByValue(
            Recorded(values, self.runs.input_gradients),
            values,
            weights=values,
            dtype=side.setup.autocast or side.setup.dtype,
            folder=str(folder / "reference"),
            into=str(folder / trace.LAYERS),
            as_it_is=as_it_is,
            whole=str(folder / trace.WHOLE),
            plain=str(folder / trace.PLAIN),
        )
        self.by_value = paired = self._reference.ask(request)
        if paired.failure:
            raise SetupError(f"The reference raises on this batch.\n{paired.failure.error}")
        self._take_dtype(paired.dtype, "Most of its arrays are")
        self.runs.recordings = [trace.LAYERS, *([trace.WHOLE] if as_it_is else [])]

    def _run(self) -> tuple[str, str | None]:
        """The folders with the port's values, and with its untouched program's outputs if those differ."""
        values, as_it_is = (self.folder / name for name in ("values", "as_it_is"))
        names, workload = self._reference.description.argument_names, str(self.folder / trace.WORKLOAD)
        try:
            ran = self._worker.ask(RunPort(self.job, workload, names, str(values), str(as_it_is)))
            if ran.failure:
                raise WorkerLost("candidate", ran.failure)
        except WorkerLost as lost:
            self.runs.failures[trace.LOST] = lost.failure
            raise
        finally:
            self._worker.close()
        self.description.environment.update(ran.environment)
        self.notes += ran.notes
        self._take_dtype(ran.dtype, "Its weights are")
        return str(values), str(as_it_is) if as_it_is.exists() else None

    def _take_dtype(self, found: str | None, subject: str) -> None:
        setup = self.description.setup
        asked = setup.autocast or setup.dtype
        if found and narrowest(found, asked) != asked:
            setup.dtype = found
            self.notes.append(f"{subject} {found}, so it was judged at that precision.")

    def go_on(self, step: int, reference: Side, others: Sequence[Side]) -> None:
        raise SetupError(f"model={self.job.model.source} has only one step.")
