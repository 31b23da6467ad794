"""The verdict and its reason, in words."""

import math
from collections import Counter
from collections.abc import Sequence

from ...judge.combine import Judged, Outcome, observations_in
from ...judge.evidence import Finding, Observation
from ...judge.formulas import OTHER_FORMULA
from ...judge.updates import SWALLOWED, UPDATE
from ...sides.sides import implementations_differ
from ...verdicts import FAULTS, PASSES
from ...wording import counted, joined, number, source_line
from ...worker.protocol.formats import AS_BUILT, FORMATS
from ...worker.protocol.kernel_checks import KERNEL_ROLES
from ...worker.protocol.keys import LOSS, ROOT
from ...worker.protocol.schema import Job
from ..explain.culprits import Culprit
from ..explain.names import named_call, named_tensor
from ..result import Crash, Result

_NOTABLE_DRIFT = 1e-3
_NO_TENSOR = ("derivative", "masks", "state", "call", "draw", *KERNEL_ROLES)
_STATES = {"crash": "failing", "mismatch": "wrong", "precision_loss": "losing digits"}
_DEPARTS = {
    "reference": "It is the reference that departs from float64 or from finite differences.",
    "both": "Both sides have the fault.",
}


def digits(relative_error: float) -> float:
    """How many leading decimal digits agree."""
    return max(0.0, -math.log10(relative_error)) if relative_error > 0 else math.inf


def summary(result: Result, outcome: Outcome, job: Job) -> str:
    reason = f"{_reason(result, outcome, job)} {result.conclusion}".strip()
    tokens = result.end_to_end.tokens
    if not tokens:
        return reason
    positions = counted(len(tokens), "position")
    if changed := sum(not row.top_agrees for row in tokens):
        return f"{reason} The top token changed at {changed:,} of {positions}."
    return f"{reason} No top token changed, in {positions}."


def _reason(result: Result, outcome: Outcome, job: Job) -> str:
    dtype = job.autocast or result.dtype or job.dtype
    if result.crash:
        return " ".join(
            filter(None, [_crash(result.crash), result.crash.stands, _tally(result.culprits.rows)])
        )
    if outcome.verdict == "error":
        return result.error or ""
    if outcome.culprit:
        return f"{_culprit(result, outcome.culprit, dtype)} {_departs(result, outcome.culprit, job)}".strip()
    if outcome.verdict == "inconclusive":
        reasons = [
            i.finding.detail for i in result.judged if i.finding.is_blind and i.phase == outcome.unseen_phase
        ]
        commonest = max(reasons, key=reasons.count) if reasons else "There was no tensor to compare."
        return f"Too little of the {outcome.unseen_phase} pass could be checked. {commonest}"
    if outcome.verdict == "identical":
        return "Every compared tensor has the same bits on both sides."
    return result.opening or _round_off(result, dtype)


def _departs(result: Result, culprit: Judged, job: Job) -> str:
    if result.departs == "neither":
        if job.reference.model:
            return "The two sides compute different formulas."
        if implementations_differ(job):
            return "The result depends on how the batch is split."
        return "Each side is consistent with itself in float64: the behaviour changed."
    if result.departs != "candidate":
        return _DEPARTS.get(result.departs or "", "")
    if implementations_differ(job) and culprit.role not in ("formula", "draw", "derivative"):
        return "The candidate computes its own formula badly."
    is_same_code = not (implementations_differ(job) or result.releases_differ)
    return "" if is_same_code else "It is the candidate that departs from float64 or from finite differences."


def gradient_drift(result: Result) -> float | None:
    rows = [row for row in result.end_to_end.rows if row.key.role == "param_grad"]
    energy = sum(row.energy for row in rows)
    return math.sqrt(sum(row.error_energy for row in rows) / energy) if energy else None


