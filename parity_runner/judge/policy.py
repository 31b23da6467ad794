"""Judging one tensor by the tolerance policy that holds for its module."""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..verdicts import FAULTS
from ..worker.protocol import thresholds as t
from ..worker.protocol.keys import CallId, module_name
from ..worker.protocol.schema import Tolerance
from .acquit import acquit
from .classify import classify, explain_non_finite
from .evidence import Finding, Needs, Observation
from .experiments import Experiment
from .formulas import weigh_formulas
from .integers import assess_integers
from .suspect import Suspect

# (rtol, atol), as torch.testing.assert_close has them.
_TORCH_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_FORMULAS = "formulas"  # a policy of our own, which users cannot choose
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
    def between_runs(self) -> "Rule":
        """The rule for two runs of one side. Fixed tolerances do not apply there, but `bitwise` does."""
        return self if self.policy == "bitwise" else self._replace(policy="calibrated")

    @property
    def between_formulas(self) -> "Rule":
        """The rule for two formulas in float64, where no kernel's round-off can be the excuse."""
        return self._replace(policy=_FORMULAS) if self.policy == "calibrated" else self

    @property
    def largest_difference(self) -> float:
        return t.DEFAULT_ABSOLUTE if self.atol is None else self.atol


def matches(module: str, pattern: str) -> bool:
    """A pattern covers the modules that it names, and all inside them."""
    return fnmatchcase(module, pattern) or fnmatchcase(module, pattern + ".*")


def is_exempt(tolerance: Tolerance, call: CallId) -> bool:
    return any(matches(module_name(call), pattern) for pattern in tolerance.exempt)


def excused_among(tolerance: Tolerance, modules: Iterable[str]) -> list[str]:
    """The modules that are exempt or have a policy of their own, and so may differ even in float64."""
    usual = rule_for(tolerance, None)
    return [m for m in modules if is_exempt(tolerance, CallId(m, 0)) or rule_for(tolerance, m) != usual]


def rule_for(tolerance: Tolerance, module: str | None) -> Rule:
    rule = Rule(tolerance.layer_policy, tolerance.scale, tolerance.rtol, tolerance.atol)
    for override in tolerance.overrides:
        if module is not None and matches(module, override.module):
            rule = rule._replace(
                **{n: getattr(override, n) for n in Rule._fields if getattr(override, n) is not None}
            )
    return rule


def closeness_pairs(tolerance: Tolerance, modules: list[str]) -> list[tuple[float, float]]:
    """Each (rtol, atol) that the worker has to test, since the judge never sees single elements."""
    rules = {rule_for(tolerance, module) for module in modules}
    return sorted(
        {
            rule.closeness(dtype)
            for rule in rules
            for dtype in _TORCH_DEFAULTS
            if rule.policy == "assert_close"
        }
    )


def assess(seen: Observation, rule: Rule, pairs: Sequence[tuple[float, float]]) -> Finding | Experiment:
    """A finding, or else the experiment whose result has to be added to `seen` before asking again."""
    try:
        finding = _by_rule(seen, rule, pairs)
    except Needs as needs:
        return needs.experiment
    return _UNSHARED_DRAW if seen.hides_draws and finding.verdict in FAULTS else finding


def _by_rule(seen: Observation, rule: Rule, pairs: Sequence[tuple[float, float]]) -> Finding:
    if seen.problem:
        return _incomparable(seen)
    found = seen.statistics
    if found.exact:
        return assess_integers(seen, allows_flips=rule.policy != "bitwise")
    if found.non_finite:
        detail = f"{found.non_finite:,} of its values are NaN or infinite on one side only."
        finding = Finding("mismatch", "non_finite", detail, "peak", math.inf)
        return explain_non_finite(seen, finding) if rule.policy == "calibrated" else finding
    if found.overflow:
        detail = f"{found.overflow:,} of its values are too large for {seen.dtype}."
        return Finding("precision_loss", "overflow", detail, "peak", math.inf)
    if rule.policy == "calibrated":
        suspect = Suspect(seen, rule.scale)
        return acquit(suspect) or classify(suspect)
    if rule.policy == _FORMULAS:
        return weigh_formulas(seen, rule.scale)
    if rule.policy == "assert_close":
        excess = found.closeness[pairs.index(rule.closeness(seen.precision.dtype))]
        return by_threshold("assert_close", excess, 1.0, seen.distinct)
    if rule.policy == "absolute":
        return by_threshold("max_abs", found.max_abs, rule.largest_difference, seen.distinct)
    if found.signed_zeros:
        return Finding("mismatch", "signed_zero", f"{found.signed_zeros:,} of its zeros have the other sign.")
    return by_threshold("max_abs", math.inf if seen.distinct > 1 else found.max_abs, 0.0, seen.distinct)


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
        "distribution": ("distribution", "Its mean or its spread is not that of the reference's own draw."),
        "in_some_runs": ("missing", "Only some runs give it."),
    }[seen.problem or ""]
    return Finding("mismatch", cause, detail)
