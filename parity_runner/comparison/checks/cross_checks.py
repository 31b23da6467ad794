"""Further sides, started when a question needs one, on the job's own weights and batch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config.schema import Job, Model, Setup
from ...judge.combine import Judged
from ...worker.protocol import trace
from ..sides.recorded_side import RecordedSide
from ..sides.saved_trace import identity
from ..sides.sides import Side, Sides, arbiter_for, is_arbiter, setup_of
from .replay import Replay


@dataclass
class CrossChecks:
    job: Job
    sides: Sides
    candidate: RecordedSide
    scratch: Path

    def start(self, role: str, setup: Setup, model: Model, **job_changes: Any) -> Side:
        side = self.sides.start(role, setup, model, **job_changes).wait_until_open()
        side.start_loading(self.candidate.folder)
        side.worker.receive()
        return side

    def audit(self, examined: RecordedSide, reference: Side) -> Replay:
        return Replay(examined, reference, examined.folder / trace.LAYERS, self.job.tolerance, self.scratch)

    def examine(self, side: Side, arbiter: Side) -> Replay:
        """Record and replay another side than the candidate."""
        examined = RecordedSide(self.scratch / side.role, side)
        examined.capture(self.candidate.facts["input_gradients"], identity(self.job))
        return self.audit(examined, arbiter).replay()

    def passes_in_eager(self, arbiter: Side) -> bool:
        eager = self.start("eager", replace(setup_of(self.job), execution="eager"), self.job.model, repeats=1)
        audit = self.examine(eager, arbiter)
        return not audit.examined.facts["failures"] and not any(item.is_fault for item in audit.judge())

    def who_departs(self, audit: Replay, culprit: Judged, is_same_code: bool) -> str | None:
        """Which side is at odds with its own float64, or with finite differences."""
        call = culprit.observation.owner
        if culprit.role == "derivative":
            return "both" if is_same_code else "reference"
        if culprit.run or culprit.role == "masks":  # it is at odds with itself
            return "candidate"
        if is_same_code:
            return "candidate" if is_arbiter(audit.reference.setup) else None
        if not self.candidate.side:
            return None
        own = self.start("arbiter", arbiter_for(setup_of(self.job)), self.job.model)
        own_audit = replace(audit, reference=own).replay()
        if own_audit.failure:
            return None
        if any(item.is_fault and item.observation.owner == call for item in own_audit.judge()):
            return "candidate"
        if culprit.observation.phase == "forward" or culprit.observation.is_result:
            return "neither"
        place = {"folder": str(audit.folder), "call": call}
        ours, theirs = (
            any(check["answer"] == "wrong" for check in side.ask("check_derivative_of", **place))
            for side in (own, audit.reference)
        )
        return "both" if ours and theirs else "candidate" if ours else "reference" if theirs else "neither"
