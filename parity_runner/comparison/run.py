"""The comparison of one step, from its recording to the last experiment."""

from ..judge.combine import Judged
from ..judge.evidence import Finding
from ..judge.gaps import gap
from ..judge.policy import rule_for
from ..judge.revisions import by_absolute_policy, with_variation
from ..launch.workers import WorkerLost
from ..verdicts import FAULTS
from ..worker.protocol import trace
from ..worker.protocol.keys import ROOT
from ..worker.protocol.messages import ListWarnings
from ..worker.protocol.records import Failure, Loaded
from .checks.completeness import check_completeness
from .checks.cross_checks import CrossChecks
from .checks.culprits import Culprit
from .checks.default_kernels import check_default_kernels
from .checks.derivatives import check_derivatives
from .checks.drift import Drift, FreeTraining
from .checks.dropouts import check_draws, check_dropout_rates, check_masks
from .checks.dropped_branches import check_dropped_branches
from .checks.end_to_end import EndToEnd
from .checks.findings import Findings
from .checks.formulas import check_formulas
from .checks.inquiry import judge
from .checks.insides import Insides, look_inside
from .checks.kernel_checks import KERNEL_ROLES, check_kernel
from .checks.one_sided import one_sided_state, untracked_statistics
from .checks.outside_backend import check_declined_layers, check_declined_program, name_changed_weights
from .checks.overflows import list_overflows
from .checks.parts_alone import check_parts_alone
from .checks.replay import Replay
from .checks.strays import check_strays
from .checks.updates import Update, update_request
from .checks.weights import check_idle_weights, check_weights, how_weights_differ
from .checks.whole_program import WholeProgram
from .checks.wiped_out import check_inherited_errors, with_wiped_out
from .report import notes
from .report.patterns import on_unused_patterns
from .result import Crash, Result
from .sides import failures
from .sides.loops import watching_for_loops
from .sides.saved_trace import origin_of
from .sides.sides import Side, implementations_differ

_OF_FORMULAS = ("formula", "draw", "state")  # roles that no way of running the candidate would change


