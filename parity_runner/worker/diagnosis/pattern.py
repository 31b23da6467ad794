"""What a wrong tensor's error looks like. The words and the map both go by each element's local error."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..base.parts import index_of
from ..protocol import thresholds
from ..protocol.measurements import Place
from ..protocol.patterns import Pattern, wrong_from
from .error_map import map_of
from .local_size import local_sizes, some_of, typical_size
from .places import MOST, axis_nouns, place_of, share_of


def describe_pattern(
    actual: np.ndarray,
    expected: np.ndarray,
    threshold: float,
    nouns: Sequence[str | None] | None = None,
    is_plain: bool = False,
    least_size: float = 0.0,
    part: Place | None = None,
) -> Pattern | None:
    """None if nothing differs. No local error up to `threshold` counts as wrong.

    `is_plain` says that the fault shows against the size of the whole tensor. It is then not looked for in
    quiet parts alone, where cancellation can leave a right result with no right digit.
    `least_size` is where the dtype starts to underflow. `part` is where the judge found the fault.
    """
    shape, nouns = expected.shape, axis_nouns(expected.shape) if nouns is None else nouns
    if not expected.size:
        return None
    actual, expected = (np.atleast_1d(side).astype(np.float64, copy=False) for side in (actual, expected))
    with np.errstate(all="ignore"):
        finite = np.abs(expected) < thresholds.HUGE
        spoilt, what = finite & ~np.isfinite(actual), "NaN or infinity"
        if not spoilt.any():
            is_due = np.isnan(expected) | (np.isinf(expected) & (np.abs(actual) < thresholds.HUGE))
            spoilt, what = is_due & np.isfinite(actual), "finite values for NaN or infinity"
        finite &= ~spoilt
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
        errors, loud = _local_errors(actual, expected, threshold, least_size)
        largest = float(errors.max())
        if not (largest or spoilt.any()):
            return None
        if part:
            loud, is_plain = np.zeros_like(loud), True
            loud[index_of(part)] = errors[index_of(part)] > threshold
        is_plain = is_plain and bool(loud.any())
        floor = threshold if is_plain else max(threshold, wrong_from(largest))
        if spoilt.any():
            errors[spoilt] = np.inf
            words, wrong = f"{what} in {place_of(spoilt, nouns or [None]) or share_of(spoilt)}", spoilt
        else:
            floor = floor if floor < largest else largest / 4
            wrong = errors > floor
            words, wrong = _words(
                actual, expected, errors, wrong, loud if is_plain else wrong, nouns or [None]
            )
    return Pattern(words, map_of(errors.reshape(shape), wrong.reshape(shape), floor, nouns))


def _local_errors(
    actual: np.ndarray, expected: np.ndarray, threshold: float, least_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each error relative to the local size, and which are wrong even beside the tensor's typical size."""
    sizes, errors = np.abs(expected), np.abs(actual - expected)
    typical = typical_size(sizes) or typical_size(errors) or 1.0
    sizes = np.maximum(local_sizes(sizes, typical), least_size)
    loud = errors > threshold * (sizes + typical)
    errors /= sizes
    return np.minimum(errors, np.finfo(np.float64).max, out=errors), loud


def _words(
    actual: np.ndarray,
    expected: np.ndarray,
    errors: np.ndarray,
    wrong: np.ndarray,
    sure: np.ndarray,
    nouns: Sequence[str | None],
) -> tuple[str, np.ndarray]:
    """The pattern, and the elements that it speaks of. `sure` is the part of `wrong` that is no round-off."""
    factor = _factor(actual[sure], expected[sure])
    present = expected != 0
    if factor and _is_scaled(actual[present], expected[present], factor):
        return f"a constant factor of {factor:.7g}", wrong
    # Round-off can scatter errors over the whole tensor, so a place is also looked for among the worst.
    worst = sure & (errors > errors[sure].max() / 4)
    for chosen in (wrong if wrong.sum() * MOST <= sure.sum() else sure, worst):
        place = place_of(chosen, nouns)
        # The largest of many scattered errors is always somewhere.
        if place and (chosen is not worst or chosen.sum() > 1):
            kind = _kind(actual[chosen], expected[chosen])
            if kind or chosen is not worst:
                return f"{kind or 'wrong values'} in {place}", chosen
            return f"wrong values in {share_of(wrong)}, worst in {place}", chosen
    return f"{_kind(actual[sure], expected[sure]) or 'wrong values'} in {share_of(wrong)}", wrong


def _kind(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if (actual == 0).mean() > MOST:
        return "zeros"
    factor = _factor(actual, expected)
    return f"a constant factor of {factor:.7g}" if factor else None


def _factor(actual: np.ndarray, expected: np.ndarray) -> float | None:
    factor = float(np.median(some_of(actual) / some_of(expected)))
    return factor if len(actual) > 1 and _is_scaled(actual, expected, factor) else None


def _is_scaled(actual: np.ndarray, expected: np.ndarray, factor: float) -> bool:
    leeway = 1 / 4 if len(actual) > 3 else 1 / 20  # two or three values are near some factor by chance
    return bool((np.abs(actual / expected - factor) <= abs(factor - 1) * leeway).mean() > MOST)
