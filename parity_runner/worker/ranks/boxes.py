"""A box is a part of a tensor: some of the indices along each dimension."""

from __future__ import annotations

import itertools
from typing import Any, Sequence, Tuple

import numpy as np
import torch

Indices = Sequence[int]  # a range, or a tuple if they follow no pattern
Box = Tuple[Indices, ...]

_MOST_SHOWN = 4  # of the stretches in a dimension's indices


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def is_regular(box: Box) -> bool:
    return all(isinstance(indices, range) for indices in box)


def tidied(indices: Sequence[int]) -> Indices:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    even = range(indices[0], indices[-1] + 1, max(step, 1))
    return even if list(even) == list(indices) else tuple(indices)


def subscript_of(box: Box) -> tuple[Any, ...]:
    """What a tensor is indexed with, to read or write the box."""
    ranges = [indices for indices in box if isinstance(indices, range)]
    if len(ranges) == len(box):
        return tuple(slice(each.start, each.stop, each.step) for each in ranges)
    return tuple(torch.from_numpy(axis) for axis in np.ix_(*(np.asarray(indices) for indices in box)))


def usual_parts(size: int, count: int) -> list[Indices]:
    """The ways to take `count` of `size` indices that `chunk`, `tensor_split` or a sampler's stride gives."""
    if count == size:
        return [range(size)]
    starts = sorted({*range(0, size - count + 1, count), *range(size - count, -1, -count)})
    strided = (
        range(start, size, step) for step in {size // count, -(-size // count)} for start in range(step)
    )
    return [
        *(range(at, at + count) for at in starts),
        *(s for s in strided if len(s) == count and s.step > 1),
    ]


def in_words(box: Box, shape: Sequence[int]) -> str:
    """As Python would index it, such as `[:, 16:32]`."""
    if box == whole_box(shape):
        return "whole"
    return f"[{', '.join(':' if i == range(n) else _indices_in_words(i) for i, n in zip(box, shape))}]"


def _indices_in_words(indices: Indices) -> str:
    if isinstance(indices, range):
        return f"{indices.start}:{indices.stop}" + (f":{indices.step}" if indices.step > 1 else "")
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    stretches = [[index for _, index in group] for _, group in groups]
    if len(stretches) > _MOST_SHOWN:
        return f"{len(indices)} chosen"
    return " and ".join(f"{each[0]}:{each[-1] + 1}" for each in stretches)


def as_json(box: Box) -> list[Any]:
    return [{"range": [i.start, i.stop, i.step]} if isinstance(i, range) else list(i) for i in box]


def from_json(stored: Sequence[Any]) -> Box:
    return tuple(range(*each["range"]) if isinstance(each, dict) else tuple(each) for each in stored)
