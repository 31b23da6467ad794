"""Judging one tensor by the tolerance policy that holds for its module."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..config.schema import Tolerance
from ..verdicts import FAULTS
from .breakdown import as_breakdown
from .evidence import Finding, Observation, Request
from .explain import explain
from .integers import assess_integers

# (rtol, atol), as torch.testing.assert_close has them.
_TORCH_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_ABSOLUTE = 1e-2
# Any fault could hide here, so the run is no pass.
_UNSHARED_DRAW = Finding(
    "inconclusive", "unshared_draw", "It draws random numbers that the sides could not share."
)
_NOT_COMPARED = {
    "after_shape": "It depends on a tensor whose shape differs.",
    "after_non_finite": "It comes after a NaN or an infinity that only one side has.",
    "one_sided": "Only the reference has it.",
}


class Rule(NamedTuple):
    policy: str
    scale: float
    rtol: float | None
    atol: float | None

    def closeness(self, dtype: str) -> tuple[float, float]:
        rtol, atol = _TORCH_DEFAULTS[dtype]
        return (rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol)

    @property
    def largest_difference(self) -> float:
        return _ABSOLUTE if self.atol is None else self.atol


def matches(module: str, pattern: str) -> bool:
    """A pattern covers the modules that it names, and all inside them."""
    return fnmatchcase(module, pattern) or fnmatchcase(module, pattern + ".*")


def rule_for(tolerance: Tolerance, module: str | None) -> Rule:
    rule = Rule(tolerance.policy, tolerance.scale, tolerance.rtol, tolerance.atol)
    for override in tolerance.overrides:
        if module is not None and matches(module, override.module):
            rule = rule._replace(
                **{n: getattr(override, n) for n in Rule._fields if getattr(override, n) is not None}
            )
    return rule


def closeness_pairs(tolerance: Tolerance, modules: list[str], dtypes: list[str]) -> list[tuple[float, float]]:
    """Each (rtol, atol) that the worker has to test, since the judge never sees single elements."""
    rules = {rule_for(tolerance, module) for module in modules}
    return sorted(
        {rule.closeness(dtype) for rule in rules for dtype in dtypes if rule.policy == "assert_close"}
    )


def assess(observation: Observation, rule: Rule, pairs: Sequence[tuple[float, float]]) -> Finding | Request:
    answer = _by_rule(observation, rule, pairs)
    if observation.hides_draws and isinstance(answer, Finding) and answer.verdict in FAULTS:
        return _UNSHARED_DRAW
    is_open = rule.policy == "calibrated" and "rms" in observation.statistics
    return as_breakdown(observation, answer) if is_open and isinstance(answer, Finding) else answer


def _by_rule(observation: Observation, rule: Rule, pairs: Sequence[tuple[float, float]]) -> Finding | Request:
    statistics = observation.statistics
    if observation.problem:
        return _incomparable(observation)
    if statistics.get("exact"):
        return assess_integers(observation, allows_flips=rule.policy != "bitwise")
    if statistics.get("non_finite"):
        detail = f"{statistics['non_finite']:,} of its values are NaN or infinite on one side only."
        return Finding("mismatch", "non_finite", detail, "peak", math.inf)
    if statistics.get("overflow"):
        detail = f"{statistics['overflow']:,} of its values are too large for {observation.dtype}."
        return Finding("precision_loss", "overflow", detail, "peak", math.inf)
    if rule.policy == "calibrated":
        return explain(observation, rule.scale)
    if rule.policy == "assert_close":
        excess = statistics["closeness"][pairs.index(rule.closeness(observation.precision.dtype))]
        return by_threshold("assert_close", excess, 1.0, observation.distinct)
    if rule.policy == "bitwise" and statistics.get("signed_zeros"):
        return Finding(
            "mismatch", "signed_zero", f"{statistics['signed_zeros']:,} of its zeros have the other sign."
        )
    limit = 0.0 if rule.policy == "bitwise" else rule.largest_difference
    varies = rule.policy == "bitwise" and observation.distinct > 1
    return by_threshold("max_abs", math.inf if varies else statistics["max_abs"], limit, observation.distinct)


def by_threshold(statistic: str, error: float, limit: float, distinct: int = 1) -> Finding:
    if not error <= limit:
        return Finding("mismatch", "tolerance", None, statistic, error, limit)
    if distinct > 1:
        return Finding("nondeterministic", "summation_order", None, statistic, error, limit)
    return Finding(
        "round_off" if error else "identical", "rounding" if error else None, None, statistic, error, limit
    )


def _incomparable(seen: Observation) -> Finding:
    if seen.problem == "unshared_draw":
        return _UNSHARED_DRAW
    if seen.problem in _NOT_COMPARED:
        return Finding("inconclusive", "unseen", f"Not compared. {_NOT_COMPARED[seen.problem]}")
    what = "gradient" if seen.phase == "backward" else "such output"
    cause, detail = {
        "shape": ("shape", f"Its shape is {seen.shape}, and the reference's is {seen.reference_shape}."),
        "dtype": ("dtype", f"Its dtype is {seen.dtype}, and the reference's is {seen.reference_dtype}."),
        "missing": ("missing", f"The candidate gives no {what}, and the reference does."),
        "extra": ("missing", f"The reference gives no {what}, and the candidate does."),
        "in_some_runs": ("missing", "Only some runs give it."),
    }[seen.problem or ""]
    return Finding("mismatch", cause, detail)