def _round_off(result: Result, dtype: str) -> str:
    if all(
        item.finding.statistic in ("max_abs", "assert_close", "derivative", None) for item in result.judged
    ):
        return "Every difference is within the tolerance that was set."
    precisions = [seen.precision for seen in observations_in(result.judged)]
    coarsest = max(precisions, key=lambda each: each.unit, default=None)
    if coarsest and coarsest.allowed:  # the model may have turned autocast or TF32 on itself
        dtype = coarsest.dtype if coarsest.unit == FORMATS[coarsest.dtype].unit else coarsest.allowed
    within = "the round-off of its own dtype" if dtype == AS_BUILT else f"{dtype} round-off"
    updates = " and update" if any(item.phase == UPDATE for item in result.judged) else ""
    sentence = f"{_what_agrees(result.judged, updates)} with the reference to within {within}."
    drift = gradient_drift(result) or 0.0
    if drift < _NOTABLE_DRIFT:
        return sentence
    if any(item.finding.cause == OTHER_FORMULA for item in result.judged):
        return f"{sentence} End to end the gradients differ by {drift:.1%}."
    if not _is_all_round_off(result):
        return f"{sentence} End to end the gradients differ by {drift:.1%}. Not all of that was judged."
    reason = "each layer magnifies the round-off of those before it"
    if result.end_to_end.flipped:
        reason = f"round-off flipped {counted(result.end_to_end.flipped, 'decision')}, such as a ReLU's"
    return f"{sentence} End to end the gradients still differ by {drift:.1%}, because {reason}."


def _what_agrees(judged: Sequence[Judged], updates: str) -> str:
    """It says "every layer" only if each was compared by itself, and none was too faint or exempt."""
    calls = [item for item in judged if item.role == "call"]
    if any(item.finding.is_blind for item in calls):
        has_pairs = any(item.owner.module not in (ROOT, LOSS) and item.counts for item in judged)
        return (
            "The results and the layers that pair up agree"
            if has_pairs
            else "No layer pairs up, and the results agree"
        )
    if any(item.exempt and item.finding.verdict not in PASSES for item in judged):
        return f"Every layer{updates} that is not exempt agrees"
    layers = {(item.owner, item.phase) for item in judged if item.observation and not item.key.is_result}
    if layers - {(item.owner, item.phase) for item in judged if item.counts}:
        return f"Every layer{updates} that could be judged agrees"
    return f"Every layer{updates} agrees"


def _is_all_round_off(result: Result) -> bool:
    """Whether every tensor and every result was compared and passed, which leaves no other cause."""
    has_exempt_fault = any(item.finding.verdict in FAULTS for item in result.judged)
    skips_some = any(seen.problem for seen in observations_in(result.judged))
    return result.is_accounted_for and not has_exempt_fault and not skips_some


def _culprit(result: Result, item: Judged, dtype: str) -> str:
    seen, finding = item.observation, item.finding
    dtype = seen.precision.dtype if seen else "Its own dtype" if dtype == AS_BUILT else dtype
    name, detail = named_call(result.calls, item.owner), finding.detail or ""
    if finding.verdict == "nondeterministic":
        return f"Results vary from run to run, within round-off, starting in the {item.phase} pass of {name}."
    if item.role in ("gap", "budget"):
        return detail
    if item.phase == UPDATE:
        return _update(item)
    tensor = (
        None
        if item.role in _NO_TENSOR
        else named_tensor(result.calls, item.key, item.owner, [i.key for i in result.judged])
    )
    if finding.verdict == "precision_loss":
        if tensor is None or seen is None or finding.cause == "overflow" or finding.error == math.inf:
            where = f" in {tensor}" if tensor else ""
            return f"{dtype} was asked for, and {name} does not deliver it{where}. {detail}"
        return f"{dtype} was asked for; {name} {_delivery(seen, finding, dtype, tensor)}"
    subject = _subject(item, name, tensor)
    if finding.cause == "changed_weight":
        return f"{subject} has other values. {detail}"
    if finding.verdict == "inconclusive":
        return f"{subject} cannot be judged. {detail}"
    error, allowance = number(finding.error), number(finding.allowance)
    if finding.cause == "tolerance":
        return f"{subject} is outside the tolerance: {finding.statistic} is {error}, of {allowance} allowed."
    if finding.cause == OTHER_FORMULA and finding.allowance:
        return f"{subject} is wrong by {error} even in float64, where {dtype} round-off explains {allowance}."
    if finding.cause in ("wrong_value", "race") and finding.allowance:
        return f"{subject} is wrong by {error}, where round-off explains {allowance}. {detail}".strip()
    return f"{subject} is wrong. {detail}".strip()


