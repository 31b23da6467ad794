"""The optimizer's update, as one more call to judge."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...judge.choices import UNSHARED_CHOICE
from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.policy import closeness_pairs, is_exempt, rule_for
from ...judge.updates import (
    OUTSIDE_STATE,
    SWALLOWED,
    UPDATE,
    assess_update,
    observation_of,
    of_lone_zeros,
    share_lost,
    swallowing,
)
from ...reproduce_update import write_update_reproducer
from ...sides.sides import RunsScript
from ...verdicts import FAULTS, PASSES
from ...worker.protocol import thresholds, trace
from ...worker.protocol.keys import Key
from ...worker.protocol.measurements import UpdateRow
from ...worker.protocol.messages import ReplayUpdate, UpdateReplayed
from ...worker.protocol.records import Description, OptimizerClass
from ...worker.protocol.schema import Job, Tolerance
from ..explain.culprits import Culprit
from ..explain.names import Calls
from ..explain.reproducers import offered
from ..findings import Findings
from ..step import Step

_NOTABLE_SHARE = 0.005  # share of lost updates that gets a note; any dtype loses a few
_SKIPPED = "The scaled gradients overflowed, so the update was skipped, as GradScaler does."
_OWN_STATE = "The optimizers differ, so each kept its own state, and only the weights were compared."


def check_update(step: Step) -> Iterator[Findings]:
    candidate, job, folder = step.candidate, step.job, step.result.culprits.output_dir
    if not job.has_optimizer:
        return
    failure = candidate.runs.failures.get(trace.UPDATE)
    request = update_request(
        candidate.folder / trace.UPDATE, job.tolerance, candidate.description.modules, folder
    )
    if not step.result.has_fault:  # or a missing gradient has been reported already
        request.has_gradient = step.direct.reply.has_gradient
    reply = step.reference.ask(request)
    if reply.failure:
        who = "Both optimizers raise" if failure else "The reference's optimizer alone raises"
        step.result.error = f"{who}.\n{reply.failure.error}"
    elif failure:
        yield Findings(crashes=[failure])
    else:
        update = Update(request, reply, job.tolerance)
        yield from update.findings(step.layers.calls, candidate.description, job, candidate.run_script)


def update_request(
    folder: Path, tolerance: Tolerance, modules: list[str], output_dir: Path | None
) -> ReplayUpdate:
    pairs = closeness_pairs(tolerance, modules)
    data_path = str(output_dir / "reproducers" / "update.npz") if output_dir else None
    return ReplayUpdate(str(folder), list(map(list, pairs)), data_path)


def _is_named_by(job: Job, kind: OptimizerClass) -> bool:
    is_known = kind.module.startswith(("torch.optim.", "model_file_"))
    return is_known or f"{kind.module}.{kind.name}" == job.optimizer._target_


@dataclass
class Update:
    """The findings on one optimizer update. The constructor judges the reference's reply."""

    request: ReplayUpdate
    reply: UpdateReplayed
    tolerance: Tolerance
    judged: list[Judged] = field(init=False)

    def __post_init__(self) -> None:
        rows = self.reply.rows
        self.judged = [self._judged(row) for row in rows]
        self._rows = {item.key: row for item, row in zip(self.judged, rows, strict=True)}
        self._counted = [
            row for item, row in zip(self.judged, rows, strict=True) if not (item.exempt or item.is_fault)
        ]
        swallowed = {row.weight for row in swallowing(self._counted)}
        self.judged = [
            self._as_swallowed(item) if self._swallows(item, swallowed) else item for item in self.judged
        ]

    def _judged(self, row: UpdateRow) -> Judged:
        seen, pairs = observation_of(row), [(rtol, atol) for rtol, atol in self.request.closeness]
        finding = assess_update(row, rule_for(self.tolerance, seen.owner.module), pairs, self.reply.draws)
        if (
            finding.verdict in FAULTS
            and Key(row.weight, 0, row.role, row.slot) in self.reply.unshared_choices
        ):
            finding = UNSHARED_CHOICE
        if finding.verdict in FAULTS and self.reply.keeps_state_outside:
            finding = OUTSIDE_STATE
        if finding.verdict in FAULTS and row.weight in self.reply.lone_zeros:
            finding = of_lone_zeros(finding, self.reply.lone_zeros[row.weight])
        return Judged(
            seen.key, seen.owner, UPDATE, finding, seen, is_exempt(self.tolerance, seen.owner), row.role
        )

    def _swallows(self, item: Judged, swallowed: set[str]) -> bool:
        is_calibrated = rule_for(self.tolerance, item.owner.module).policy == "calibrated"
        is_right = item.finding.verdict in PASSES or item.finding.is_blind
        return (
            is_calibrated and is_right and item.role == "update" and self._rows[item.key].weight in swallowed
        )

    def _as_swallowed(self, item: Judged) -> Judged:
        share = share_lost([self._rows[item.key]])
        finding = Finding("precision_loss", SWALLOWED, self._lost, "share_lost", share, thresholds.SWALLOWED)
        return replace(item, finding=finding)

    @property
    def _lost(self) -> str:
        dtypes = " and ".join(sorted({row.dtype for row in self._counted if row.lost}))
        return (
            f"{share_lost(self._counted):.0%} of the weights that should move stay as they are in {dtypes}."
        )

    def findings(
        self, calls: Calls, side: Description, job: Job, run_script: RunsScript | None
    ) -> Iterator[Findings]:
        """Yield the findings and notes. `side`, `job` and `run_script` are needed for the reproducer."""
        optimizer, (shown, script) = self.reply.header.optimizer, self._reproducer(side, job, run_script)
        rows = {}
        for item in (item for item in self.judged if item.is_fault):
            kind = calls[item.owner].kind if item.owner in calls else None
            place = (
                (None, "clip_grad_norm_")
                if item.role == "clipped_grad"
                else (optimizer.source, f"{optimizer.name}.step")
            )
            row = rows[item] = Culprit.of(item, kind, *place)
            row.show(
                self._rows[item.key].pattern, f"the {item.key.role.replace('_', ' ')} of `{item.key.name}`"
            )
            row.reproducer = script if item is shown else None
        yield Findings(self.judged, culprits=rows)
        for note in reversed(self._notes):
            yield Findings(lead_note=note)

    @property
    def _notes(self) -> list[str]:
        reply = self.reply
        is_noted = not any(item.finding.cause == SWALLOWED for item in self.judged)
        notes = {
            _SKIPPED: reply.header.is_skipped,
            self._lost: is_noted and share_lost(self._counted) >= _NOTABLE_SHARE,
            _OWN_STATE: not reply.shares_state,
            f"The optimizer itself computes in {reply.computes_in}, so it was judged at that precision.": (
                reply.computes_in
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def _reproducer(
        self, side: Description, job: Job, run_script: RunsScript | None
    ) -> tuple[Judged | None, str | None]:
        """Write a script for one wrong update. Returns that finding and the script's relative path."""
        script = self.reply.script
        if not (script and self.request.data_path):
            return None, None
        data = Path(self.request.data_path)
        shown = (i for i in self.judged if i.is_fault and i.role != "clipped_grad")
        item = next((i for i in shown if self._rows[i.key].weight == script.weight), None)
        # A loaded trace has no side to run scripts, and may name no class but torch's or the job's own.
        if item is None or not (run_script or _is_named_by(job, self.reply.header.optimizer)):
            data.unlink()
            return None, None
        path = offered(
            write_update_reproducer(data, script, self.reply.header.optimizer, side, job.model.source),
            run_script,
        )
        return item, path
