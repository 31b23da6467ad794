"""Whether two models ask for the same dropout, where it had to be switched off for their comparison."""

from collections import Counter
from collections.abc import Sequence

from ..worker.protocol.keys import CallId, is_inside
from ..worker.protocol.measurements import Dropout
from .evidence import Finding
from .formulas import OTHER_FORMULA


def assess_dropouts(
    candidate: Sequence[Dropout], reference: Sequence[Dropout]
) -> tuple[CallId, Finding] | None:
    """One side may drop in a layer of its own what the other drops inside a kernel, so the totals count."""
    theirs, ours = (_by_place(side) for side in (candidate, reference))
    places = [place for place in {**theirs, **ours} if theirs[place] != ours[place]]
    rates = [{m: sorted(r for name, r in side if name == m) for m, _ in places} for side in (theirs, ours)]
    surplus: Counter[float] = Counter()
    for module, rate in places:
        surplus[rate] += theirs[module, rate] - ours[module, rate]
    swapped = [
        m for m, _ in places if rates[0][m] and rates[1][m] and set(rates[0][m]).isdisjoint(rates[1][m])
    ]
    unbalanced = [module for module, rate in places if surplus[rate]]
    for module in (m for m in [*swapped, *unbalanced] if rates[0][m] != rates[1][m]):
        detail = f"It has {_rates(rates[0][module])}, and the reference {_rates(rates[1][module])}."
        lacking = [side for side, own in zip((candidate, reference), rates, strict=True) if not own[module]]
        if any(not each.rate and _is_near(each.module, module) for side in lacking for each in side):
            return CallId(module, 0), Finding(
                "inconclusive", "unshared_draw", f"{detail} That side draws by other means."
            )
        return CallId(module, 0), Finding("mismatch", OTHER_FORMULA, detail)
    for module in unbalanced:
        detail = (
            "Its dropout covers more values on one side. To compare the masks, run both eagerly on a CPU."
        )
        return CallId(module, 0), Finding("inconclusive", "unshared_draw", detail)
    return None


def _is_near(first: str, second: str) -> bool:
    return first == second or is_inside(first, second) or is_inside(second, first)


def _by_place(dropouts: Sequence[Dropout]) -> Counter[tuple[str, float]]:
    found: Counter[tuple[str, float]] = Counter()
    for each in (each for each in dropouts if each.rate):
        found[each.module, round(each.rate, 6)] += each.elements  # a rate may have been through float32
    return found


def _rates(rates: Sequence[float]) -> str:
    return f"dropout at a rate of {' and '.join(f'{rate:g}' for rate in rates)}" if rates else "no dropout"
