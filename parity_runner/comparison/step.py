"""One step under comparison: all that a check may look at."""

from collections.abc import Sequence

from ..candidates import failures
from ..judge.budget import is_of_digits
from ..judge.combine import Judged
from ..judge.evidence import Finding
from ..judge.policy import is_exempt, rule_for
from ..launch.workers import WorkerLost
from ..sides.sides import Side, implementations_differ
from ..worker.protocol import trace
from ..worker.protocol.keys import ROOT, CallId, Phase, Role
from ..worker.protocol.records import Failure, Loaded
from .bench import Bench
from .drift import FreeTraining
from .examine import Examination
from .findings import Findings
from .free_run import FreeRun
from .insides import Insides, look_inside
from .pairing.values import ValuePairs
from .result import Result


class Step:
    """The constructor records the candidate's step, and has the reference replay it."""

    def __init__(
        self, bench: Bench, result: Result, reference_loaded: Loaded, free: FreeTraining | None
    ) -> None:
        self.bench, self.job, self.result = bench, bench.job, result
        self.candidate, self.reference = bench.candidate, bench.reference
        self.reference_loaded = reference_loaded
        self.free_run, self.free_training = FreeRun(self.candidate, self.reference), free
        self.direct = self._examined()  # replayed by the reference, just as the job sets it up
        result.error = failures.error_message(self.direct.failure, self.crash, self.job.reference.dtype)
        self.is_bad_input = failures.is_bad_input(self.direct.failure, self.crash)
        # Replayed by the reference's model in float64, if the reference is narrower. Else the same as
        # `direct`.
        self.by_reference = self.direct if self.is_bad_input else self._with_arbiter()
        as_it_is = Insides(self.by_reference, self.by_reference)
        self.insides = as_it_is if self.crash else look_inside(bench, self.by_reference)
        self.layers = self.insides.layers  # the examination that judges the candidate's layers
        self.examined = [self.layers]  # followed by the replays of the whole program, as checks yield them
        self.of_formulas: Examination | None = None  # the replay that shows where two formulas differ
        self.of_derivatives: Side | None = None  # whose backward formulas were checked
        self.by_value: ValuePairs | None = None  # if names failed
        if self.layers is not self.by_reference:
            result.error = None  # the reference raised only on the other implementation's inner values

    @property
    def crash(self) -> Failure | None:
        return failures.crash_in(self.candidate.stored)

    @property
    def judged(self) -> Sequence[Judged]:
        """The findings of the checks that have run so far."""
        return self.result.judged

    @property
    def may_pass(self) -> bool:
        """Whether there is no fault so far, but for those that a budget may yet excuse."""
        return self.may_be_excused(self.judged)

    def may_be_excused(self, judged: Sequence[Judged]) -> bool:
        return all(self.job.tolerance.is_budget and is_of_digits(item) for item in judged if item.is_fault)

    def take(self, found: Findings) -> None:
        """Add a check's findings to the result, and remember any new replay of the whole program."""
        if found.is_of_whole_program and found.shown_in and found.shown_in is not self.layers:
            self.examined.append(found.shown_in)
        self.result.take(found)

    def finding(self, call: CallId, role: Role, name: str, phase: Phase, finding: Finding) -> Judged:
        """Place a finding that is not about a compared tensor. It is exempt if its module is."""
        return Judged.of_call(call, role, name, phase, finding, is_exempt(self.job.tolerance, call))

    def finding_of_weight(self, name: str, phase: Phase, finding: Finding) -> Judged:
        module, _, own_name = name.rpartition(".")
        return self.finding(CallId(module, 0), "state", own_name, phase, finding)

    def _examined(self) -> Examination:
        result, folder = self.result, self.result.culprits.output_dir
        # Some models cannot give gradients for their inputs, which their users never ask for.
        for input_gradients in (True, False):
            try:
                direct = self.bench.examine(input_gradients, folder and folder / "kept", self.free_run)
            except WorkerLost:
                result.take(Findings(crashes=list(filter(None, [self.crash]))))
                raise
            finally:
                if self.candidate.stored:
                    result.runs, result.loss = self.candidate.runs, self.candidate.runs.loss
            if not (direct.failure and self.crash and self.candidate.can_run):
                break
        return direct

    def _with_arbiter(self) -> Examination:
        """Where the reference rounds too, a float64 side has to say which of the two is off."""
        direct, runs, modules = self.direct, self.candidate.runs, self.candidate.description.modules
        is_calibrated = any(rule_for(self.job.tolerance, module).policy == "calibrated" for module in modules)
        has_work = direct.has_other_values or trace.WHOLE in runs.recordings or runs.variation or runs.strays
        if self.reference.description.is_arbiter or direct.failure or not (is_calibrated and has_work):
            return direct
        retyped = {seen.key.module for seen in direct.observations if seen.problem == "dtype"}
        if retyped and (ROOT in retyped or not implementations_differ(self.job)):
            return direct  # an arbiter would not see it
        replay = direct.by(self.bench.arbiter())
        if not replay.failure:
            return replay
        self.result.notes.append(
            "The model does not run in float64, so the reference's own round-off counts too."
        )
        return direct
