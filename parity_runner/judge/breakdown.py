"""A gross error that is still the right formula: rounding each op's result is enough to make it."""

from dataclasses import replace
from typing import Any

from .evidence import Finding, Observation, Request


def as_breakdown(observation: Observation, finding: Finding) -> Finding | Request:
    """The finding, or `precision_loss` in its place if it is such a mismatch."""
    if finding.verdict != "mismatch" or finding.cause not in ("non_finite", "wrong_value"):
        return finding
    if observation.precision.dtype == "float64" or observation.is_opaque:
        return finding
    if not observation.tries("rounded"):
        return Request("rounded")
    rounded = next(iter(observation.results("rounded")), None)
    if rounded is None or not _is_reproduced(observation, rounded):
        return finding
    if rounded["overflowed_in"]:
        cause, detail = "overflow", f"The result of {rounded['overflowed_in']['op']} is too large for it."
    else:
        cause, detail = "unstable", "Rounding each op's result is enough to give this error."
    return replace(finding, verdict="precision_loss", cause=cause, detail=detail)


def _is_reproduced(observation: Observation, rounded: dict[str, Any]) -> bool:
    spoilt, still_spoilt = observation.statistics.get("non_finite"), rounded.get("non_finite", 0)
    if spoilt:  # the last bit, which kernels may round otherwise, decides for those next to a pole
        return still_spoilt <= spoilt / 2
    return not still_spoilt and all(rounded[n] <= observation.errors[n] / 16 for n in ("rms", "peak"))
