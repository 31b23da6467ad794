"""Where in a tensor some elements lie, in words."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

MOST = 0.9
_STRAY = 8  # an index with this many times fewer elements than the fullest is no part of the place
_FEWEST = 3  # elements to each run of indices. Fewer line up by chance.
_MOST_RUNS = 3
_TELLING_HOLE = 8  # elements that a hole in a run must lack. Chance leaves smaller ones.


def axis_nouns(shape: Sequence[int], model: torch.nn.Module | None = None) -> list[str | None]:
    """What an index of each dimension is, where that is known. `model` is given for a tensor of a batch."""
    nouns: list[str | None] = [None] * len(shape)
    if len(shape) in (1, 2):
        nouns[:] = ["element"] if len(shape) == 1 else ["row", "column"]
    elif shape and model is not None:
        nouns[:2] = "sample", "channel" if any(_has_channels(m, shape) for m in model.modules()) else None
    return nouns


def _has_channels(module: torch.nn.Module, shape: Sequence[int]) -> bool:
    """Whether the layer is made for tensors like this, channels first. Dimension 1 may be tokens or heads."""
    settings = vars(module)
    kernel = settings.get("kernel_size")
    if isinstance(kernel, tuple) and len(kernel) != len(shape) - 2:
        return False
    counts = (settings.get(name) for name in ("in_channels", "out_channels", "num_features", "num_channels"))
    return any(isinstance(count, int) and count == shape[1] for count in counts)


def counts_along(chosen: np.ndarray, axis: int) -> np.ndarray:
    return chosen.sum(axis=tuple(other for other in range(chosen.ndim) if other != axis))


def share_of(chosen: np.ndarray) -> str:
    count = int(chosen.sum())
    return f"{count / chosen.size:.2%} of the elements ({count:,})"


def place_of(chosen: np.ndarray, nouns: Sequence[str | None]) -> str | None:
    """The part of the tensor that holds the chosen elements, but for strays. None if they are scattered."""
    count = int(chosen.sum())
    if count == 1 and chosen.size > 1:
        return f"one element, {[int(i) for i in np.argwhere(chosen)[0]]}"
    if count < _FEWEST:
        return None
    limits = [_limit(counts_along(chosen, axis), axis, nouns) for axis in range(chosen.ndim)]
    if any(limits):
        return ", ".join(filter(None, limits))
    if chosen.ndim >= 4 and min(chosen.shape[-2:]) > 2 and not chosen[..., 1:-1, 1:-1].any():
        return "the border"
    return None


def _limit(counts: np.ndarray, axis: int, nouns: Sequence[str | None]) -> str | None:
    """The indices of one dimension that the elements keep to."""
    hit, size, noun = np.nonzero(counts * _STRAY > counts.max())[0], len(counts), nouns[axis]
    if len(hit) == size or counts[hit].sum() < MOST * counts.sum():
        return None
    suffix = "" if noun else f" of dimension {axis}"
    if len(hit) > 1:
        indices = _indices(hit, counts)
        return indices and f"{noun + 's' if noun else 'indices'} {indices}{suffix}"
    index = int(hit[0])
    if noun is None and "channel" in nouns and index in (0, size - 1):
        return f"the border (the {'last' if index else 'first'} index{suffix})"
    return f"{noun or 'index'} {index}{suffix}" if noun != "sample" or index < size - 1 else "the last sample"


def _indices(hit: np.ndarray, counts: np.ndarray) -> str | None:
    """Several indices as a few runs or a stride, if they are that regular."""
    gaps, first, last = np.diff(hit), int(hit[0]), int(hit[-1])
    if len(hit) > _MOST_RUNS and gaps[0] > 1 and (gaps == gaps[0]).all():
        return f"{first} to {last} in steps of {gaps[0]}"
    by_chance = _TELLING_HOLE / counts[hit].mean()
    breaks = np.nonzero(gaps - 1 >= by_chance)[0]
    is_all = not len(breaks) and max(first, len(counts) - 1 - last) < by_chance
    if is_all or len(breaks) >= _MOST_RUNS:
        return None
    if counts.sum() < _FEWEST * (len(breaks) + 1):
        return None
    runs = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in np.split(hit, breaks + 1)]
    return " and ".join(filter(None, [", ".join(runs[:-1]), runs[-1]]))
