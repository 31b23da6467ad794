"""Integers have no round-off, so they may differ only where round-off flipped the decision that made them."""

from ..worker.protocol import thresholds as t
from .evidence import Finding, Observation
from .experiments import NEAR_TIES


def assess_integers(seen: Observation, allows_flips: bool) -> Finding:
    if seen.statistics.identical:
        return Finding("identical", error=0.0)
    if seen.key.role == "text":
        return Finding(
            "inconclusive", "unread", "It is text, and differs. Whether round-off did that is unknown."
        )
    differing = seen.statistics.differing
    detail = f"{differing:,} of its integer values differ."
    if seen.decisions_shared or not allows_flips:
        return Finding("mismatch", "wrong_value", detail)
    jittered = seen.result(NEAR_TIES)
    if jittered is None:
        if seen.precision.is_narrow or differing <= t.FEW_FLIPS * seen.size:
            return Finding(
                "inconclusive", "untried", f"{detail} Whether round-off flipped them was not tried."
            )
        return Finding("mismatch", "wrong_value", detail)
    # A jitter of the whole step tells only how many flip, and not which.
    is_counted = "flipped" in jittered
    unexplained = (
        max(0, differing - t.MORE_FLIPS * jittered["flipped"]) if is_counted else jittered["unexplained"]
    )
    if unexplained <= t.MAY_BE_MISSED * differing:
        return Finding("round_off", "flipped_decision", f"{detail} Round-off can flip them.")
    which = "them" if unexplained == differing else f"{unexplained:,} of them"
    return Finding("mismatch", "wrong_value", f"{detail} Round-off cannot flip {which}.")
