"""What the values of a wrong tensor show of the mistake behind it."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import torch

from ..base.statistics import factor_in
from ..protocol.ranks import (
    BIAS_ON_EACH,
    COPIES_DIFFER,
    NON_FINITE,
    NOT_SUMMED,
    REORDERED,
    SCALED,
    UNCOVERED,
    ZERO,
)
from .boxes import whole_box
from .layout import Fit, Group, Pieces, comparable, distance_of, size_of

_FEWEST_VALUES = 4  # fewer are some multiple of the truth, or in some order, by chance


class Symptom(NamedTuple):
    name: str | None = None
    factors: tuple[float, ...] = ()  # for each rank that has a piece, in their order


def symptom_of(fit: Fit, pieces: Pieces, truth: torch.Tensor, tolerance: float, is_weight: bool) -> Symptom:
    """`is_weight` says that the boxes are certain. Those of any other wrong tensor are only the nearest."""
    if (
        len(fit.by_rank) == len({each.rank for each in pieces})
        and max(fit.by_rank.values(), default=math.inf) <= tolerance
    ):
        return Symptom(UNCOVERED)
    if not fit.whole.is_floating_point():
        return Symptom()
    if not bool(fit.whole.isfinite().all()) and fit.distance > 1:
        return Symptom(NON_FINITE)

    def is_near(values: torch.Tensor, true: torch.Tensor) -> bool:
        return distance_of(values, true, size_of(true), is_exact=False) <= tolerance

    def is_multiple(values: torch.Tensor, true: torch.Tensor) -> bool:
        factor = factor_in(values, true)
        return true.numel() >= _FEWEST_VALUES and bool(factor) and is_near(values / factor, true)

    groups = fit.layout.groups
    values = [comparable(group.values(pieces)) for group in groups]
    if not any(bool(each.any()) for each in values):
        return Symptom(ZERO)
    if all(is_multiple(each, group.part_of(truth)) for each, group in zip(values, groups)):
        factors = {g.members[0].rank: factor_in(each, g.part_of(truth)) for each, g in zip(values, groups)}
        return Symptom(SCALED, tuple(factors[rank] for rank in sorted(factors)))
    copies: dict[Group, list[torch.Tensor]] = defaultdict(list)
    for group in groups:
        if is_weight or group.box == whole_box(group.shape):
            for member in group.members:
                alone = group._replace(members=(member,))
                copies[group._replace(members=())].append(comparable(alone.values(pieces)))
    differing = {place: own for place, own in copies.items() if not all(is_near(c, own[0]) for c in own)}
    for place, own in differing.items():
        total, true = torch.stack(own).sum(0), place.part_of(truth)
        if any(is_near(each, true) for each in own):
            continue
        if is_multiple(total, true):
            return Symptom(NOT_SUMMED)
        if true.dim() > 1 and len(true) > 1 and is_near(_centred(total), _centred(true)):
            return Symptom(BIAS_ON_EACH)
    if differing and not fit.layout.is_summed:
        return Symptom(COPIES_DIFFER)
    ordered = (comparable(side).reshape(-1).sort()[0] for side in (fit.whole, truth))
    return Symptom(REORDERED) if truth.numel() >= _FEWEST_VALUES and is_near(*ordered) else Symptom()


def _centred(values: torch.Tensor) -> torch.Tensor:
    """Without a bias, which each rank may have added to its partial sum."""
    return values - values.mean(0, keepdim=True)
