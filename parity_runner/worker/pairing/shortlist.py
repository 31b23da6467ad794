"""Which arrays are worth comparing, found in a time that grows with their number and not with its square.

A row's hash says, for some pairs of its values, which is the larger. That survives rounding and most faults,
and rows with other values hardly ever share it. Each hash that two arrays share is a vote for their pair.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ..protocol import thresholds as t
from .forms import Arrays, Form

_BITS = 24
_HASHES, _HASHES_OF_FEW = 3, 12  # for each row. A few rows need more, for one of them to survive a fault.
_FEW_ROWS = 4
_PLACE_VALUES = 1 << np.arange(_BITS, dtype=np.int64)
_FORMS_TRIED = 3  # for one pair of arrays


class Lead(NamedTuple):
    ours: int
    theirs: int
    forms: list[tuple[Form, Form]]  # in which they seem to share rows, the likeliest first


class _Hashes(NamedTuple):
    values: np.ndarray
    owners: np.ndarray  # for each value, its place in `forms`
    forms: list[tuple[int, Form]]


@functools.lru_cache(maxsize=None)
def _compared(columns: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.RandomState(0)
    first = generator.randint(0, columns, _HASHES_OF_FEW * _BITS)
    return first, (first + generator.randint(1, columns, len(first))) % columns


def _hashes_of(sample: np.ndarray, width: int) -> np.ndarray:
    count = _HASHES_OF_FEW if len(sample) <= _FEW_ROWS else _HASHES
    first, second = (columns[: count * _BITS] for columns in _compared(sample.shape[1]))
    bits = (sample[:, first] > sample[:, second]).reshape(len(sample), count, _BITS)
    orders = bits @ _PLACE_VALUES
    hashes = (orders + ((np.arange(count) + width * _HASHES_OF_FEW) << _BITS))[
        orders != 0
    ]  # 0: a constant row
    return hashes if len(sample) == 1 else np.unique(hashes)


def _hashed(arrays: Arrays, forms: Mapping[int, Sequence[Form]], widths: set[int]) -> _Hashes:
    values, owners = [np.zeros(0, np.int64)], []
    for number, of_array in forms.items():
        wanted = [form for form in of_array if form.width in widths]
        if wanted:
            array = arrays.read(number)
            values += [_hashes_of(form.sample(array), form.width) for form in wanted]
            owners += [(number, form) for form in wanted]
    counts = [len(each) for each in values[1:]]
    return _Hashes(np.concatenate(values), np.repeat(np.arange(len(owners)), np.array(counts, int)), owners)


def _sorted(hashes: _Hashes) -> _Hashes:
    order = np.argsort(hashes.values)
    return _Hashes(hashes.values[order], hashes.owners[order], hashes.forms)


def _votes(ours: _Hashes, theirs: _Hashes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of forms, each with the share of the smaller one's hashes that both have."""
    ours, (values, owners, _) = _sorted(ours), _sorted(theirs)  # a search in order stays in the cache
    first = np.searchsorted(values, ours.values)
    counts = np.searchsorted(values, ours.values, "right") - first
    counts[counts > t.COMMON_HASH] = 0
    places = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    pairs = np.repeat(ours.owners, counts) * len(theirs.forms) + owners[places]
    pairs, votes = np.unique(pairs, return_counts=True)
    own, other = np.divmod(pairs, max(len(theirs.forms), 1))
    hashes = np.minimum(np.bincount(ours.owners)[own], np.bincount(theirs.owners)[other])
    kept = (votes > 1) | (hashes <= _HASHES_OF_FEW)  # among many rows, one may share a hash by chance
    return own[kept], other[kept], (votes / hashes)[kept]


def _are_near_the_best(side: _Hashes, places: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Where an array's best partner shares nearly all its hashes, one that shares half is no rival."""
    numbers = np.array([number for number, _ in side.forms], int)[places]
    best = np.zeros(numbers.max(initial=0) + 1)
    np.maximum.at(best, numbers, shares)
    return shares >= best[numbers] * np.maximum(best[numbers] * t.COVERS, 1 / t.BETTER_FIT)


def shortlist(
    ours: Arrays,
    theirs: Arrays,
    our_forms: Mapping[int, Sequence[Form]],
    their_forms: Mapping[int, Sequence[Form]],
) -> list[Lead]:
    """The likeliest partners of each of our arrays, and of each of theirs, among those with forms given."""
    own, other = ({f.width for forms in side.values() for f in forms} for side in (our_forms, their_forms))
    hashes = _hashed(ours, our_forms, own & other), _hashed(theirs, their_forms, own & other)
    forms: dict[tuple[int, int], list[tuple[Form, Form]]] = defaultdict(list)
    ours_at, theirs_at, shares = _votes(*hashes)
    for_ours, for_theirs = (_are_near_the_best(*each, shares) for each in zip(hashes, (ours_at, theirs_at)))
    kept = np.flatnonzero(for_ours | for_theirs)
    taken: dict[tuple[int, int], float] = defaultdict(float)  # by side and array
    for vote in kept[np.argsort(-shares[kept], kind="stable")].tolist():
        (first, our_form), (second, their_form) = (
            hashes[0].forms[ours_at[vote]],
            hashes[1].forms[theirs_at[vote]],
        )
        has_room = (for_ours[vote] and taken[0, first] < t.SHORTLIST) or (
            for_theirs[vote] and not taken[1, second]
        )
        if (first, second) not in forms and has_room:
            # A tensor that is joined from its samples needs room for each of them.
            taken[0, first] += min(1.0, max(their_form.rows / our_form.rows, 1 / t.SHORTLIST))
            taken[1, second] += 1
        if (first, second) in forms or has_room:
            forms[first, second].append((our_form, their_form))
    return [Lead(*pair, found[:_FORMS_TRIED]) for pair, found in forms.items()]
