"""A side under examination: its trace, and its worker if that is still there."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...launch.workers import WorkerLost
from ...worker.protocol import trace
from ...worker.protocol.keys import ROOT
from .sides import Side


@dataclass
class RecordedSide:
    folder: Path
    side: Side | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # the trace's capture.json
    # The results of experiments that need the live side, by request. A saved trace keeps them.
    answers: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def saved(cls, folder: Path) -> "RecordedSide":
        trace.verify(str(folder))
        answers = folder / trace.EXPERIMENTS
        facts = trace.load_facts(str(folder))
        return cls(folder, None, facts, json.loads(answers.read_text()) if answers.exists() else {})

    @property
    def is_live(self) -> bool:
        return self.side is not None and self.side.is_usable

    def capture(
        self, input_gradients: bool, facts: dict[str, Any], after_forward: Callable[[int], None] | None = None
    ) -> None:
        """`after_forward` is told the size of the forward pass's trace, while the side goes on recording."""
        assert self.side is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        lost = None
        worker = self.side.worker
        try:
            worker.send("capture", folder=str(self.folder), input_gradients=input_gradients, facts=facts)
            if after_forward and (size := worker.wait_for("forward_bytes")):
                after_forward(size)
            worker.receive()
        except WorkerLost as error:
            if "stage" not in error.failure:
                raise
            lost = error.failure
        self.facts = trace.load_facts(str(self.folder))
        if lost:
            self.facts["failures"].update({lost["stage"]: lost, "lost": lost})
        for name in self.facts["recordings"]:
            self.side.remember(
                "retrace", **self._request(self.folder / name, None if name == trace.LAYERS else [ROOT], name)
            )

    def record(
        self, folder: Path, units: list[str], like: str = trace.LAYERS, keeps_branches: bool = False
    ) -> dict[str, Any] | None:
        """Record one more step, with the inputs of the recording `like`. Returns its failure, if any."""
        request = self._request(folder, units, like)
        failure = self.ask("record", keeps_branches=keeps_branches, **request)
        if self.side and self.is_live and not failure:
            self.side.remember("retrace", **request)
        return failure

    def _request(self, folder: Path, units: list[str] | None, like: str) -> dict[str, Any]:
        input_gradients = self.facts["input_gradients"] and like != trace.OWN
        return {"folder": str(folder), "units": units, "input_gradients": input_gradients}

    def ask(self, command: str, **arguments: Any) -> Any:
        """None if the side is gone. Losing it in an experiment costs that experiment, and not the verdict."""
        if self.side is None or not self.is_live:
            return None
        try:
            return self.side.ask(command, **arguments)
        except WorkerLost as error:
            self.notes.append(str(error))
            return None

    def seal(self) -> None:
        if not self.facts:  # nothing was recorded
            return
        trace.save_facts(str(self.folder), self.facts)
        (self.folder / trace.EXPERIMENTS).write_text(json.dumps(self.answers))
        trace.seal(str(self.folder))
