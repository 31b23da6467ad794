"""Pairing the model's outputs. They may lie in other containers and layouts, but never in another order."""

from __future__ import annotations

import itertools
import operator
from typing import Collection, Mapping, Sequence

from ..protocol import thresholds as t
from .fitting import Fitting
from .forms import Arrays, Link, Shape, size_of, squeezed
from .matching import Pairs, chosen, share_covered


def match_outputs(
    ours: Arrays, theirs: Arrays, among: Mapping[int, Collection[int]], are_results: bool = True
) -> Pairs:
    """`among` gives, for each of our outputs, their arrays that it may be. A dump's shapes mean less."""
    fittings = (
        Fitting(ours, first, theirs, second) for first, seconds in among.items() for second in seconds
    )

    def has_a_layout(link: Link) -> bool:
        shapes = ours.shapes[link.ours.number], theirs.shapes[link.theirs.number]
        return not are_results or link.view != "reshaped" or is_regrouping(*shapes)

    pairs = chosen(filter(has_a_layout, filter(None, (each.plainest() for each in fittings))), ours, theirs)
    return {number: links for number, links in pairs.items() if share_covered(links, ours) == 1}


def is_regrouping(first: Shape, second: Shape) -> bool:
    """Whether one shape only merges axes of the other, unlike a reshape in place of a transpose."""
    ends, other_ends = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return max(ends) == max(other_ends) and (ends <= other_ends or other_ends <= ends)


def may_hold(shape: Shape, theirs: Shape) -> bool:
    """Whether one of a dump's arrays is worth comparing with an output that its search found nothing for."""
    if size_of(shape) == size_of(theirs):
        return True
    differing = [a != b for a, b in zip(squeezed(shape), squeezed(theirs))]
    is_alike = len(squeezed(shape)) == len(squeezed(theirs)) and sum(differing) == 1
    return is_alike and min(size_of(shape), size_of(theirs)) >= t.MANY


def likeliest(shape: Shape, name: str, names: Mapping[int, str], shapes: Sequence[Shape]) -> int | None:
    """Which of their unclaimed outputs is meant for one of ours, where the values are too far off to say."""

    def likeness(number: int) -> tuple[bool, bool, bool]:
        return size_of(shapes[number]) == size_of(shape), names[number] == name, shapes[number] == shape

    return max(names, key=likeness, default=None)
