"""A job's sides: the candidate, the reference, and others that are started when a question needs one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..candidates.candidate import Candidate
from ..candidates.live import Live
from ..sides.sides import Side, Sides, arbiter_for, implementations_differ
from ..worker.protocol import builds, trace
from ..worker.protocol.messages import TakeBatchLayout
from ..worker.protocol.optimizers import reference_optimizer
from ..worker.protocol.ports import TakeOutputs
from ..worker.protocol.schema import Setup
from .examine import Examination
from .free_run import FreeRun
from .pairing.correspondence import Correspondence


class Bench:
    """Owns a job's sides. The constructor starts the candidate and the reference, which build in parallel."""

    def __init__(self, candidate: Candidate, sides: Sides, scratch: Path) -> None:
        self.job, self.candidate, self.sides, self.scratch = candidate.job, candidate, sides, scratch
        self.correspondence = Correspondence()
        self.batch_layout: TakeBatchLayout | None = None  # if any side runs in micro-batches
        self._outputs: TakeOutputs | None = None  # if the reference's lie in other containers
        self._started: dict[str, Side] = {}
        self._reference_model = self.job.reference.model or self.job.model
        candidate.start(sides)
        self.reference = sides.start("reference", self.job.reference.setup, self._reference_model)
        self.reference.optimizer = reference_optimizer(self.job)

    def pair_up(self, varies_all: bool) -> None:
        """Work out which weights correspond. Call this before either side loads the workload."""
        if builds.may_differ(self.job):
            self.correspondence = Correspondence.between(self.candidate, self.reference, varies_all)
            self.reference.partners = self.correspondence.partners

    @property
    def insides_may_differ(self) -> bool:
        """Whether the sides may rightly differ in their inner tensors, and agree only in their results."""
        return implementations_differ(self.job) or bool(self.correspondence.kept)

    @property
    def followers(self) -> list[Side]:
        """The sides that have to go on from step to step with the candidate."""
        return [side for side in self._started.values() if side.is_usable]

    def start(self, role: str, setup: Setup, of_reference: bool = False, **job_changes: Any) -> Side:
        """Return the extra side with this role and set-up, which is started on first use."""
        name = repr((role, setup, of_reference and self.insides_may_differ))
        if name not in self._started:
            self._started[name] = self.loaded(role, setup, of_reference, **job_changes)
        return self._started[name]

    def start_followers(self) -> None:
        """Start the extra sides that later steps may need.

        Started late, they would lack the state that modules keep in plain attributes.
        """
        if not self.reference.description.is_arbiter:
            self.arbiter()
        if self.candidate.is_rebuildable and not self.candidate.description.execution.sees_ops:
            self.eager()

    def loaded(
        self, role: str, setup: Setup, of_reference: bool = False, trains: bool = False, **job_changes: Any
    ) -> Side:
        """Start a new side and load the workload. It has the candidate's model, unless `of_reference`."""
        model = self._reference_model if of_reference else self.job.model
        side = self.sides.start(role, setup, model, **job_changes)
        if of_reference:
            side.partners = self.reference.partners
        side.optimizer = self.reference.optimizer if trains else None
        side.start_loading(self.candidate.folder)()
        for request in filter(None, [self.batch_layout, self._outputs if of_reference else None]):
            side.keep(request)
        return side

    def arbiter(self) -> Side:
        """The reference's model in float64."""
        return self.start("arbiter", arbiter_for(self.reference.setup), of_reference=True)

    def eager(self) -> Side:
        return self.start("eager", replace(self.job.setup, execution="eager"), repeats=1)

    def widened(self) -> Side:
        """The candidate's model in float64. For a saved trace, on the reference's device and release."""
        setup = (self.job if self.candidate.is_rebuildable else self.job.reference).setup
        return self.start("arbiter", replace(arbiter_for(setup), micro_batches=self.job.micro_batches))

    def examine(self, input_gradients: bool, keep_in: Path | None, free_run: FreeRun) -> Examination:
        """Record the candidate's current step, and replay it on the reference."""

        def yardstick() -> Side:
            free_run.finish_early_run()
            return self._yardstick(self.reference)

        overlaps = input_gradients and self.job.end_to_end
        self.candidate.record(input_gradients, yardstick, free_run.begin if overlaps else None)
        free_run.collect()
        direct = self._replayed(self.candidate, self.reference, keep_in)
        outputs = self.correspondence.of_outputs(direct)
        if outputs is None:
            return direct
        self._outputs = outputs
        self.reference.keep(outputs)
        free_run.forget()
        return self._replayed(self.candidate, self.reference, keep_in)

    def examine_other(self, side: Side, arbiter: Side) -> Examination:
        """Record `side` as if it were the candidate, and replay that on `arbiter`."""
        other = Live.of(side, self.job, self.scratch)
        other.record(
            self.candidate.runs.input_gradients,
            lambda: arbiter if side is self.reference else self._yardstick(arbiter),
        )
        return self._replayed(other, arbiter)

    def _replayed(self, candidate: Candidate, reference: Side, keep_in: Path | None = None) -> Examination:
        layers = candidate.recording(trace.LAYERS)
        return Examination(candidate, reference, layers, self.job.tolerance, self.scratch, keep_in)

    def _yardstick(self, reference: Side) -> Side:
        """The side on which to count a healthy pass's ops. A fused rewrite would count far too few."""
        sees_ops = reference.description.can_watch_ops and reference.description.execution.sees_ops
        return reference if sees_ops and not implementations_differ(self.job) else self.widened()
