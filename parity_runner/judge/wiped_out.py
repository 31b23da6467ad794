"""Judging a tensor whose true values are drowned by correct rounding: its formula is unfit for its dtype."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..worker.protocol import thresholds as t
from ..worker.protocol.measurements import InheritedError
from .bounds import screen
from .evidence import Finding, Observation
from .experiments import ELEMENTS, FLIPS


def is_wiped_out(seen: Observation, finding: Finding) -> bool:
    """Whether round-off drowns the tensor. Not if its true values are zero, or a flipped decision is why."""
    found, is_rounding = seen.measured, finding.is_blind or finding.cause == "rounding"
    if not (is_rounding and found and seen.phase == "forward") or seen.key.is_result or seen.tries(FLIPS):
        return False
    return not has_changed_cells(seen) and found.signal > t.HAS_TRUE_VALUES and found.rms > t.BLIND / t.MARGIN


def has_changed_cells(seen: Observation) -> bool:
    """Whether points on the edge of a cell or a bin fell on its other side, which is a flipped decision."""
    return any(each["has_cells"] for each in seen.results(ELEMENTS))


def suddenly_lost(errors: Sequence[InheritedError]) -> Iterator[InheritedError]:
    """The tensors whose unanchored error jumps far above all before it, as rounded inputs wipe them out."""
    earlier = 0.0
    for each in (each for each in errors if each.signal > t.HAS_TRUE_VALUES):
        if each.rms > max(t.BLIND, t.SUDDEN * earlier):
            yield each
        else:
            earlier = max(earlier, each.rms)


def moves_outputs_grossly(effect: float) -> bool:
    return effect > t.BLIND / t.MARGIN


def assess_inherited(lost: InheritedError, effect: float) -> Finding | None:
    if not moves_outputs_grossly(effect):
        return None
    detail = (
        "It computes well, but the rounding of its inputs or buffers wipes out its true values, and that "
        f"moves the model's outputs by {min(effect, 1):.1%}. Keep those in a wider dtype."
    )
    return Finding("precision_loss", "unstable", detail, "rms", lost.rms, t.BLIND)


def assess_effect(seen: Observation, finding: Finding, effect: float) -> Finding:
    """Make the finding a fault if `effect`, how far its error moves the model's outputs, is large."""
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
