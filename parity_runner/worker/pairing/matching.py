"""Which of their arrays hold the values of which of ours. A pair must be each other's best."""

from __future__ import annotations

from collections import defaultdict
from typing import Dict, Iterable, List, Sequence

import numpy as np

from ..protocol import thresholds as t
from .fitting import Fitting, rank
from .forms import SAMPLED, Arrays, Form, Link, Rows, Shape, covered, forms_of, size_of, whole
from .shortlist import shortlist

Pairs = Dict[int, List[Link]]  # by our array. One that is joined from several of theirs has several links.


def match(ours: Arrays, theirs: Arrays, agreement: float, furthest: float = t.ALIKE) -> Pairs:
    """Each search takes only the arrays that the cheaper ones before it have not settled.

    `agreement` is the distance below which no better partner is looked for.
    """
    links: list[Link] = []
    pairs: Pairs = {}
    for forms_to_search in (_as_one_row, _in_long_rows, _in_short_rows):
        settled = _settled(pairs, agreement)
        taken = {link.ours.number for link in settled}, {e.theirs.number for e in settled if e.theirs.are_all}
        left = [
            {number: forms_to_search(shape) for number, shape in _long_enough(side) if number not in numbers}
            for side, numbers in zip((ours, theirs), taken)
        ]
        leads = shortlist(ours, theirs, *left)
        links += filter(None, (Fitting(ours, e.ours, theirs, e.theirs).best(e.forms) for e in leads))
        pairs = chosen(links, ours, theirs, furthest) if leads else pairs
    return pairs


def distance_of(links: Sequence[Link]) -> float:
    return max(link.distance for link in links)


def share_covered(links: Sequence[Link], ours: Arrays) -> float:
    """The share of one of our arrays that its links cover, leaving padding out."""
    if any(link.ours.chosen is None for link in links):
        return 1.0
    if not links:
        return 0.0
    number = links[0].ours.number
    mask, valid = covered((link.ours for link in links), ours.shapes[number]), ours.valid(number)
    return float((mask if valid is None else mask[valid]).mean())


def chosen(links: Iterable[Link], ours: Arrays, theirs: Arrays, furthest: float = t.ALIKE) -> Pairs:
    """The nearest links, as far as they do not claim the same values. Equal copies may share a partner."""

    def order(link: Link) -> tuple[object, ...]:
        nearness, view = rank(link)
        return nearness * (1 if link.ours.are_all else t.BETTER_FIT), view, link.theirs.number

    pairs: Pairs = defaultdict(list)
    claims: dict[int, list[Link]] = defaultdict(list)
    for link in sorted((each for each in links if each.distance <= furthest), key=order):
        own, rivals = pairs[link.ours.number], claims[link.theirs.number]
        nearer = [each.theirs for each in rivals if each.distance < link.distance * (1 - t.SAME_DISTANCE)]
        if own and link.ours.are_all and link.distance <= own[0].distance * (1 + t.SAME_DISTANCE):
            rivals.append(link)  # a copy of its partner, which no look-alike may take
        is_needed = share_covered(own, ours) < (t.COVERS if link.ours.are_all else 1)
        if not is_needed or _is_taken(link.theirs, nearer, theirs.shapes[link.theirs.number]):
            continue
        if link.ours.are_all or not _is_taken(
            link.ours, [e.ours for e in own], ours.shapes[link.ours.number]
        ):
            own.append(link)
            rivals.append(link)
    return {number: own for number, own in sorted(pairs.items()) if share_covered(own, ours) >= t.COVERS}


def _is_taken(rows: Rows, by: Sequence[Rows], shape: Shape) -> bool:
    if not by or any(each.chosen is None for each in by):
        return bool(by)
    return float(np.mean(rows.of(covered(by, shape)))) > t.MOST


def _long_enough(arrays: Arrays) -> list[tuple[int, Shape]]:
    return [(n, shape) for n, shape in enumerate(arrays.shapes) if size_of(shape) >= t.SHORTEST_ROW]


def _as_one_row(shape: Shape) -> list[Form]:
    return [whole(shape)]


def _in_long_rows(shape: Shape) -> list[Form]:
    return [form for form in forms_of(shape) if form.width >= SAMPLED and form.rows <= t.MOST_ROWS]


def _in_short_rows(shape: Shape) -> list[Form]:
    return [
        form
        for form in forms_of(shape)
        if t.SHORTEST_ROW <= form.width < SAMPLED and form.rows <= t.MOST_ROWS
    ]


def _settled(pairs: Pairs, agreement: float) -> list[Link]:
    """The links that are as near as round-off leaves them, which grows slowly from one to the next."""
    settled: list[Link] = []
    for link in (links[0] for links in pairs.values() if links[0].ours.are_all):
        drift = t.SAME_DRIFT * settled[-1].distance if settled else 0.0
        settled += [link] if link.distance <= max(agreement, drift) else []
    return settled
