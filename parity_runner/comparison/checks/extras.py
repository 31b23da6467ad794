"""Findings that do not come from one tensor's anchored comparison."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...config.schema import Job
from ...judge.combine import Judged
from ...judge.derivatives import assess_derivative, assess_masks
from ...judge.evidence import Finding, Observation
from ...judge.policy import by_threshold, matches, rule_for
from ...judge.precision import Precision
from ...wording import some_names
from ...worker.protocol.keys import ROOT, STEP, CallId, Key, is_inside
from ..result import Result
from ..sides.recorded_side import RecordedSide
from .replay import Replay


def stand_in(
    call: CallId, role: str, name: str, phase: str, finding: Finding, exempt: bool = False
) -> Judged:
    return Judged(
        Observation(Key(*call, role, name), call, phase, Precision.of("float64")), finding, exempt, role
    )


def derivative_findings(audit: Replay, dtype: str) -> list[Judged]:
    found = []
    # The check sees the precision of the reference's run, and a narrow reference proves nothing narrower.
    asked = dtype if audit.reference.setup.dtype == "float64" else audit.reference.setup.dtype
    for check in audit.reference.ask("check_derivatives", folder=str(audit.folder)):
        call = CallId(*check["call"])
        finding = assess_derivative(check, asked)
        item = stand_in(
            call, "derivative", check["name"], "backward", finding, check["exempt"] or audit.is_exempt(call)
        )
        item.known = {name: check[name] for name in ("op", "arguments", "source")}
        found.append(item)
    return found


def mask_findings(candidate: RecordedSide, notes: list[str]) -> list[Judged]:
    if not candidate.facts.get("masks"):
        return []
    finding = assess_masks(candidate.facts["masks"])
    if finding.is_blind:
        notes.append(
            f"Whether the backward pass uses the forward pass's dropout masks is unknown. {finding.detail}"
        )
    return [stand_in(CallId(ROOT, 0), "masks", "dropout", "backward", finding)]


def one_sided(
    candidate: RecordedSide, reference_loaded: dict[str, Any], audit: Replay, notes: list[str]
) -> list[Judged]:
    """The state and the calls that only one side has, with notes. The results show whether they matter."""
    judged = []
    for role, other, found in (
        ("candidate", "reference", candidate.facts["unmatched"]),
        ("reference", "candidate", reference_loaded["unmatched"]),
    ):
        for each in found:
            side = role if each["here"] else other
            module, _, name = each["name"].rpartition(".")
            kind = "parameter" if each["is_parameter"] else "buffer"
            detail = f"Only the {side} has the {kind} `{each['name']}`."
            finding = Finding("inconclusive", "unseen", detail)
            judged.append(stand_in(CallId(module, 0), "state", name, "forward", finding))
    if judged:
        names = [
            f"{item.observation.owner.module}.{item.observation.key.name}".lstrip(".") for item in judged
        ]
        notes.append(f"Only one side has {some_names(names)}. reference.model.rename maps names that differ.")
    units = audit.reply["facts"].get("units", ())
    for side, calls in (
        ("candidate", audit.reply["only_recorded"]),
        ("reference", audit.reply["only_replayed"]),
    ):
        calls = [CallId(*call) for call in calls if not any(is_inside(call[0], unit) for unit in units)]
        if calls and not candidate.facts["failures"] and not audit.failure:
            finding = Finding(
                "inconclusive",
                "unseen",
                f"Only the {side} makes this call, so it was judged with its caller.",
            )
            judged += [stand_in(call, "call", "", "forward", finding) for call in calls]
            names = list(dict.fromkeys(call.module for call in calls))
            notes.append(f"Only the {side} calls {some_names(names)}; each was judged as part of its caller.")
    return judged


def _parameter_names(key: Key) -> tuple[str, str]:
    """The full names that the parameter of a gradient's key may have."""
    name = key.name.removeprefix("parameter.").split("@")[0]
    return (f"{key.module}.{name}", name)


def mark_variation(judged: Sequence[Judged], facts: dict[str, Any]) -> None:
    """Give parameter gradients the counts of the plain runs, which take in all variation before them."""
    counts = {key[3]: count for key, count in facts["distinct"] if key[2] == "param_grad"}
    is_located = any(item.observation.distinct > 1 for item in judged)
    for item in judged:
        seen = item.observation
        if seen.key.role == "param_grad":
            seen.distinct = max(seen.distinct, *(counts.get(name, 1) for name in _parameter_names(seen.key)))
        varies = seen.distinct > 1 or (not counts and facts["distinct"] and item.role == "end_to_end")
        if varies and not is_located and item.finding.verdict in ("round_off", "identical"):
            item.finding = replace(item.finding, verdict="nondeterministic", cause="summation_order")


def judge_end_to_end(result: Result, job: Job) -> None:
    """The `absolute` policy: plain runs decide, and the layers only say where the difference starts."""
    limit = rule_for(job.tolerance, None).largest_difference
    ends = []
    for row in result.end_to_end:
        key = Key(*row["key"])
        module = key.name.rpartition(".")[0] if key.role == "param_grad" else ROOT
        if key.role in ("output", "param_grad") and not any(
            o.module and matches(module, o.module) for o in job.tolerance.overrides
        ):
            exempt = any(matches(module, pattern) for pattern in job.tolerance.exempt)
            phase = "forward" if key.role == "output" else "backward"
            finding = by_threshold("max_abs", row["max_abs"], limit)
            ends.append(
                Judged(
                    Observation(key._replace(module=STEP), CallId(module, 0), phase, Precision.of(job.dtype)),
                    finding,
                    exempt,
                    "end_to_end",
                )
            )
    if not any(item.is_fault for item in ends):
        for item in result.judged:
            inherits = rule_for(job.tolerance, item.observation.owner.module) == rule_for(job.tolerance, None)
            if inherits and item.finding.cause == "tolerance" and not item.run:
                item.finding = replace(item.finding, verdict="round_off", cause="rounding")
        result.culprits[:] = [
            row for row in result.culprits if any(i.is_fault and i.known is row for i in result.judged)
        ]
    result.judged += ends
