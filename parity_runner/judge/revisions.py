"""Verdicts that depend on more than their own tensor."""

from collections.abc import Sequence
from dataclasses import replace

from ..worker.protocol.keys import ROOT, STEP, CallId, module_of
from ..worker.protocol.measurements import EndToEndRow
from ..worker.protocol.records import Distinct
from ..worker.protocol.schema import Tolerance
from .combine import Judged, observations_in
from .policy import by_threshold, is_exempt, matches, rule_for

_STATE = ("buffer", "parameter", "input")  # roles that the end-to-end runs do not compare


def with_variation(judged: Sequence[Judged], distinct: Sequence[Distinct]) -> list[Judged]:
    """Add to each parameter's gradient how many values it took in the unobserved repeats.

    Where no module was seen to vary on equal inputs, the results that did vary are `nondeterministic`.
    """
    counts = {key.name: values for key, values in distinct if key.role == "param_grad"}
    is_located = any(seen.distinct > 1 for seen in observations_in(judged))

    def revised(item: Judged) -> Judged:
        seen = item.observation
        if seen and seen.key.role == "param_grad":
            name = seen.key.differentiated.name  # relative to its module, unless the weight is another's
            values = max(seen.distinct, counts.get(f"{seen.key.module}.{name}", 1), counts.get(name, 1))
            seen = replace(seen, distinct=values)
        varies = (seen and seen.distinct > 1) or (not counts and item.role == "end_to_end")
        finding = item.finding
        if varies and not is_located and finding.verdict in ("round_off", "identical"):
            finding = replace(finding, verdict="nondeterministic", cause="summation_order")
        return replace(item, observation=seen, finding=finding)

    return [revised(item) for item in judged] if distinct else list(judged)


def by_absolute_policy(
    judged: Sequence[Judged], rows: Sequence[EndToEndRow], tolerance: Tolerance
) -> tuple[list[Judged], dict[Judged, Judged | None]]:
    """Under policy=absolute, the end-to-end differences decide, and layers only show where they start.

    Returns the findings on those runs, and the earlier ones that they excuse.
    """
    rule, ends = rule_for(tolerance, None), []
    for row in rows:
        owner = CallId(module_of(row.key.name) if row.key.role == "param_grad" else ROOT, 0)
        has_own_rule = any(each.module and matches(owner.module, each.module) for each in tolerance.overrides)
        if not has_own_rule:
            finding = by_threshold("max_abs", row.max_abs, rule.largest_difference)
            key = row.key._replace(module=STEP)
            ends.append(
                Judged(key, owner, key.phase, finding, exempt=is_exempt(tolerance, owner), role="end_to_end")
            )
    if any(item.is_fault for item in ends):
        return ends, {}

    def excused(item: Judged) -> Judged:
        is_state = item.key.role in _STATE and (item.key.is_result or item.key.role == "buffer")
        if (
            item.finding.cause != "tolerance"
            or item.run
            or is_state
            or rule_for(tolerance, item.owner.module) != rule
        ):
            return item
        return replace(item, finding=replace(item.finding, verdict="round_off", cause="rounding"))

    return ends, {item: excused(item) for item in judged}
