"""Findings, with the figures that back them."""

import math

from ..worker.protocol import thresholds as t
from .evidence import Finding, Limits, Observation


def weighed(
    seen: Observation, limits: Limits, verdict: str, cause: str, detail: str | None = None
) -> Finding:
    """A finding that quotes the statistic which is largest in relation to its limit."""
    errors = seen.errors
    statistic = max(errors, key=lambda name: errors[name] / limits[name])
    visible = _visible(seen, min(limits["rms"], limits["bias"]))
    return Finding(verdict, cause, detail, statistic, errors[statistic], limits[statistic], visible)


def acquitted(seen: Observation, limits: Limits, cause: str, resolution: float | None = None) -> Finding:
    """A pass, or `inconclusive` if the limits are too wide for any fault to show.

    `resolution` is the smallest fault that the evidence would have shown, if that is less than the limits.
    """
    verdict = "nondeterministic" if seen.distinct > 1 else "round_off"
    found = weighed(seen, limits, verdict, "summation_order" if seen.distinct > 1 else cause)
    if seen.statistics.identical and seen.distinct == 1:
        found = Finding(
            "identical", None, None, found.statistic, 0.0, found.allowance, found.smallest_visible_fault
        )
    visible = _visible(seen, resolution) if resolution else found.smallest_visible_fault or 0.0
    figures = (found.statistic, found.error, found.allowance, visible)
    why = _why_blind(seen) if visible > t.BLIND else None
    return (
        Finding("inconclusive", "unseen", why, *figures)
        if why
        else Finding(found.verdict, found.cause, None, *figures)
    )


def _visible(seen: Observation, error: float) -> float:
    signal = seen.statistics.signal
    return error / signal if signal else math.inf


def _why_blind(seen: Observation) -> str | None:
    statistics = seen.statistics
    if statistics.shared_nan:
        return "Both sides are NaN."
    if statistics.signal:
        return "Rounding or underflow swamps the true values."
    if seen.phase == "backward" and seen.size:
        return "No gradient arrives: it is zero on both sides."
    return "The true values are zero." if statistics.max_abs else None
