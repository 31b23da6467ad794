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
from ...worker.protocol.measurements import Place
from ...worker.protocol.messages import CallScript, OpScript, SaveCall
from ...worker.protocol.records import Description, Failure
from ..replay import Replay


@dataclass
class Reproducers:
    """Each method returns the script's path within `output_dir`, or None if no script shows the fault."""

    replay: Replay
    call: CallId
    output_dir: Path | None
    number: int  # the culprit's number, for the file's name

    @property
    def data_path(self) -> Path | None:
        name = re.sub(r"\W+", "_", module_name(self.call), flags=re.ASCII) or "model"
        return self.output_dir and self.output_dir / "reproducers" / f"culprit{self.number}_{name[-80:]}.npz"

    def of_tensor(self, seen: Observation, finding: Finding, op: OpScript | None) -> str | None:
        """Try the op alone, then its call, then each enclosing call: a fault may need what came before it."""
        if path := self._offer(op, self.call, seen.phase):
            return path
        own = (2 if seen.precision.is_narrow else 32) * seen.precision.unit
        # An enclosing module has more round-off, so its script needs a looser tolerance.
        enclosing = max(8 * own, min(seen.measured.rms if seen.measured else 0.0, 1.0) / 16)
        for call in self._outward():
            floor = own if call == self.call else enclosing
            script = self._save_call(
                call, seen.phase, finding.allowance if finding.part else floor, part=finding.place
            )
            if path := self._offer(script, call, seen.phase):
                return path
        return None

    def of_crash(self, failure: Failure) -> str | None:
        for call in self._outward():
            if path := self._offer(self._save_call(call, failure.phase, None), call, failure.phase, failure):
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
        script = self._save_call(self.call, "backward", None, side.description)
        if script is None or not script.seeds or self.data_path is None:
            return None
        path = write_reproducer(self.data_path, script, self.call.module, "backward", summary, differences)
        return offered(path, side.run_script)

    def _outward(self) -> Iterator[CallId]:
        call: CallId | None = self.call
        while call is not None and call.module != LOSS:
            yield call
            call = self.replay.call(call).parent

    def _save_call(
        self,
        call: CallId,
        phase: Phase,
        floor: float | None,
        side: Description | None = None,
        part: Place | None = None,
    ) -> CallScript | None:
        """Save a call's tensors. `floor` is the script's least tolerance, or None for no comparison."""
        side = side or self.replay.candidate.summary.side
        if self.data_path is None or not side.recipe or call.module == LOSS:
            return None
        request = SaveCall(self.replay.recording, call, phase, side.dtype, floor, str(self.data_path), part)
        return self.replay.reference.ask(request)

    def _offer(
        self, script: OpScript | CallScript | None, call: CallId, phase: Phase, crash: Failure | None = None
    ) -> str | None:
        """Write the script, and keep it if it shows the fault under the candidate's set-up."""
        if script is None or self.data_path is None:
            return None
        candidate = self.replay.candidate
        path = write_reproducer(self.data_path, script, call.module, phase, candidate.summary, None)
        return offered(path, candidate.run_script, crash)


def offered(script: Path, run_script: RunsScript | None, crash: Failure | None = None) -> str | None:
    """Run the script, and return its path within the output folder. Delete it if it shows no fault.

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
