"""Whether two programs are random in the same way, beyond what one step's shared draws can show."""

from collections import Counter
from collections.abc import Sequence

from ..worker.protocol.keys import CallId, Key, is_inside, is_within
from ..worker.protocol.measurements import Draws, Dropout, Scatter
from .evidence import Finding
from .formulas import OTHER_FORMULA

_OTHER_COUNT = "Its dropout covers more values on one side. To compare the masks, run both eagerly on a CPU."
_STUCK = "It draws the same random numbers in every call, and the reference draws new ones."
_NOT_STUCK = "It draws new random numbers in every call, and the reference always the same."


def assess_dropouts(
    candidate: Sequence[Dropout], reference: Sequence[Dropout]
) -> tuple[CallId, Finding] | None:
    """Compare the sides' dropout by totals: one may do in a layer what the other does in a kernel."""
    theirs, ours = (_by_place(side) for side in (candidate, reference))
    places = [place for place in {**theirs, **ours} if theirs[place] != ours[place]]
    kinds = [{m: {kind for name, kind in side if name == m} for m, _ in places} for side in (theirs, ours)]
    surplus: Counter[str] = Counter()
    for module, kind in places:
        surplus[kind] += theirs[module, kind] - ours[module, kind]
    swapped = [m for m, _ in places if kinds[0][m] and kinds[1][m] and kinds[0][m].isdisjoint(kinds[1][m])]
    unbalanced = [module for module, kind in places if surplus[kind]]
    for module in (m for m in [*swapped, *unbalanced] if kinds[0][m] != kinds[1][m]):
        first, second = (" and ".join(sorted(own[module])) or "no dropout" for own in kinds)
        finding = Finding("mismatch", OTHER_FORMULA, f"It has {first}, and the reference {second}.")
        lacking = [side for side, own in zip((candidate, reference), kinds, strict=True) if not own[module]]
        if any(not each.rate and _is_near(each.module, module) for side in lacking for each in side):
            detail = f"{finding.detail} The side without it draws by other means."
            finding = Finding("inconclusive", "unshared_draw", detail)
        return CallId(module, 0), finding
    return (
        (CallId(unbalanced[0], 0), Finding("inconclusive", "unshared_draw", _OTHER_COUNT))
        if unbalanced
        else None
    )


def assess_draws(candidate: Draws, reference: Draws) -> tuple[Key, Finding] | None:
    """Find a side that repeats its random numbers in each call, where the other draws new ones."""
    for own, other, detail in ((candidate, reference, _STUCK), (reference, candidate, _NOT_STUCK)):
        only_fresh = {key.module for key in other.fresh} - {key.module for key in other.stuck}
        for key in own.stuck:
            if key.module in only_fresh or (other.fresh and not other.stuck):
                is_candidates = own is candidate or key.module in only_fresh
                return key if is_candidates else other.fresh[0], Finding("mismatch", "distribution", detail)
    return None


def assess_scatter(found: Scatter) -> Finding:
    what = "Dropout" if found.kind == "strength" else "Another seed"
    detail = (
        f"{what} moves the converted program's outputs by {found.of_program:.1%}, "
        f"and those of the model's own code by {found.of_code:.1%}."
    )
    return Finding("mismatch", "distribution", detail)


def _is_near(first: str, second: str) -> bool:
    return is_within(first, second) or is_inside(second, first)


def _by_place(dropouts: Sequence[Dropout]) -> Counter[tuple[str, str]]:
    """Count the elements under dropout, by module and rate. Rates keep six digits, as float32 would."""
    found: Counter[tuple[str, str]] = Counter()
    for each in (each for each in dropouts if each.rate):
        found[each.module, f"{each.function} at a rate of {each.rate:.6g}"] += each.elements
    return found
