"""Further sides, started when a question needs one, on the job's own weights and batch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...judge.combine import Judged
from ...worker.protocol import trace
from ...worker.protocol.messages import CheckDerivativeOf, TakeBatchLayout
from ...worker.protocol.records import Partners
from ...worker.protocol.schema import Job, Model, Setup
from ..sides.loops import watching_for_loops
from ..sides.match import Match
from ..sides.recorded_side import RecordedSide
from ..sides.saved_trace import origin_of
from ..sides.sides import Side, Sides, arbiter_for, implementations_differ
from .findings import Findings
from .inquiry import judge
from .replay import Replay


@dataclass
class CrossChecks:
    job: Job
    sides: Sides
    candidate: RecordedSide
    scratch: Path
    varies_all: bool = False  # also the constants that the other side may rightly be unable to follow
    match: Match | None = None  # if the sides may have built other models
    batch_layout: TakeBatchLayout | None = None  # if any side runs in micro-batches

    _started: dict[str, Side] = field(default_factory=dict)

    @property
    def reference_model(self) -> Model:
        return self.job.reference.model or self.job.model

    @property
    def partners(self) -> Partners | None:
        return self.match.partners if self.match else None

    @property
    def insides_may_differ(self) -> bool:
        return implementations_differ(self.job) or bool(self.partners and self.partners.kept)

    @property
    def followers(self) -> list[Side]:
        """The sides that have to go on from step to step with the candidate."""
        return [side for side in self._started.values() if side.is_usable]

    def start(self, role: str, setup: Setup, of_reference: bool = False, **job_changes: Any) -> Side:
        """Once in a job."""
        name = repr((role, setup, of_reference and self.insides_may_differ))
        if name not in self._started:
            self._started[name] = self.loaded(role, setup, of_reference, **job_changes)
        return self._started[name]

    def start_followers(self, reference: Side) -> None:
        """Those that a later step may need. Started then, they would lack what modules keep in attributes."""
        if not reference.description.is_arbiter:
            self.arbiter_of(reference)
        if self.candidate.side and not self.candidate.side.description.execution.sees_ops:
            self._eager()

    def arbiter_of(self, reference: Side) -> Side:
        return self.start("arbiter", arbiter_for(reference.setup), of_reference=True)

    def _eager(self) -> Side:
        return self.start("eager", replace(self.job.setup, execution="eager"), repeats=1)

    def loaded(self, role: str, setup: Setup, of_reference: bool = False, **job_changes: Any) -> Side:
        """With the candidate's model, or else with the reference's."""
        model = self.reference_model if of_reference else self.job.model
        side = self.sides.start(role, setup, model, **job_changes)
        if self.partners and of_reference:
            side.take_names(self.partners)
        side.start_loading(self.candidate.folder)()
        if self.batch_layout:
            side.keep(self.batch_layout)
        return side

    @property
    def twin(self) -> Side:
        """The candidate's model in float64. A loaded trace's device and release may be elsewhere."""
        setup = (self.job if self.candidate.side else self.job.reference).setup
        return self.start("arbiter", replace(arbiter_for(setup), micro_batches=self.job.micro_batches))

    def yardstick(self, reference: Side) -> Side:
        """For how many calls and ops the candidate should need. A fused rewrite needs far fewer."""
        sees_ops = reference.description.can_watch_ops and reference.description.execution.sees_ops
        return reference if sees_ops and not implementations_differ(self.job) else self.twin

    def replay_layers(self, recorded: RecordedSide, reference: Side, keep_in: Path | None = None) -> Replay:
        layers = recorded.recording(trace.LAYERS)
        return Replay(recorded, reference, layers, self.job.tolerance, self.scratch, keep_in)

    def examine(self, side: Side, arbiter: Side) -> Replay:
        """Record and replay another side than the candidate."""
        recorded = RecordedSide(self.scratch / side.role, side)
        with watching_for_loops(
            recorded, lambda: arbiter if side.role == "reference" else self.yardstick(arbiter)
        ):
            recorded.record_trace(self.candidate.runs.input_gradients, origin_of(self.job))
        return self.replay_layers(recorded, arbiter)

    def check_reference(self, reference: Side, arbiter: Side) -> Findings:
        replay = self.examine(reference, arbiter)
        faults = [
            replace(item, side="reference") for item in judge(replay, replay.observations) if item.is_fault
        ]
        return Findings(faults, replay=replay)

    def passes_in_eager(self, arbiter: Side) -> bool:
        replay = self.examine(self._eager(), arbiter)
        if replay.recorded.runs.failures:
            return False
        return not any(item.is_fault for item in judge(replay, replay.observations))

    def who_departs(self, replay: Replay, culprit: Judged, is_same_code: bool) -> str | None:
        """Which side is at odds with its own float64, or with finite differences."""
        if culprit.role == "derivative":
            return "both" if is_same_code else "reference"
        if culprit.run or culprit.role == "masks":  # it is at odds with itself
            return "candidate"
        if is_same_code:
            return "candidate" if replay.reference.description.is_arbiter else None
        if not self.candidate.side:
            return None
        own = replay.by(self.twin)
        if own.failure:
            return None
        if any(item.is_fault and item.owner == culprit.owner for item in judge(own, own.observations)):
            return "candidate"
        return self.whose_formula_is_wrong(replay, culprit)

    def whose_formula_is_wrong(self, replay: Replay, culprit: Judged) -> str:
        """Of two that differ. Only a backward formula can be wrong by itself."""
        if culprit.phase == "forward" or culprit.key.is_result:
            return "neither"
        sides = (
            (self.twin, self.candidate.recording(trace.LAYERS)),
            (replay.reference, replay.recording),
        )
        ours, theirs = (
            any(
                check.found.answer == "wrong"
                for check in side.ask(CheckDerivativeOf(recording, culprit.owner))
            )
            for side, recording in sides
        )
        return "both" if ours and theirs else "candidate" if ours else "reference" if theirs else "neither"
