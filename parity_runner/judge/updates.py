"""Judging an optimizer's update by the change that it makes."""

from collections.abc import Sequence
from dataclasses import replace

from ..verdicts import FAULTS
from ..worker.protocol import thresholds as t
from ..worker.protocol.formats import Precision
from ..worker.protocol.keys import CallId, Key, Phase
from ..worker.protocol.measurements import UpdateRow
from .evidence import Finding, Observation
from .policy import Rule, assess

UPDATE: Phase = "update"
SWALLOWED = "swallowed"

OUTSIDE_STATE = Finding(
    "inconclusive",
    "untried",
    "A copy of the optimizer makes another update, so this one cannot be judged. "
    "Perhaps it keeps state outside itself, as in a global or a file, or under a weight's address.",
)
_UNSHARED_DRAW = Finding("inconclusive", "unshared_draw", "The optimizer draws random numbers of its own.")


def observation_of(row: UpdateRow) -> Observation:
    module, _, name = row.weight.rpartition(".")
    key = Key(module, 0, row.role, f"{name}.{row.slot}" if row.slot else name)
    precision = Precision.of(row.dtype)
    return Observation(
        key, CallId(module, 0), UPDATE, precision, row.statistics, shape=row.shape, dtype=row.dtype
    )


def assess_update(row: UpdateRow, rule: Rule, pairs: Sequence[tuple[float, float]], draws: bool) -> Finding:
    """Judge one tensor of an update. A fixed tolerance applies to the new value, and not to its change."""
    found = (
        _calibrated(row, rule.scale)
        if rule.policy == "calibrated"
        else assess(observation_of(row), rule, pairs)
    )
    assert isinstance(found, Finding)
    return _UNSHARED_DRAW if draws and found.verdict in FAULTS else found


def _calibrated(row: UpdateRow, scale: float) -> Finding:
    found = row.statistics
    figures = ("peak", row.error, row.allowance * scale, row.visible * scale)
    if found.overflow:
        return Finding(
            "precision_loss", "overflow", f"{found.overflow:,} of its values are too large for {row.dtype}."
        )
    if not found.non_finite and row.error <= row.allowance * scale:
        if found.identical:
            return Finding("identical", None, None, *figures[:3])
        if row.visible * scale > t.BLIND:
            return Finding(
                "inconclusive", "unseen", "The rounding of the stored value swamps its change.", *figures
            )
        return Finding("round_off", "rounding", None, *figures)
    wrong = Finding("mismatch", "wrong_value", None, *figures)
    if found.non_finite:
        detail = f"{found.non_finite:,} of its values are NaN or infinite on one side only."
        wrong = Finding("mismatch", "non_finite", detail)
    if row.comes_of_rounding:
        detail = f"Rounding each op's result to {row.dtype} is enough to give this error."
        return replace(wrong, verdict="precision_loss", cause="unstable", detail=detail)
    if row.suits_float32 and not found.non_finite:
        detail = "A float32 constant inside the optimizer would do that."
        return replace(wrong, verdict="precision_loss", cause="narrowing", detail=detail)
    return wrong


def of_lone_zeros(wrong: Finding, on_candidate: bool) -> Finding:
    """A wrong update of a weight whose gradient is zeros on one side, and None on the other."""
    zeros, none = ("candidate", "reference") if on_candidate else ("reference", "candidate")
    detail = (
        f"Its gradient is zeros on the {zeros} and None on the {none}. The optimizer skips a weight that has "
        "none, and applies its decay and momentum to one that has zeros."
    )
    return replace(wrong, verdict="mismatch", cause="missing", detail=detail)


def share_lost(rows: Sequence[UpdateRow]) -> float:
    """The share of the elements that should have moved and did not."""
    return sum(row.lost for row in rows) / max(sum(row.moving for row in rows), 1)


def swallowing(rows: Sequence[UpdateRow]) -> list[UpdateRow]:
    """The weights to blame, if a dtype narrower than float32 loses most of the whole update."""
    narrow = [row if Precision.of(row.dtype).is_narrow else replace(row, lost=0) for row in rows]
    return (
        [row for row in narrow if share_lost([row]) > t.SWALLOWED] if share_lost(narrow) > t.SWALLOWED else []
    )
