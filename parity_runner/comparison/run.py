"""One comparison, from starting its sides to the last experiment."""

from dataclasses import asdict, replace
from pathlib import Path

from ..config.schema import Setup
from ..judge.combine import Judged
from ..judge.evidence import Finding
from ..judge.policy import rule_for
from ..launch.workers import WorkerLost
from ..verdicts import FAULTS
from ..worker.protocol import trace
from ..worker.protocol.draw_sharing import draw_sharing
from ..worker.protocol.formats import narrowest
from ..worker.protocol.keys import CallId
from .checks import extras
from .checks.cross_checks import CrossChecks
from .checks.culprits import Culprits
from .checks.default_kernels import judge_default_kernels
from .checks.dropped_branches import judge_dropped_branches
from .checks.end_to_end import EndToEnd
from .checks.gaps import gaps_in
from .checks.replay import Replay
from .checks.strays import judge_strays
from .checks.whole_program import Whole
from .report import notes
from .report.patterns import on_unused_patterns
from .result import Result
from .sides import failures
from .sides.saved_trace import identity, refuse_other_parameters
from .sides.sides import arbiter_for, is_arbiter, setup_of


class Comparison:
    def __init__(self, bench: CrossChecks, output_dir: Path | None) -> None:
        self._bench, self._job, self._candidate = bench, bench.job, bench.candidate
        self._output_dir = output_dir
        self._reference_model = self._job.reference.model or self._job.model
        self._culprits = Culprits(output_dir)
        self.result = Result(culprits=self._culprits.rows)

    def run(self) -> None:
        result = self.result
        self._open()
        try:
            direct = self._replay()
        except WorkerLost:
            self._report_crash(self._crash, None)
            raise
        result.error = failures.error_message(direct.failure, self._crash, self._job.reference.dtype)
        if failures.is_bad_input(direct.failure, self._crash):
            return
        layers = self._with_arbiter(direct)
        result.calls, result.graph = layers.calls, layers.reply["facts"].get("graph", [])
        decisive = self._judge(layers)
        self._report_crash(self._crash, layers)
        if not result.crash and not result.error:
            self._measure_end_to_end(direct)
        if not (result.crash or result.error or result.has_fault):
            self._judge_default_kernels(layers)
        if layers is not direct:
            self._judge_reference(layers)
        result.judged += extras.one_sided(self._candidate, self._reference_loaded, direct, result.notes)
        self._follow_up(decisive)

    @property
    def _crash(self) -> failures.Failure | None:
        return failures.crash_in(self._candidate.facts)

    def _open(self) -> None:
        job, result, candidate, sides = self._job, self.result, self._candidate, self._bench.sides
        folder = str(candidate.folder)
        if not job.load_trace:
            candidate.side = sides.start("candidate", setup_of(job), job.model)
        reference = self._reference = sides.start("reference", setup_of(job.reference), self._reference_model)
        for side in filter(None, (candidate.side, reference)):
            result.environments[side.role] = side.wait_until_open().description["environment"]
            result.notes += side.description["notes"]
        if candidate.side:
            draws = draw_sharing([candidate.side.description, reference.description])
            dtype, leaves_cpu = (
                narrowest(job.dtype, job.reference.dtype),
                {job.device, job.reference.device} != {"cpu"},
            )
            reference.ask(
                "prepare",
                folder=folder,
                dtype=dtype,
                draws=draws,
                leaves_cpu=leaves_cpu,
                shared=candidate.side.description["state"],
            )
            candidate.side.start_loading(candidate.folder)
        else:
            result.environments["candidate"] = candidate.facts["environment"]
        reference.start_loading(candidate.folder)
        if candidate.side:
            candidate.side.worker.receive()
        self._reference_loaded = reference.worker.receive()
        self._end_to_end = EndToEnd(candidate, reference)
        result.batch_size = self._reference_loaded["batch_size"]
        result.notes += self._reference_loaded["workload_notes"]
        if job.load_trace and not job.reference.model:
            refuse_other_parameters(self._reference_loaded["unmatched"])

    def _replay(self) -> Replay:
        candidate, kept = self._candidate, self._output_dir and self._output_dir / "kept"
        # Some models cannot give gradients for their inputs, which their users never ask for.
        for input_gradients in (True, False):
            if candidate.side:
                after_forward = self._end_to_end.begin if input_gradients else None
                candidate.capture(input_gradients, identity(self._job), after_forward)
            self.result.trace_facts = candidate.facts
            self._end_to_end.collect()
            audit = self._bench.audit(candidate, self._reference).replay(kept)
            if not (audit.failure and self._crash and candidate.is_live):
                break
        return audit

    def _with_arbiter(self, direct: Replay) -> Replay:
        """Where the reference rounds too, a float64 side has to say which of the two is off."""
        facts, setup = self._candidate.facts, self._reference.setup
        is_calibrated = any(rule_for(self._job.tolerance, m).policy == "calibrated" for m in facts["modules"])
        differs = any(not seen.has_equal_values for seen in direct.observations)
        has_more_to_judge = trace.WHOLE in facts["recordings"] or facts["variation"] or facts.get("strays")
        if is_arbiter(setup) or direct.failure or not is_calibrated or not (differs or has_more_to_judge):
            return direct
        if any(seen.problem == "dtype" for seen in direct.observations):  # an arbiter would not see it
            return direct
        arbiter = self._bench.start("arbiter", arbiter_for(setup), self._reference_model)
        audit = self._bench.audit(self._candidate, arbiter).replay()
        if not audit.failure:
            return audit
        self.result.notes.append("The model does not run in float64, so no suspect was put to experiment.")
        return direct

    def _judge(self, layers: Replay) -> Replay:
        """Returns the audit in which a fault, if there is one, shows most narrowly."""
        result, facts, decisive = self.result, self._candidate.facts, layers
        result.judged += layers.judge()
        if self._job.derivatives != "none" and self._job.backward and not layers.failure:
            result.judged += extras.derivative_findings(layers, self._job.dtype)
        self._culprits.add_faults(layers, result.judged)
        ran_through = not (layers.failure or self._crash)
        if ran_through and (branches := judge_dropped_branches(layers, result.judged)):
            result.notes.append("Random masks dropped whole branches, so a second step checked those.")
            self._culprits.add_faults(*branches)
        if ran_through:
            decisive = self._account_for_other_runs(layers)
        extras.mark_variation(result.judged, facts)
        return decisive

    def _account_for_other_runs(self, layers: Replay) -> Replay:
        """Those of the whole program, and those that nothing observed. Returns the last audit."""
        result, facts, audits = self.result, self._candidate.facts, [layers]
        for name in (trace.WHOLE, trace.OWN):
            if name in facts["recordings"] and name not in facts["failures"] and not result.has_fault:
                judged, audit = Whole(layers, name).judge()
                audits.append(audit)
                self._add_first_fault(audit, judged)
        if not result.has_fault:
            self._add_first_fault(layers, judge_strays(layers, result.judged))
            self._add_first_fault(layers, extras.mask_findings(self._candidate, result.notes))
        complete = [audit for audit in audits if audit.reply["facts"].get("complete")]
        result.judged += gaps_in(complete, result.notes)
        result.is_accounted_for = facts.get("strays") is not None
        return audits[-1]

    def _add_first_fault(self, audit: Replay, judged: list[Judged]) -> None:
        """The results of a whole program fail together, and are one culprit."""
        self.result.judged += judged
        self._culprits.add_faults(audit, [item for item in judged if item.is_fault][:1])

    def _judge_default_kernels(self, layers: Replay) -> None:
        found = judge_default_kernels(self._bench, layers)
        if found:
            self.result.notes.insert(0, found.note)
        if found and found.audit:
            self.result.judged += found.failing
            self._culprits.add_faults(found.audit, found.failing)
            self._report_crash(failures.crash_in(found.audit.examined.facts), found.audit)

    def _report_crash(self, failure: failures.Failure | None, layers: Replay | None) -> None:
        if failure is None:
            return
        if layers and not failure["call"][0]:
            failure = Whole(layers, failure.get("stage", trace.WHOLE)).locate(failure)
        row = self._culprits.add_crash(layers, failure)
        self.result.crash = {**row, "original": failure["error"]}
        finding = Finding("crash", row["cause"], failure["error"].splitlines()[-1])
        self.result.judged.append(
            extras.stand_in(CallId(*failure["call"]), "crash", "", row["phase"], finding)
        )

    def _measure_end_to_end(self, direct: Replay) -> None:
        drift = self._end_to_end.result(direct)
        if "error" in drift:
            self.result.error = f"The reference raises when it runs on its own.\n{drift['error']}"
            return
        self.result.end_to_end, self.result.flipped = drift["rows"], drift["flipped"]
        if self._job.tolerance.policy == "absolute":
            extras.judge_end_to_end(self.result, self._job)

    def _judge_reference(self, layers: Replay) -> None:
        audit = self._bench.examine(self._reference, layers.reference)
        faults = [replace(item, side="reference") for item in audit.judge() if item.is_fault]
        if faults:
            self.result.departs = "both" if self.result.has_fault else "reference"
            self.result.judged += faults
            self._culprits.add_faults(audit, faults)

    def _follow_up(self, audit: Replay) -> None:
        """Answer what the user would ask next."""
        job, result, candidate, outcome = self._job, self.result, self._candidate, self.result.outcome
        if outcome.verdict in FAULTS:
            if outcome.culprit and not result.departs and job.tolerance.policy == "calibrated":
                is_same_code = job.reference.model is None and not result.releases_differ
                result.departs = self._bench.who_departs(audit, outcome.culprit, is_same_code)
            if job.execution != "eager" and candidate.side:
                passes = self._bench.passes_in_eager(audit.reference)
                result.notes.insert(
                    0, "In eager mode it passes." if passes else "It fails in eager mode too."
                )
        if candidate.facts["distinct"] or candidate.facts["variation"]:
            result.notes.insert(0, notes.on_strict_determinism(candidate, asdict(Setup().determinism)))
        result.notes += notes.on_conditions(job, candidate, audit, result.judged)
        result.notes += on_unused_patterns(job, candidate.facts, self._reference.description, result.judged)
        result.warnings = {
            "candidate": candidate.facts.get("warnings", []),
            "reference": self._reference.ask("warnings"),
        }
