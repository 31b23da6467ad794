"""Findings, with the figures that back them."""

import math

from .evidence import Finding, Limits, Observation

# A tensor in which a fault of this size would pass unnoticed has not really been checked.
_BLIND = 0.25


def weighed(
    observation: Observation, limits: Limits, verdict: str, cause: str, detail: str | None = None
) -> Finding:
    errors = observation.errors
    statistic = max(errors, key=lambda name: errors[name] / limits[name])
    visible = _visible(observation, min(limits["rms"], limits["bias"]))
    return Finding(verdict, cause, detail, statistic, errors[statistic], limits[statistic], visible)


def acquitted(
    observation: Observation, limits: Limits, cause: str, resolution: float | None = None
) -> Finding:
    """`resolution` is the smallest fault that the evidence would have shown, if less than the limits."""
    verdict = "nondeterministic" if observation.distinct > 1 else "round_off"
    found = weighed(observation, limits, verdict, "summation_order" if observation.distinct > 1 else cause)
    if observation.statistics["identical"] and observation.distinct == 1:
        found = Finding(
            "identical", None, None, found.statistic, 0.0, found.allowance, found.smallest_visible_fault
        )
    visible = _visible(observation, resolution) if resolution else found.smallest_visible_fault or 0.0
    figures = (found.statistic, found.error, found.allowance, visible)
    why = _why_blind(observation) if visible > _BLIND else None
    return (
        Finding("inconclusive", "unseen", why, *figures)
        if why
        else Finding(found.verdict, found.cause, None, *figures)
    )


def _visible(observation: Observation, error: float) -> float:
    signal = observation.statistics["signal"]
    return error / signal if signal else math.inf


def _why_blind(observation: Observation) -> str | None:
    statistics = observation.statistics
    if statistics.get("shared_nan"):
        return "Both sides are NaN."
    if statistics["signal"]:
        return "Rounding or underflow swamps the true values."
    if observation.phase == "backward" and observation.size:
        return "No gradient arrives: it is zero on both sides."
    return "The true values are zero." if statistics["max_abs"] else None
