"""The size of the true values around each element, which its error is held against.

An element's own size will not do, since any sum can come out near zero by chance. Nor will the tensor's,
which hides a quiet part. So each channel, row or token gets a scale of its own. Any other quiet part, such as
a tile, shows in the quietest short run of neighbours that an element lies in.
"""

from __future__ import annotations

import numpy as np

from ..base.statistics import sampling_step

_DOUBLINGS = (1, 2, 4)  # which make runs of 8
_FEWEST = 4  # values that tell a size
_FEWEST_FOR_A_SCALE, _ENOUGH_FOR_A_SCALE = 8, 256  # values at one index
_CANCELLED = 1e-13  # of the typical size: the reference's own round-off, where the truth is zero
_LOUDEST = 1e20  # of the typical size, so that float32 holds the sums
_BEYOND_CHANCE = 100  # in one tensor of this many, an element is that small by chance
_ENOUGH = 1 << 20  # values to take a quantile of


def some_of(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // _ENOUGH | 1]


def typical_size(sizes: np.ndarray) -> float:
    """From the lower quartile, which a mask's huge fill does not move."""
    present = some_of(sizes[sizes > 0])
    return 2 * float(np.quantile(present, 0.25)) if len(present) else 0.0


def local_sizes(sizes: np.ndarray, typical: float) -> np.ndarray:
    """`sizes` are the true values' magnitudes. Zeros tell no size, so the scales alone hold for them."""
    is_present = sizes > _CANCELLED * typical
    axes = [axis for axis, length in enumerate(sizes.shape) if length >= _FEWEST]
    scales = np.full((1,) * sizes.ndim, typical)
    evened = np.where(is_present, np.minimum(sizes / typical, _LOUDEST), 0).astype(np.float32)
    for axis in range(sizes.ndim):
        along = _scales_along(evened, axis)
        evened /= along
        scales = scales * along
    runs = np.full_like(evened, np.inf)
    for axis in axes:
        _lower_to_runs(*(np.moveaxis(each, axis, 0) for each in (runs, evened, is_present)))
    around = np.where(is_present & (runs < np.inf), runs, 1) * scales
    if len(axes) < 2:  # as in a bias, a channel has too few elements for a run
        around[is_present & (sizes * (_BEYOND_CHANCE * sizes.size) < around)] = 0
    return np.maximum(around, sizes, out=around)


def _scales_along(sizes: np.ndarray, axis: int) -> np.ndarray:
    """The median size at each index, without its zeros, or 1 where too few tell. It broadcasts to `sizes`."""
    slices = np.moveaxis(sizes, axis, 0).reshape(sizes.shape[axis], -1)
    ordered = np.sort(slices[:, :: sampling_step(slices.shape[1], _ENOUGH_FOR_A_SCALE)], axis=1)
    counts = (ordered > 0).sum(axis=1)
    medians = ordered[np.arange(len(ordered)), -1 - counts // 2]
    shape = [-1 if each == axis else 1 for each in range(sizes.ndim)]
    return np.where(counts >= _FEWEST_FOR_A_SCALE, medians, 1).reshape(shape)


def _lower_to_runs(around: np.ndarray, sizes: np.ndarray, is_present: np.ndarray) -> None:
    """Lower each element of `around` to the least mean of a run along the first axis that holds it."""
    means, counts, shifts = sizes, is_present.astype(np.uint8), []
    for doubling in _DOUBLINGS:  # a running total would lose a quiet run behind a loud one
        if 2 * doubling <= len(sizes):
            means, counts = (each[:-doubling] + each[doubling:] for each in (means, counts))
            shifts.append(doubling)
    means /= np.maximum(counts, 1)
    means[counts < _FEWEST] = np.inf
    least = np.full_like(around, np.inf)
    least[: len(means)] = means
    for shift in shifts:
        least[shift:] = np.minimum(least[shift:], least[:-shift])
    np.minimum(around, least, out=around)
