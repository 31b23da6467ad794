"""Pairing the weights that have no rows to search by: biases that are fused or permuted, and constants.

Equal values say which elements may go together. Among those, the nearest gradient decides.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import numpy as np

from ..protocol import thresholds as t
from .fitting import distance
from .forms import Form, Link, Rows

_MOST_WINDOWS = 256
_MOST_COMPARISONS = 1 << 24
_PROBES = 4  # values that must be there, before all are looked for


class Vector(NamedTuple):
    number: int  # on its side
    values: np.ndarray
    gradient: np.ndarray

    def rows(self, chosen: np.ndarray | None) -> Rows:
        return Rows(self.number, Form((len(self.values),), (0,), ()), chosen)


def are_equal(first: np.ndarray, second: np.ndarray, unit: float) -> np.ndarray:
    """Element by element, but for a rounding."""
    return np.abs(first - second) <= 2 * unit * (np.abs(first) + np.abs(first).mean())


def links_between(ours: Vector, theirs: Vector, unit: float) -> Iterator[Link]:
    """Each way in which the shorter lies in the longer. Its distance is that of the gradients."""
    is_within = len(ours.values) <= len(theirs.values)
    short, long = (ours, theirs) if is_within else (theirs, ours)
    if not are_equal(short.values[:_PROBES, None], long.values, unit).any(1).all():
        return
    is_constant = bool((short.values == short.values[0]).all())
    for view, places in list(_windows(short, long, unit)) or (
        [] if is_constant else _scattered(short, long, unit)
    ):
        apart = distance(short.gradient, long.gradient[places])
        rows = short.rows(None), long.rows(None if view == "same" else places)
        view = "part" if view == "slice" and not is_within else view
        # Values that vary prove the pair, however wrong its gradient is.
        own, other = rows if is_within else rows[::-1]
        yield Link(own, other, view, apart if is_constant else min(apart, t.ALIKE))


def _windows(short: Vector, long: Vector, unit: float) -> Iterator[tuple[str, np.ndarray]]:
    length, room = len(short.values), len(long.values) - len(short.values)
    for start in range(0, room + 1, math.gcd(length, room))[:_MOST_WINDOWS]:
        places = np.arange(start, start + length)
        if are_equal(short.values, long.values[places], unit).all():
            yield "slice" if room else "same", places


def _scattered(short: Vector, long: Vector, unit: float) -> list[tuple[str, np.ndarray]]:
    if len(short.values) * len(long.values) > _MOST_COMPARISONS:
        return []
    is_equal = short.values[:, None] == long.values
    if not is_equal.any(1).all():
        is_equal = are_equal(short.values[:, None], long.values, unit)
    apart = np.where(is_equal, np.abs(short.gradient[:, None] - long.gradient), np.inf)
    places = np.zeros(len(apart), int)
    # Equal values may have gradients that only round-off tells apart, so each place is given away once.
    for element in np.argsort(apart.min(1), kind="stable"):
        place = places[element] = apart[element].argmin()
        if not np.isfinite(apart[element, place]):
            return []
        apart[:, place] = np.inf
    return [("permuted", places)]
