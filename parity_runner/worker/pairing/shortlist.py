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
    packed = np.zeros((len(sample), count, 8), np.uint8)
    bits = (sample[:, first] > sample[:, second]).reshape(len(sample), count, _BITS)
    packed[..., : _BITS // 8] = np.packbits(bits, axis=2)
    orders = packed.view("<i8")[..., 0]
    kinds = (np.arange(count) + width * _HASHES_OF_FEW) << _BITS
    return np.unique((orders + kinds)[orders != 0])  # a constant row has no order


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


def _votes(ours: _Hashes, theirs: _Hashes) -> dict[tuple[int, int], float]:
    """By pair of forms, the share of the smaller one's hashes that both have."""
    order = np.argsort(theirs.values)
    values, owners = theirs.values[order], theirs.owners[order]
    first = np.searchsorted(values, ours.values)
    counts = np.searchsorted(values, ours.values, "right") - first
    counts[counts > t.COMMON_HASH] = 0
    places = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    pairs, votes = np.unique(
        np.repeat(ours.owners, counts) * len(theirs.forms) + owners[places], return_counts=True
    )
    own, other = np.divmod(pairs, max(len(theirs.forms), 1))
    shares = votes / np.minimum(np.bincount(ours.owners)[own], np.bincount(theirs.owners)[other])
    return dict(zip(zip(own.tolist(), other.tolist()), shares.tolist()))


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
    best: dict[tuple[str, int], list[float]] = defaultdict(list)  # the shares of those already taken

    def has_room(side: str, number: int, share: float, most: int) -> bool:
        taken = best[side, number]
        return len(taken) < most and (not taken or share * t.BETTER_FIT >= taken[0])

    for places, share in sorted(_votes(*hashes).items(), key=lambda each: -each[1]):
        (first, our_form), (second, their_form) = (side.forms[place] for side, place in zip(hashes, places))
        is_new = (first, second) not in forms
        if is_new and not (
            has_room("ours", first, share, t.SHORTLIST) or has_room("theirs", second, share, 1)
        ):
            continue
        for each in (("ours", first), ("theirs", second)) if is_new else ():
            best[each].append(share)
        forms[first, second].append((our_form, their_form))
    return [Lead(*pair, found[:_FORMS_TRIED]) for pair, found in forms.items()]
