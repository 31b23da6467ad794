"""Choosing the script that shows one culprit's fault, and having its tensors saved."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...judge.evidence import Finding, Observation
from ...reproduce import FiniteDifferences, write_reproducer
from ...worker.protocol.keys import LOSS, CallId, module_name
from ...worker.protocol.messages import CallScript, OpScript, SaveCall
from ...worker.protocol.records import TraceSummary
from .replay import Replay


@dataclass
class Reproducers:
    """Each method returns the script's path within `output_dir`, or None if there is no script."""

    replay: Replay
    call: CallId
    output_dir: Path | None
    number: int  # of the culprit

    @property
    def data_path(self) -> Path | None:
        name = re.sub(r"\W+", "_", module_name(self.call), flags=re.ASCII) or "model"
        return self.output_dir and self.output_dir / "reproducers" / f"culprit{self.number}_{name[-80:]}.npz"

    def of_tensor(self, seen: Observation, op: OpScript | None) -> str | None:
        if op:
            return self._write(op, seen.phase, self.replay.recorded.summary)
        return self.of_call(seen.phase, floor=(2 if seen.precision.is_narrow else 32) * seen.precision.unit)

    def of_call(self, phase: str, floor: float | None) -> str | None:
        """`floor` is the least error that the script allows. With none, the call only has to finish."""
        summary = self.replay.recorded.summary
        script = self._save_call(phase, floor, summary)
        return self._write(script, phase, summary) if script else None

    def of_derivative(self, finding: Finding) -> str | None:
        if finding.cause == "wrong_formula":
            differences = FiniteDifferences(
                [1e-2, 1e-3, 1e-4, 1e-5, 1e-6], min((finding.error or 0) / 4, 0.03)
            )
        elif self.replay.recorded.description.setup["dtype"] == "float64":
            differences = FiniteDifferences([1e-8, 1e-9], 1e-3)  # too short a step for float32 to notice
        else:
            return None
        # The check ran on the reference, and so does its script.
        summary = self.replay.recorded.summary._replace(side=self.replay.reference.description)
        script = self._save_call("backward", None, summary)
        return self._write(script, "backward", summary, differences) if script and script.seeds else None

    def _save_call(self, phase: str, floor: float | None, summary: TraceSummary) -> CallScript | None:
        if self.data_path is None or not summary.side.recipe or self.call.module == LOSS:
            return None
        dtype, path = summary.side.setup["dtype"], str(self.data_path)
        return self.replay.reference.ask(
            SaveCall(self.replay.recording, self.call, phase, dtype, floor, path)
        )

    def _write(
        self,
        script: OpScript | CallScript,
        phase: str,
        summary: TraceSummary,
        differences: FiniteDifferences | None = None,
    ) -> str:
        assert self.data_path and self.output_dir
        written = write_reproducer(self.data_path, script, self.call.module, phase, summary, differences)
        return str(written.relative_to(self.output_dir))
