"""Finding a script that shows one culprit's fault. Each is run before it is offered."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...judge.evidence import Finding, Observation
from ...launch.workers import WorkerLost
from ...reproduce import FiniteDifferences, write_reproducer
from ...sides.sides import RunsScript
from ...worker.protocol.keys import LOSS, CallId, Phase, module_name
from ...worker.protocol.messages import CallScript, OpScript, SaveCall
from ...worker.protocol.records import Failure, TraceSummary
from ..replay import Replay


@dataclass
class Reproducers:
    """Each method returns the script's path within `output_dir`, or None if no script shows the fault."""

    replay: Replay
    call: CallId
    output_dir: Path | None
    number: int  # of the culprit

    @property
    def data_path(self) -> Path | None:
        name = re.sub(r"\W+", "_", module_name(self.call), flags=re.ASCII) or "model"
        return self.output_dir and self.output_dir / "reproducers" / f"culprit{self.number}_{name[-80:]}.npz"

    def of_tensor(self, seen: Observation, op: OpScript | None) -> str | None:
        """The op alone, else its call, else each enclosing one: a fault may need what came before it."""
        summary, run_script = self.replay.candidate.summary, self.replay.candidate.run_script
        if op and (path := offered(self._write(op, self.call, seen.phase, summary), run_script)):
            return path
        own = (2 if seen.precision.is_narrow else 32) * seen.precision.unit
        # An enclosing module has more round-off, so its script needs a looser tolerance.
        enclosing = max(8 * own, min(seen.measured.rms if seen.measured else 0.0, 1.0) / 16)
        for call in self._outward():
            script = self._save_call(call, seen.phase, own if call == self.call else enclosing, summary)
            if script and (path := offered(self._write(script, call, seen.phase, summary), run_script)):
                return path
        return None

    def of_crash(self, failure: Failure) -> str | None:
        summary, run_script = self.replay.candidate.summary, self.replay.candidate.run_script
        for call in self._outward():
            script = self._save_call(call, failure.phase, None, summary)
            if script and (
                path := offered(self._write(script, call, failure.phase, summary), run_script, failure)
            ):
                return path
        return None

    def of_derivative(self, finding: Finding) -> str | None:
        if finding.cause == "wrong_formula":
            differences = FiniteDifferences(
                [1e-2, 1e-3, 1e-4, 1e-5, 1e-6], min((finding.error or 0) / 4, 0.03)
            )
        elif self.replay.candidate.description.dtype == "float64":
            differences = FiniteDifferences([1e-8, 1e-9], 1e-3)  # too short a step for float32 to notice
        else:
            return None
        # The check ran on the reference, and so does its script.
        side = self.replay.reference
        summary = self.replay.candidate.summary._replace(side=side.description)
        script = self._save_call(self.call, "backward", None, summary)
        if script is None or not script.seeds:
            return None
        return offered(self._write(script, self.call, "backward", summary, differences), side.run_script)

    def _outward(self) -> Iterator[CallId]:
        call: CallId | None = self.call
        while call is not None and call.module != LOSS:
            yield call
            call = self.replay.call(call).parent

    def _save_call(
        self, call: CallId, phase: Phase, floor: float | None, summary: TraceSummary
    ) -> CallScript | None:
        """`floor` is the least error that the script allows. With none, the call only has to finish."""
        if self.data_path is None or not summary.side.recipe or call.module == LOSS:
            return None
        request = SaveCall(self.replay.recording, call, phase, summary.side.dtype, floor, str(self.data_path))
        return self.replay.reference.ask(request)

    def _write(
        self,
        script: OpScript | CallScript,
        call: CallId,
        phase: Phase,
        summary: TraceSummary,
        differences: FiniteDifferences | None = None,
    ) -> Path:
        assert self.data_path
        return write_reproducer(self.data_path, script, call.module, phase, summary, differences)


def offered(script: Path, run_script: RunsScript | None, crash: Failure | None = None) -> str | None:
    """Its path within the output folder, unless it fails to show the fault and is deleted.

    A loaded trace has no side to run it on, so its script is offered as it is.
    """
    if run_script is None or _shows_the_fault(script, run_script, crash):
        return f"{script.parent.name}/{script.name}"
    script.unlink()
    script.with_suffix(".npz").unlink()
    return None


def _shows_the_fault(script: Path, run_script: RunsScript, crash: Failure | None) -> bool:
    try:
        end = run_script(script, crash is not None and crash.cause == "hung")
    except WorkerLost as lost:
        return crash is not None and crash.cause == lost.failure.cause
    if crash:
        return end.raised is not None and f"{end.raised}:" in crash.error
    return end.has_failed and end.raised is None