class Comparison:
    def __init__(self, cross: CrossChecks, reference: Side, reference_loaded: Loaded, result: Result) -> None:
        self._cross, self._job, self._candidate = cross, cross.job, cross.candidate
        self._reference, self._reference_loaded = reference, reference_loaded
        self._end_to_end = EndToEnd(cross.candidate, reference)
        self.result, self._output_dir = result, result.culprits.output_dir

    def run(self, free: FreeTraining | None) -> None:
        result = self.result
        try:
            direct = self._record_and_replay()
        except WorkerLost:
            self._report_crash(self._crash, None)
            raise
        result.error = failures.error_message(direct.failure, self._crash, self._job.reference.dtype)
        if failures.is_bad_input(direct.failure, self._crash):
            result.is_refused = self._crash is not None and self._crash.cause == "raised"
            return
        by_reference = self._with_arbiter(direct)
        insides = (
            Insides(by_reference, by_reference) if self._crash else look_inside(self._cross, by_reference)
        )
        layers = insides.layers
        if layers is not by_reference:  # the reference runs, if not on values that it never asked for
            result.error = None
        result.calls, result.graph = layers.calls, layers.header.graph
        result.ops_on_cpu = failures.fallbacks_in(self._candidate.runs, layers.header)
        decisive = self._judge(layers, by_reference)
        formulas = check_formulas(insides)
        self._add_differences(formulas, insides)
        self._report_crash(self._crash, layers)
        if not (result.crash or result.error or result.has_fault):
            self._add(check_kernel(self._job, [layers, decisive], self._reference))
        if self._job.end_to_end and not (result.crash or result.error):
            self._measure_end_to_end(direct, insides.draws)
        if not (result.crash or result.error or result.has_fault):
            self._revise(check_inherited_errors(layers, result.judged, result.end_to_end.rows))
            self._check_default_kernels(layers)
        if by_reference is not direct:
            self._check_reference(by_reference)
        self._add(
            one_sided_state(self._candidate.summary.loaded, self._reference_loaded, self._cross.partners)
        )
        self._add(insides.check_pairing())
        if result.culprits.are_examined:
            self._ask_who_departs(decisive, formulas.replay, is_by_twin=layers.reference is insides.twin)
            self._follow_up(decisive)
        if self._job.has_optimizer and not (result.crash or result.error):
            self._check_update()
        if free and not (result.crash or result.error):
            result.drift = free.step(
                self._end_to_end.setting(direct, insides.draws), layers.coarsest_precision
            )

    def _add_differences(self, formulas: Findings, insides: Insides) -> None:
        """Between the two models, unless their weights or dropout leave it in doubt what those mean."""
        result, match, direct = self.result, self._cross.match, insides.direct
        ran_through, is_by_twin = not (self._crash or result.error), insides.layers.reference is insides.twin
        dropouts = (
            check_dropout_rates(direct, [*result.judged, *formulas.judged]) if ran_through else Findings()
        )
        doubts = [gap("forward", "other_weights", match.doubt)] if match and match.doubt else []
        if direct.recorded.runs.dropouts is not None:  # one side's may have stayed on
            doubts += [item for item in dropouts.judged if item.finding.verdict == "inconclusive"]
        if doubts and any(
            item.is_fault for item in [*([] if is_by_twin else result.judged), *formulas.judged]
        ):
            result.judged = [doubts[0], *(item for item in result.judged if is_by_twin or not item.is_fault)]
            result.culprits.keep_only(result.judged)
        else:
            self._add(formulas)
        self._add(check_weights(self._cross, insides.layers))
        if ran_through:
            self._add(dropouts)
            self._add(check_draws(direct, is_same_model=match is None))
            self._add(untracked_statistics(direct))
            self._add(check_idle_weights(self._cross, direct))

    def _add(self, found: Findings) -> None:
        self.result.judged += found.judged
        self._add_notes_and_culprits(found)

    def _revise(self, found: Findings) -> None:
        revised = {item.place: item for item in found.judged}
        self.result.judged = [revised.get(item.place, item) for item in self.result.judged]
        self._add_notes_and_culprits(found)

    def _add_notes_and_culprits(self, found: Findings) -> None:
        result = self.result
        result.notes = [*filter(None, [found.lead_note]), *result.notes, *found.notes]
        if found.replay:
            first_fault = [item for item in found.judged if item.is_fault][:1]
            result.culprits.add_faults(found.replay, first_fault if found.fail_together else found.judged)

    @property
    def _crash(self) -> Failure | None:
        return failures.crash_in(self._candidate.stored)

    def _record_and_replay(self) -> Replay:
        candidate, kept = self._candidate, self._output_dir and self._output_dir / "kept"
        # Some models cannot give gradients for their inputs, which their users never ask for.
        for input_gradients in (True, False):
            if candidate.side:
                after_forward = self._end_to_end.begin if input_gradients and self._job.end_to_end else None
                with watching_for_loops(candidate, self._yardstick):
                    candidate.record_trace(input_gradients, origin_of(self._job), after_forward)
            self.result.runs, self.result.loss = candidate.runs, candidate.runs.loss
            self._end_to_end.collect()
            replay = self._cross.replay_layers(candidate, self._reference, kept)
            if not (replay.failure and self._crash and candidate.is_live):
                break
        return replay

    def _yardstick(self) -> Side:
        self._end_to_end.abandon()
        return self._cross.yardstick(self._reference)

    def _with_arbiter(self, direct: Replay) -> Replay:
        """Where the reference rounds too, a float64 side has to say which of the two is off."""
        runs, modules = self._candidate.runs, self._candidate.description.modules
        is_calibrated = any(
            rule_for(self._job.tolerance, module).policy == "calibrated" for module in modules
        )
        differs = any(not seen.has_equal_values for seen in direct.observations)
        has_work = differs or trace.WHOLE in runs.recordings or runs.variation or runs.strays
        if self._reference.description.is_arbiter or direct.failure or not (is_calibrated and has_work):
            return direct
        retyped = {seen.key.module for seen in direct.observations if seen.problem == "dtype"}
        if retyped and (ROOT in retyped or not implementations_differ(self._job)):
            return direct  # an arbiter would not see it
        replay = direct.by(self._cross.arbiter_of(self._reference))
        if not replay.failure:
            return replay
        self.result.notes.append(
            "The model does not run in float64, so the reference's own round-off counts too."
        )
        return direct

    def _judge(self, layers: Replay, by_reference: Replay) -> Replay:
        """Returns the replay in which a fault, if there is one, shows most narrowly."""
        result, job, decisive = self.result, self._job, layers
        result.judged += with_wiped_out(layers, judge(layers, layers.observations))
        if job.derivatives != "none" and job.backward and not layers.failure:
            result.judged += check_derivatives(layers)
        ran_through = not (layers.failure or self._crash)
        if ran_through:
            self._revise(check_parts_alone(layers, result.judged))
        self._revise(name_changed_weights(self._candidate, result.judged))
        result.culprits.add_faults(layers, result.judged)
        if ran_through:
            self._revise(check_dropped_branches(layers, result.judged))
            self._add(list_overflows(layers, result.judged))
            decisive = self._account_for_other_runs(layers, by_reference)
            self._revise(check_declined_layers(self._candidate, result.judged))
            self._add(check_declined_program(self._candidate))
        result.judged = with_variation(result.judged, self._candidate.runs.distinct)
        return decisive

    def _account_for_other_runs(self, layers: Replay, by_reference: Replay) -> Replay:
        """Those of the whole program, and those that nothing observed. Returns the last replay."""
        result, runs, replays = self.result, self._candidate.runs, [layers]
        for name in (trace.WHOLE, trace.OWN):
            if name in runs.recordings and name not in runs.failures and not result.has_fault:
                whole = WholeProgram(layers, self._candidate.recording(name)).check()
                replays += filter(None, [whole.replay])
                self._add(whole)
        if not result.has_fault:
            strays = check_strays(layers, by_reference, result.judged)
            replays += [strays.replay] if strays.replay and strays.replay is not layers else []
            self._add(strays)
            self._add(check_masks(layers))
        self._add(check_completeness(replays, self._job.backward))
        result.is_accounted_for = runs.strays is not None
        return replays[-1]

    def _check_default_kernels(self, layers: Replay) -> None:
        found = check_default_kernels(self._cross, layers)
        self._add(found)
        if found.replay:
            self._report_crash(failures.crash_in(found.replay.recorded.stored), found.replay)

    def _check_reference(self, layers: Replay) -> None:
        found = self._cross.check_reference(self._reference, arbiter=layers.reference)
        if found.judged:
            self.result.departs = "both" if self.result.has_fault else "reference"
            self._add(found)

    def _report_crash(self, failure: Failure | None, layers: Replay | None) -> None:
        if failure is None:
            return
        if layers and not failure.call.module and not layers.recorded.description.execution.sees_ops:
            failure = WholeProgram(layers, layers.recorded.recording(failure.stage or trace.WHOLE)).locate(
                failure
            )
        self.result.crash = Crash(self._add_crash(failure, layers), failure.error)
        for further in failures.further_crashes(layers.recorded.runs, layers.header) if layers else ():
            if (further.call, further.phase, further.op) != (failure.call, failure.phase, failure.op):
                self._add_crash(further, layers)

    def _add_crash(self, failure: Failure, layers: Replay | None) -> Culprit:
        culprit = self.result.culprits.add_crash(layers, failure)
        finding = Finding("crash", culprit.cause, failure.error.splitlines()[-1])
        self.result.judged.append(Judged.of_call(failure.call, "crash", "", failure.phase, finding))
        return culprit

    def _measure_end_to_end(self, direct: Replay, draws: str | None) -> None:
        result, tolerance = self.result, self._job.tolerance
        result.end_to_end = self._end_to_end.differences(direct, draws)
        if result.end_to_end.losses:
            result.loss, reference_loss = result.end_to_end.losses
            result.drift = Drift(None if self._job.has_optimizer and self._job.steps > 1 else reference_loss)
        if result.end_to_end.failure:
            result.error = f"The reference raises when it runs on its own.\n{result.end_to_end.failure.error}"
        elif tolerance.policy == "absolute":
            result.judged = by_absolute_policy(result.judged, result.end_to_end.rows, tolerance)
            result.culprits.keep_only([item for item in result.judged if item.is_fault])

    def _check_update(self) -> None:
        result, candidate, tolerance = self.result, self._candidate, self._job.tolerance
        modules, failure = candidate.description.modules, candidate.runs.failures.get(trace.UPDATE)
        request = update_request(candidate.folder / trace.UPDATE, tolerance, modules, self._output_dir)
        reply = self._reference.ask(request)
        if reply.failure:
            who = "Both optimizers raise" if failure else "The reference's optimizer alone raises"
            result.error = f"{who}.\n{reply.failure.error}"
        elif failure:
            self._report_crash(failure, None)
        else:
            update = Update(request, reply, tolerance)
            result.add_update(update, candidate.description, self._job, candidate.run_script)

    def _ask_who_departs(self, replay: Replay, of_formulas: Replay | None, is_by_twin: bool) -> None:
        result, culprit = self.result, self.result.outcome.culprit
        if not (culprit and culprit.is_fault) or result.departs or self._job.tolerance.policy != "calibrated":
            return
        if culprit.role in KERNEL_ROLES:
            return
        if culprit.role == "state":
            result.departs = "neither"
        elif culprit.role in _OF_FORMULAS and of_formulas:
            result.departs = self._cross.whose_formula_is_wrong(of_formulas, culprit)
        elif is_by_twin:
            is_shared = culprit.role == "derivative" and not self._job.reference.model
            result.departs = "both" if is_shared else "candidate"
        else:
            is_same_code = not self._cross.insides_may_differ and not result.releases_differ
            result.departs = self._cross.who_departs(replay, culprit, is_same_code)

    def _follow_up(self, replay: Replay) -> None:
        """Answer what the user would ask next."""
        job, result, candidate, outcome = self._job, self.result, self._candidate, self.result.outcome
        is_of_running = outcome.verdict in FAULTS and not (
            outcome.culprit and outcome.culprit.role in _OF_FORMULAS
        )
        if is_of_running and candidate.side and not candidate.description.execution.sees_ops:
            passes = self._cross.passes_in_eager(replay.reference)
            result.notes.insert(0, "In eager mode it passes." if passes else "It fails in eager mode too.")
        match = self._cross.match
        if (
            match
            and match.sharing
            and outcome.verdict in FAULTS
            and outcome.culprit
            and result.departs != "candidate"
        ):
            result.conclusion = how_weights_differ(
                match.sharing, match.partners.varied_alone, outcome.culprit.owner
            )
        if candidate.runs.distinct or candidate.runs.variation:
            result.notes.insert(0, notes.on_strict_determinism(candidate))
        result.notes += result.culprits.notes(has_recipe=bool(candidate.description.recipe))
        result.notes += notes.on_conditions(job, candidate, replay, result.judged)
        # These come first, as a misspelt name may be behind the verdict.
        result.notes[:0] = on_unused_patterns(
            job, candidate.description, self._reference.description, result.judged
        )
        result.warnings = {
            "candidate": candidate.runs.warnings,
            "reference": self._reference.ask(ListWarnings()),
        }
