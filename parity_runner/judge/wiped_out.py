"""A tensor in which honest rounding leaves nothing of the true values. Its formula is unfit for its dtype."""

from dataclasses import replace

from . import thresholds as t
from .bounds import screen
from .evidence import Finding, Observation
from .experiments import FLIPS


def is_wiped_out(seen: Observation, finding: Finding) -> bool:
    """As against one whose true values are zero, or whose error comes from a flipped decision."""
    found, is_rounding = seen.measured, finding.is_blind or finding.cause == "rounding"
    if not (is_rounding and found and seen.phase == "forward") or seen.key.is_result or seen.tries(FLIPS):
        return False
    return found.signal > t.HAS_TRUE_VALUES and found.rms > t.BLIND / t.MARGIN


def assess_effect(seen: Observation, finding: Finding, effect: float) -> Finding:
    """`effect` is how far that tensor moves the model's outputs, with the round-off that it inherited."""
    if effect <= max(t.MARGIN * screen(seen)["rms"], t.MATTERS):
        return finding
    detail = (
        f"Rounding wipes out its true values, and that moves the model's outputs by {min(effect, 1):.1%}."
    )
    return replace(
        finding,
        verdict="precision_loss",
        cause="unstable",
        detail=detail,
        statistic="rms",
        error=seen.statistics.rms,
        allowance=t.BLIND / t.MARGIN,
    )
