"""A side under examination: its trace, and its worker if that is still there."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...launch.workers import WorkerLost
from ...worker.protocol import trace
from ...worker.protocol.codec import encoded
from ...worker.protocol.errors import SetupError
from ...worker.protocol.messages import Recorded, RecordStep, RecordTrace, Reply, Request
from ...worker.protocol.records import Description, Failure, Origin, Runs, TraceSummary
from .sides import RunsScript, Side


@dataclass
class RecordedSide:
    folder: Path
    side: Side | None = None
    stored: TraceSummary | None = None  # once there is a trace
    # The results of experiments that need the live side, by request. A saved trace keeps them.
    answers: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def saved(cls, folder: Path) -> "RecordedSide":
        trace.verify(str(folder))
        return cls._stored_in(folder)

    @classmethod
    def _stored_in(cls, folder: Path) -> "RecordedSide":
        answers = folder / trace.EXPERIMENTS
        summary = trace.load_summary(str(folder))
        return cls(folder, None, summary, json.loads(answers.read_text()) if answers.exists() else {})

    def at_step(self, step: int) -> "RecordedSide":
        """Of the same job as this one, which is its first step."""
        folder = Path(trace.folder_of_step(str(self.folder), step))
        if step == 1:
            return self
        if self.side:
            return RecordedSide(folder, self.side)
        if not (folder / trace.CAPTURE).exists():
            raise SetupError(f"The trace ends after step {step - 1}.")
        return replace(self._stored_in(folder), notes=self.notes)

    @property
    def size(self) -> int:
        """In bytes, without any later steps."""
        return sum(file.stat().st_size for file in self.folder.glob("*/*") if file.is_file())

    def delete(self) -> None:
        """All but the later steps, which lie inside the first one's folder."""
        for part in self.folder.iterdir():
            if part.is_dir() and part.name != trace.STEPS:
                shutil.rmtree(part)
        if not (self.folder / trace.STEPS).exists():
            shutil.rmtree(self.folder)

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

    @property
    def is_live(self) -> bool:
        return self.side is not None and self.side.is_usable

    @property
    def run_script(self) -> RunsScript | None:
        """Once the side has hung, any script may, whichever fault it is for."""
        if self.side is None:
            return None
        run, has_hung = self.side.run_script, any(f.cause == "hung" for f in self.runs.failures.values())
        return lambda script, may_hang: run(script, may_hang or has_hung)

    def recording(self, name: str) -> Recorded:
        return Recorded(str(self.folder / name), self.runs.input_gradients and name != trace.OWN)

    def record_trace(
        self, input_gradients: bool, origin: Origin, after_forward: Callable[[int], None] | None = None
    ) -> None:
        """`after_forward` is told the size of the forward pass's trace, while the side goes on recording."""
        assert self.side is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        worker, failures = self.side.worker, {}
        try:
            reply = worker.send(
                RecordTrace(str(self.folder), input_gradients, origin, self.side.role == "candidate")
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

    def record_step(
        self, into: Recorded, units: list[str], keeps_branches: bool = False, with_constants: bool = False
    ) -> Failure | None:
        return self.ask(RecordStep(into, units, keeps_branches, with_constants))

    def ask(self, request: Request[Reply]) -> Reply | None:
        """None if the side is gone. Losing it in an experiment costs that experiment, and not the verdict."""
        if self.side is None or not self.is_live:
            return None
        try:
            return self.side.ask(request)
        except WorkerLost as error:
            self.notes.append(str(error))
            return None

    def store(self) -> None:
        if self.stored:
            trace.save_summary(str(self.folder), self.stored)
            (self.folder / trace.EXPERIMENTS).write_text(encoded(self.answers))

    def seal(self) -> None:
        if self.stored:
            trace.seal(str(self.folder))
