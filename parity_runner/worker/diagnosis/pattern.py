"""What a wrong tensor's error looks like, in words."""

from __future__ import annotations

import numpy as np

from ..protocol import thresholds

_MOST = 0.9
_ENOUGH = 1 << 20  # values to take a median of


def describe_pattern(actual: np.ndarray, expected: np.ndarray, threshold: float, is_batched: bool) -> str:
    """`threshold` is the relative error above which an element counts as wrong."""
    with np.errstate(all="ignore"):
        finite = np.isfinite(expected) & (np.abs(expected) < thresholds.HUGE)
        spoilt = finite & ~np.isfinite(actual)
        if spoilt.any():
            return f"NaN or infinity in {_place(spoilt, is_batched)}"
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
        sizes = np.abs(expected)
        typical = np.quantile(_some_of(sizes[sizes > 0]), 0.25) if (sizes > 0).any() else 0.0
        error = np.abs(actual - expected)
        wrong = error > threshold * (sizes + 4 * typical)
        if not wrong.any():
            wrong = error >= error.max() / 4
        place = _place(wrong, is_batched)
        if not actual[wrong].any():
            return f"zeros in {place}"
        factor = float(np.median(_some_of(actual[wrong]) / _some_of(expected[wrong])))
        is_scaled = np.abs(actual / expected - factor) <= abs(factor - 1) / 4
        if wrong.sum() > 1 and is_scaled[wrong].mean() > _MOST:
            everywhere = is_scaled[sizes > 0].mean() > _MOST
            return f"a constant factor of {factor:.7g}" + ("" if everywhere else f" in {place}")
    return f"wrong values in {place}"


def _some_of(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // _ENOUGH | 1]


def _place(wrong: np.ndarray, is_batched: bool) -> str:
    count = int(wrong.sum())
    if count == 1 and wrong.size > 1:
        return f"one element, {[int(i) for i in np.argwhere(wrong)[0]]}"
    limits = []
    for axis, size in enumerate(wrong.shape):
        hit = np.nonzero(wrong.any(axis=tuple(a for a in range(wrong.ndim) if a != axis)))[0]
        if len(hit) == 1 and size > 1 and count > 2:
            limits.append(_index_name(axis, int(hit[0]), size, is_batched))
    if limits:
        return ", ".join(limits)
    if wrong.ndim >= 4 and min(wrong.shape[-2:]) > 2 and not wrong[..., 1:-1, 1:-1].any():
        return "the border"
    return f"{count / max(wrong.size, 1):.2%} of the elements ({count:,})"


def _index_name(axis: int, index: int, size: int, is_batched: bool) -> str:
    if is_batched and axis == 0:
        return "the last sample" if index == size - 1 else f"sample {index}"
    if axis == int(is_batched):
        return f"channel {index}"
    edge = {0: "the first index", size - 1: "the last index"}.get(index)
    return f"the border ({edge} of dimension {axis})" if edge else f"index {index} of dimension {axis}"
