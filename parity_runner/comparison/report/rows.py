"""A comparison's result as rows of the tables."""

import json
import statistics
from dataclasses import asdict
from typing import Any

from ...candidates.origin import model_label
from ...judge.budget import token_columns
from ...judge.combine import Judged, observations_in
from ...judge.evidence import Observation
from ...tables.columns import FORMAT_VERSION
from ...tables.tables import Tables
from ...verdicts import exit_status
from ...worker.protocol.keys import LOSS, CallId, module_name
from ...worker.protocol.schema import Job
from ..history import History
from ..result import Result
from . import sentences
from .notes import on_unused
from .training import notes_on_steps, with_steps


def tables_of(job: Job, history: History, run: dict[str, Any]) -> Tables:
    """`run` holds the run's id and the other columns that the comparison knows nothing of."""
    identity, result, listed = {"run_id": run["run_id"]}, history.decisive, history.listed
    row = _run_row(job, result)
    row["summary"] = with_steps(row["summary"], history, job.steps)
    row["notes"] = [*notes_on_steps(history), *row["notes"]]
    return Tables.from_rows(
        runs=[{**row, **run}],
        tensors=[
            {**identity, "step": listed.step, "order": order, **row}
            for order, row in enumerate(_tensor_rows(listed))
        ],
        steps=[{**identity, **step._asdict(), **asdict(step.drift)} for step in history.steps],
        culprits=[{**identity, **asdict(row)} for row in result.culprits.rows],
        graph=[{**identity, **row, "module": module_name(CallId(row["module"], 0))} for row in result.graph],
        pairs=[{**identity, **row} for row in result.pairs],
        tokens=[{**identity, **vars(row)} for row in result.end_to_end.tokens],
        effects=[{**identity, **row} for row in result.effects],
    )


def _run_row(job: Job, result: Result) -> dict[str, Any]:
    outcome = result.outcome
    compared = [item for item in result.judged if item.observation and item.observation.measured]
    counts = [each.values for each in (result.runs.distinct if result.runs else ())]
    counts += [seen.distinct for seen in observations_in(compared)]
    row = {
        "format_version": FORMAT_VERSION,
        "model": model_label(job.model),
        "device": job.device,
        "dtype": job.dtype,
        "batch_size": result.batch_size if len(result.environments) == 2 else job.batch_size,
        "seed": job.seed,
        "verdict": outcome.verdict,
        "cause": outcome.cause,
        "exit_status": exit_status(outcome.verdict, job.tolerance.fail_on),
        "summary": sentences.summary(result, outcome, job),
        "departs": result.departs,
        "output_max_abs_diff": _largest(result, ("output",)),
        "max_abs_diff": _largest(result, ("output", "param_grad")),
        "gradient_relative_diff": sentences.gradient_drift(result),
        "flipped_decisions": result.end_to_end.flipped,
        "repeats": result.runs and result.runs.runs,
        "distinct_values": max(counts, default=None),
        "tensors_compared": len(compared),
        "tensors_inconclusive": sum(item.finding.verdict == "inconclusive" for item in result.judged),
        "smallest_visible_fault": None if job.tolerance.is_budget else _typically_visible(compared),
        "error": result.crash.error if result.crash else result.error,
        "notes": list(dict.fromkeys([*result.notes, *on_unused(result.unused)])),
        "ops_on_cpu": result.ops_on_cpu,
        "config": json.dumps(asdict(job)),
        **dict(zip(("culprit_prompt", "culprit_token"), result.spot or (), strict=False)),
        **token_columns(result.end_to_end.tokens),
    }
    for side in ("candidate", "reference"):
        row[f"{side}_warnings"] = result.warnings.get(side, [])
        row[f"{side}_environment"] = json.dumps(result.environments.get(side, {}))
    row["culprit_step"] = result.step if result.crash or outcome.culprit else None
    if result.crash:
        row.update(
            culprit_module=result.crash.culprit.modules[0],
            culprit_phase=result.crash.culprit.phase,
            culprit_op=result.crash.culprit.op,
            culprit_rank=result.crash.culprit.rank,
        )
    elif outcome.culprit:
        row.update(
            culprit_module=module_name(outcome.culprit.owner),
            culprit_phase=outcome.culprit.phase,
            culprit_op=result.culprits.op_of(outcome.culprit),
            culprit_rank=outcome.culprit.rank,
        )
    return row


def _typically_visible(compared: list[Judged]) -> float | None:
    """The batch is left out, as no side computes it."""
    computed = (item for item in compared if item.observation and not item.observation.is_given)
    sizes = [size for item in computed if (size := item.finding.smallest_visible_fault) is not None]
    return statistics.median(sizes) if sizes else None


def _largest(result: Result, roles: tuple[str, ...]) -> float | None:
    """Integer outputs are left out: a flipped argmax says nothing of size."""
    rows = [row for row in result.end_to_end.rows if row.key.role in roles and not row.exact]
    return max((row.max_abs for row in rows), default=None)


def _tensor_rows(result: Result) -> list[dict[str, Any]]:
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for item in result.judged:
        key = (module_name(item.owner), item.owner.number, item.phase, *_role_and_name(item))
        while key in rows:  # such as one function's derivative in two calls
            key = (*key[:4], key[4] + "'")
        rows[key] = {
            **dict(zip(("module", "call", "phase", "role", "name"), key, strict=True)),
            "module_type": result.calls[item.owner].kind if item.owner in result.calls else None,
            "exempt": item.exempt,
            "rank": item.rank,
            **_tensor_columns(item.observation),
            **asdict(item.finding),
        }
    return list(rows.values())


def _tensor_columns(seen: Observation | None) -> dict[str, Any]:
    if seen is None:
        return {"distinct_values": 1}
    columns: dict[str, Any] = {"shape": seen.shape, "dtype": seen.dtype, "distinct_values": seen.distinct}
    if found := seen.measured:
        digits = None if found.exact else min(17.0, sentences.digits(found.rms))
        columns.update(max_abs_diff=found.max_abs, digits=digits, worst_index=found.worst_index)
    return columns


def _role_and_name(item: Judged) -> tuple[str, str]:
    """A tensor is listed under the call that made it, so one at another call's boundary names that call."""
    key, owner = item.key, item.owner
    role, name = str(key.role), key.name
    if key.is_total_of_parameter:
        role, name = "param_grad", f"sum of {key.differentiated.name}"
    elif key.is_result:
        name = f"{role}.{name}" + (f" ({item.run})" if item.run else "")
        role = item.role or "result"
    elif key.call != owner:
        name = f"{key.module}[{key.number}].{name}"
    if owner.module == LOSS and not key.is_result:
        role, name = ("loss", "loss") if role == "output" else (role, f"loss.{name}")
    if item.role and item.role != role:
        role, name = item.role, f"{role}.{name}"
    return role, f"reference: {name}" if item.side == "reference" else name
