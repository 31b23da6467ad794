"""Findings on ranks that together compute something else than one device, in the user's words."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..wording import joined, number
from ..worker.protocol import ranks
from ..worker.protocol.keys import ROOT, CallId, is_within
from ..worker.protocol.measurements import Dropout
from ..worker.protocol.ranks import Clipping, Parting
from ..worker.protocol.thresholds import SAME_CLIPPING
from .combine import Judged
from .evidence import Finding
from .formulas import OTHER_FORMULA

_FACTORS = {0.5: "half of", 0.25: "a quarter of", 2.0: "twice", -1.0: "the negative of"}
_SAME = 1e-6


def on_ranks(some: Sequence[int], count: int) -> str:
    if len(some) == count:
        return "on every rank"
    return f"on rank{'s' * (len(some) > 1)} {joined([str(rank) for rank in some])}"


def assess_parting(parting: Parting, count: int, in_float64: bool, later: str | None) -> Finding:
    """`later` names the tensor that is wrong because of this one, if this one is only in the wrong form."""
    what = "gradient" if parting.phase == "backward" else "value"
    where = on_ranks(parting.ranks, count)
    size = f"It is off by {number(parting.error)} of its size{' even in float64' * in_float64}, {where}."
    if parting.error is None:
        cause, detail = "missing", f"Only one side has such a {what}: the ranks, or the one device."
    elif parting.symptom == ranks.NOT_SUMMED:
        cause, detail = (
            "not_summed",
            f"It is not summed over the ranks, and so is only a share of the true one, {where}.",
        )
    elif parting.symptom == ranks.BIAS_ON_EACH:
        cause = "not_summed"
        detail = f"It is not summed over the ranks here, and the whole bias is added to the share {where}."
    elif parting.symptom == ranks.NON_FINITE:
        cause, detail = "non_finite", f"It has NaNs or infinities that one device lacks, {where}."
    elif parting.symptom == ranks.SCALED:
        cause, detail = "wrong_factor", _scaled(parting, what, where)
    elif parting.symptom == ranks.COPIES_DIFFER:
        cause, detail = "copies_differ", f"The ranks' copies differ. {size}"
    elif parting.symptom == ranks.REORDERED:
        cause, detail = "wrong_order", f"It has the right values in another order, {where}."
    elif parting.symptom == ranks.UNCOVERED:
        cause, detail = "missing", "Each rank's piece is right, but a part of it is on no rank."
    elif parting.symptom == ranks.ZERO:
        cause, detail = "missing", f"It is zero or missing, {where}."
    else:
        cause, detail = OTHER_FORMULA, size
    detail += f" That makes {later} wrong." if later else ""
    return Finding("mismatch", cause, detail, "rms", parting.error)


def assess_rates(theirs: Sequence[Dropout], ours: Sequence[Dropout], rank: int) -> tuple[str, Finding] | None:
    """The first module whose dropout has another rate on this rank. The counts of elements differ anyway."""
    spread, on_one = ({(each.module, each.rate) for each in side if each.rate} for side in (theirs, ours))
    for module, rate in sorted(spread ^ on_one):
        is_on_ranks = (module, rate) in spread
        # A module that was rewritten may apply a child's dropout itself.
        others = {
            r for m, r in (on_one if is_on_ranks else spread) if is_within(m, module) or is_within(module, m)
        }
        if rate not in others:
            sides = (
                f"rank {rank}, and not on one device"
                if is_on_ranks
                else f"one device, and not on rank {rank}"
            )
            return module, Finding("mismatch", OTHER_FORMULA, f"It has a dropout of {rate:g} on {sides}.")
    return None


def parted_update(weight: str, some: Sequence[int], count: int) -> Judged:
    module, _, name = weight.rpartition(".")
    where = on_ranks(some, count)
    detail = (
        "The ranks' copies differ after it, though their gradients were equal, or zeros on one and None on "
        f"another. It shows {where}."
    )
    item = Judged.of_call(
        CallId(module, 0), "update", name, "update", Finding("mismatch", "copies_differ", detail)
    )
    return replace(item, ranks=tuple(some))


def assess_clipping(clipping: Clipping) -> Judged | None:
    """In float64 even a small error in the norm shows, such as that of a tied weight counted twice."""
    true = clipping.true_factor
    wrong = {
        rank: factor
        for rank, factor in enumerate(clipping.factors)
        if factor is not None and not math.isclose(factor, true, rel_tol=SAME_CLIPPING)
    }
    if not wrong:
        return None
    factor, where = next(iter(wrong.values())), on_ranks(list(wrong), len(clipping.factors))
    detail = (
        f"Clipping takes another norm than one device does. Even in float64 it scales the gradients by "
        f"{factor:.6g} {where}, and the true factor is {true:.6g}."
    )
    finding = Finding("mismatch", "wrong_factor", detail, "bias", abs(factor / true - 1))
    return replace(Judged.of_call(CallId(ROOT, 0), "gap", "clipping", "update", finding), ranks=tuple(wrong))


def _scaled(parting: Parting, what: str, where: str) -> str:
    first, *others = factors = parting.factors
    if all(math.isclose(first, each, rel_tol=_SAME) for each in others):
        return f"It is {_times(first)} the true {what}, {where}."
    each = joined([f"{factor:.6g}" for factor in factors])
    return f"It is the true {what} times a different factor on each rank: {each}."


def _times(factor: float) -> str:
    words = next(
        (words for known, words in _FACTORS.items() if math.isclose(factor, known, rel_tol=_SAME)), None
    )
    return words or f"{factor:.6g} times"
