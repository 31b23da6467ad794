"""A tensor's local errors, reduced to a small grid."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ..protocol.patterns import ErrorMap, MapAxis
from .places import counts_along

_MOST_CELLS = 64  # along each side


def map_of(errors: np.ndarray, wrong: np.ndarray, floor: float, nouns: Sequence[str | None]) -> ErrorMap:
    """Each cell has the largest error of its elements, as a mean would hide one row among thousands."""
    long = [axis for axis, size in enumerate(errors.shape) if size > 1]
    shown = sorted(sorted(long, key=lambda axis: (_unevenness(wrong, axis), errors.shape[axis]))[-2:])
    cells = errors.max(axis=tuple(axis for axis in range(errors.ndim) if axis not in shown))
    axes = []
    for position, axis in enumerate(shown):
        size = errors.shape[axis]
        step = 1 << ((size - 1) // _MOST_CELLS).bit_length()  # a power of two, as a kernel's tiles are
        cells = np.maximum.reduceat(cells, np.arange(0, size, step), axis=position)
        axes.append(MapAxis(axis, nouns[axis] or "index", step))
    rows = [
        [0 if cell <= floor else _short(cell) if cell < math.inf else None for cell in row]
        for row in np.atleast_2d(cells).tolist()
    ]
    return ErrorMap(list(errors.shape), axes, _short(floor), rows)


def _unevenness(wrong: np.ndarray, axis: int) -> int:
    """How far the fullest index is above the mean. It is coarse, so that chance leaves a tie."""
    counts = counts_along(wrong, axis)
    return int(2 * math.log2(counts.max() / counts.mean())) if counts.any() else 0


def _short(value: float) -> float:
    return float(f"{min(value, 1e300):.2g}")
