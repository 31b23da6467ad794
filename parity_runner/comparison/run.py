"""One comparison, from starting its sides to the last experiment."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..config.schema import Job, Model, Setup
from ..judge.combine import Judged
from ..judge.evidence import Finding
from ..judge.policy import rule_for
from ..launch.workers import WorkerLost
from ..worker import trace
from ..worker.errors import SetupError
from ..worker.formats import narrowest
from ..worker.keys import CallId
from ..worker.sharing import draw_sharing
from . import extras, notes
from .audit import Audit
from .culprits import Culprits
from .examined import Examined
from .program import Whole
from .result import Result
from .saved import identity
from .sides import Side, Sides, arbiter_for, is_arbiter, setup_of


class Comparison:
    def __init__(
        self, job: Job, sides: Sides, candidate: Examined, scratch: Path, output_dir: Path | None
    ) -> None:
        self.job, self.sides, self.candidate, self.scratch = job, sides, candidate, scratch
        self._output_dir = output_dir
        self._reference_model = job.reference.model or job.model
        self._culprits = Culprits(output_dir)
        self._program: Audit | None = None  # of the innermost part that fails only when run whole
        self.result = Result(culprits=self._culprits.rows)

    def run(self) -> None:
        self._open()
        try:
            layers = self._replay()
        except WorkerLost as lost:
            self._report_crash(None)
            raise SetupError(str(lost)) from None
        if layers.failure and not self._report_failures(layers):
            return
        direct, layers = layers, self._with_arbiter(layers)
        self.result.calls, self.result.graph = layers.calls, layers.reply["facts"].get("graph", [])
        self._judge(layers)
        self._report_crash(layers)
        if not self.result.crash and not self.result.error:
            self._measure_end_to_end()
        if direct is not layers:
            self._judge_reference(layers)
        self.result.judged += notes.one_sided(self.result, self.candidate, self._reference_loaded, direct)
        self._explain(layers)

    def _open(self) -> None:
        job, result = self.job, self.result
        if not job.load_trace:
            self.candidate.side = self.sides.start("candidate", setup_of(job), job.model)
        self.reference = self.sides.start("reference", setup_of(job.reference), self._reference_model)
        for side in filter(None, (self.candidate.side, self.reference)):
            result.environments[side.role] = side.wait_until_open().description["environment"]
            result.notes += side.description["notes"]
        if self.candidate.side:
            described = [self.candidate.side.description, self.reference.description]
            dtype = narrowest(job.dtype, job.reference.dtype)
            self.reference.ask(
                "prepare", folder=str(self.candidate.folder), dtype=dtype, draws=draw_sharing(described)
            )
            self.candidate.side.ask("load", folder=str(self.candidate.folder))
        else:
            result.environments["candidate"] = self.candidate.facts["environment"]
        self._reference_loaded = self.reference.ask("load", folder=str(self.candidate.folder))
        result.batch_size = self._reference_loaded["batch_size"]
        result.notes += self._reference_loaded["workload_notes"]
        if job.load_trace and not job.reference.model:
            notes.refuse_another_model(self.candidate, self.reference, self._reference_loaded)

    def start_side(self, role: str, setup: Setup, model: Model, **job_changes: Any) -> Side:
        """A further side, with the same weights and batch."""
        side = self.sides.start(role, setup, model, **job_changes).wait_until_open()
        side.ask("load", folder=str(self.candidate.folder))
        return side

    def _audit(self, examined: Examined, reference: Side) -> Audit:
        return Audit(examined, reference, examined.folder / trace.LAYERS, self.job.tolerance, self.scratch)

    def _replay(self) -> Audit:
        kept = self._output_dir and self._output_dir / "kept"
        for input_gradients in (True, False):
            if self.candidate.side:
                self.candidate.capture(input_gradients, identity(self.job))
            self.result.trace_facts = self.candidate.facts
            layers = self._audit(self.candidate, self.reference).replay(kept)
            # Some models cannot give gradients for their inputs, which their users never ask for.
            if not (layers.failure and self._failure() and self.candidate.is_live):
                break
        return layers

    def _failure(self) -> dict[str, Any] | None:
        """How the candidate's own program failed, placed as exactly as any of its runs can."""
        failures = self.candidate.facts.get("failures", {})
        fatal = failures.get("lost") or failures.get(trace.PLAIN)
        if fatal is None and self.job.execution != "eager":
            fatal = failures.get(trace.WHOLE)
        by_layer = failures.get(trace.LAYERS)
        if fatal and by_layer and by_layer.get("phase") == fatal.get("phase"):
            fatal = {
                **by_layer,
                "error": by_layer["error"] if self.job.execution == "eager" else fatal["error"],
            }
        if fatal and fatal.get("op_error") and fatal["op_error"][:80] not in fatal["error"]:
            fatal = {**fatal, "error": f"{fatal['error']}\n{fatal['op_error']}"}
        return fatal and {"call": ["", 0], "phase": "forward", **fatal}

    def _report_failures(self, layers: Audit) -> bool:
        """The reference raised. Returns whether anything is left to judge."""
        theirs, ours = layers.failure or {}, self._failure()
        place = f"`{theirs['call'][0]}`" if theirs.get("call", [""])[0] else "the model"
        if ours and ours["phase"] == theirs.get("phase") == "forward":
            reason = f"Both sides raise in the forward pass of {place}, so the input may not suit it."
            self.result.error = f"{reason}\n{ours['error']}"
            return False
        if not ours:
            hint = " If it cannot run in float64, set reference.dtype=float32." * is_arbiter(
                self.reference.setup
            )
            reason = f"The reference alone raises, in the {theirs.get('phase')} pass of {place}."
            self.result.error = f"{reason}{hint}\n{theirs['error']}"
        return True

    def _with_arbiter(self, direct: Audit) -> Audit:
        """Where the reference rounds too, a float64 side has to say which of the two is off."""
        tolerance, modules = self.job.tolerance, self.candidate.facts["modules"]
        is_calibrated = any(rule_for(tolerance, module).policy == "calibrated" for module in modules)
        same_bits = all(seen.statistics.get("identical") for seen in direct.observations)
        if is_arbiter(self.reference.setup) or direct.failure or same_bits or not is_calibrated:
            return direct
        arbiter = self.start_side("arbiter", arbiter_for(self.reference.setup), self._reference_model)
        audit = self._audit(self.candidate, arbiter).replay()
        if audit.failure:
            self.result.notes.append(
                "The model does not run in float64, so no suspect could be put to experiment."
            )
        return direct if audit.failure else audit

    def _judge(self, layers: Audit) -> None:
        result, facts = self.result, self.candidate.facts
        result.judged += layers.judge()
        if self.job.derivatives != "none" and self.job.backward and not layers.failure:
            result.judged += extras.derivative_findings(layers, self.job.dtype, result.judged)
        self._culprits.add_faults(layers, result.judged)
        has_whole = trace.WHOLE in facts["recordings"] and trace.WHOLE not in facts["failures"]
        if (
            has_whole
            and not layers.failure
            and not self._failure()
            and not any(i.is_fault for i in result.judged)
        ):
            judged, audit = Whole(layers).judge()
            self._program = audit
            result.judged += judged
            innermost = [item for item in judged if item.is_fault][:1]
            self._culprits.add_faults(audit, innermost)
        extras.mark_variation(result.judged, facts)

    def _report_crash(self, layers: Audit | None) -> None:
        failure = self._failure()
        if failure is None:
            return
        if layers and not failure["call"][0]:
            failure = Whole(layers).locate(failure)
        crash = self.result.crash = {
            **self._culprits.add_crash(layers, failure),
            "original": failure["error"],
        }
        finding = Finding("crash", crash["cause"], failure["error"].splitlines()[-1])
        self.result.judged.append(
            extras.stand_in(CallId(*failure["call"]), "crash", "", failure["phase"], finding)
        )

    def _measure_end_to_end(self) -> None:
        drift = self.reference.ask("drift", folder=str(self.candidate.folder))
        self.result.end_to_end, self.result.flipped = drift["rows"], drift["flipped"]
        if self.job.tolerance.policy == "absolute":
            extras.judge_end_to_end(self.result, self.job)

    def _examine(self, side: Side, arbiter: Side) -> tuple[Audit, list[Judged]]:
        """Judge another side than the candidate, on the same weights and batch."""
        examined = Examined(self.scratch / side.role, side)
        examined.capture(self.candidate.facts["input_gradients"], identity(self.job))
        audit = self._audit(examined, arbiter).replay()
        return audit, audit.judge()

    def _judge_reference(self, layers: Audit) -> None:
        audit, judged = self._examine(self.reference, layers.reference)
        faults = [replace(item, side="reference") for item in judged if item.is_fault]
        candidate_departs = any(item.is_fault for item in self.result.judged)
        if faults:
            self.result.departs = "both" if candidate_departs else "reference"
            self.result.judged += faults
            self._culprits.add_faults(audit, faults)

    def _explain(self, layers: Audit) -> None:
        """What the user would ask next."""
        job, result, outcome = self.job, self.result, self.result.outcome
        if (
            outcome.culprit
            and outcome.culprit.is_fault
            and not result.departs
            and job.tolerance.policy == "calibrated"
        ):
            result.departs = self._who_departs(self._program or layers, outcome.culprit)
        if (
            job.execution != "eager"
            and outcome.verdict in ("crash", "mismatch", "precision_loss")
            and self.candidate.side
        ):
            eager = self.start_side("eager", replace(setup_of(job), execution="eager"), job.model, repeats=1)
            audit, judged = self._examine(eager, layers.reference)
            fails = audit.examined.facts["failures"] or any(item.is_fault for item in judged)
            result.notes.insert(0, "It fails in eager mode too." if fails else "In eager mode it passes.")
        if result.trace_facts["distinct"] or result.trace_facts["variation"]:
            result.notes.insert(0, notes.on_strict_determinism(self.candidate, asdict(Setup().determinism)))
        result.notes += notes.on_conditions(job, self.candidate, layers, result.judged)
        result.warnings["candidate"] = self.candidate.ask("warnings") or self.candidate.facts.get(
            "warnings", []
        )
        result.warnings["reference"] = self.reference.ask("warnings")

    def _who_departs(self, layers: Audit, culprit: Judged) -> str | None:
        job, call = self.job, culprit.observation.owner
        same_code = job.reference.model is None and not notes.releases_differ(self.result.environments)
        if culprit.role == "derivative":
            return "both" if same_code else "reference"
        if same_code:
            return "candidate" if is_arbiter(layers.reference.setup) else None
        if not self.candidate.side:
            return None
        own = self.start_side("arbiter", arbiter_for(setup_of(job)), job.model)
        audit = replace(layers, reference=own).replay()
        if audit.failure:
            return None
        if any(item.is_fault and item.observation.owner == call for item in audit.judge()):
            return "candidate"
        if culprit.observation.phase == "forward":
            return "neither"
        checks = [
            side.ask("check_derivative_of", folder=str(layers.folder), call=call)
            for side in (own, layers.reference)
        ]
        ours, theirs = (any(row["answer"] == "wrong" for row in rows) for rows in checks)
        return "both" if ours and theirs else "candidate" if ours else "reference" if theirs else "neither"