def _update(item: Judged) -> str:
    finding, detail = item.finding, item.finding.detail or ""
    if finding.cause == SWALLOWED:
        return f"The updates are too small for the weights' dtype. {detail}"
    name, _, slot = item.key.name.partition(".")
    weight = f"`{item.owner.module}.{name}`" if item.owner.module else f"`{name}`"
    subject = {
        "update": f"The update of {weight}",
        "optimizer_state": f"The optimizer's `{slot}` for {weight}",
        "clipped_grad": f"As the optimizer gets it, the gradient of {weight}",
    }[item.key.role]
    error, allowance = number(finding.error), number(finding.allowance)
    if finding.cause == "tolerance":
        return f"{subject} is outside the tolerance: {finding.statistic} is {error}, of {allowance} allowed."
    if finding.cause == "wrong_value":
        return f"{subject} is wrong by {error} of its size, where round-off explains {allowance}."
    state = {"mismatch": "is wrong", "precision_loss": "loses its digits"}.get(
        finding.verdict, "cannot be judged"
    )
    return f"{subject} {state}. {detail}"


def _subject(item: Judged, name: str, tensor: str | None) -> str:
    if tensor is None:
        is_unplaced = item.role == "masks" and not item.owner.module
        return f"The {item.phase} pass of {'the model' if is_unplaced else name}"
    if item.run:
        return f"In {item.run}, {tensor}"
    return (
        f"After the step, {tensor}" if item.key.is_result else f"In the {item.phase} pass of {name}, {tensor}"
    )


def _delivery(seen: Observation, finding: Finding, dtype: str, tensor: str) -> str:
    delivered = (
        max(seen.statistics.rms, finding.error or 0.0)
        if finding.cause == "unstable" and finding.statistic in ("rms", "part")
        else seen.statistics.rms
    )
    cast = seen.cast if finding.cause == "narrowing" else None
    alike = [
        name for name, form in FORMATS.items() if form.unit / 8 < delivered < 2 * form.unit and name != dtype
    ]
    like = cast.dtype if cast else next(iter(alike), None) if finding.cause != "quantization" else None
    likeness = f", as {like} does" if like else ""
    why = f"The narrowing is at {source_line(cast.source)}." if cast else finding.detail
    count = counted(math.floor(digits(delivered)), "digit")
    return f"delivers {count}{likeness}, in {tensor}. {why}"


def _tally(culprits: Sequence[Culprit]) -> str:
    """Count the culprits by kind, for a step that crashed and has several."""
    kinds = Counter(
        "missing" if row.cause == "unsupported_op" else _STATES[row.verdict]
        for row in culprits
        if row.verdict in FAULTS
    )
    if kinds.total() < 2:
        return ""
    return f"The culprits in all: {joined([f'{count} {kind}' for kind, count in kinds.items()])}."


def _crash(crash: Crash) -> str:
    culprit = crash.culprit
    module = f"`{culprit.modules[0]}`" if culprit.modules[0] else "the model"
    place = "the update" if culprit.phase == UPDATE else f"the {culprit.phase} pass of {module}"
    if culprit.cause == "unsupported_op":
        return f"The candidate's backend has no kernel for {culprit.op}, which {place} needs."
    if "modified by an inplace operation" in crash.error:
        return f"A tensor that {place} needs was overwritten in place."
    return f"The candidate {culprit.cause} in {place}."
