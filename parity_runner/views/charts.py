"""Charts as inline SVG, in which each point is a link with a tooltip.

A plotting library would add a script to each page, or a second of imports to each job of a sweep.
page/chart.svg has the markup, and the page's style sheet has the colours.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from .templates import rendered

_WIDTH, _HEIGHT = 520, 250  # of the area inside the axes
_INSET = 8  # keeps marks off the edges


class Point(NamedTuple):
    x: float
    y: float
    style: str = ""
    tooltip: str = ""
    link: str = ""
    label: str = ""  # written beside the point, which is then ringed


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    log: bool

    def position(self, value: float, length: int) -> float:
        """From the low end. What lies outside the axis is drawn at its edge."""
        value, low, high = min(max(value, self.low), self.high), self.low, self.high
        if self.log:
            value, low, high = math.log(value), math.log(low), math.log(high)
        share = (value - low) / (high - low) if high > low else 0.5
        return _INSET + share * (length - 2 * _INSET)


def count_axis(title: str, low: int, high: int) -> Axis:
    steps = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step <= 6)
    ticks = range(math.ceil(low / step) * step, high + 1, step)
    return Axis(title, low, high, {tick: f"{tick:,}" for tick in ticks}, log=False)


def linear_axis(title: str, values: Iterable[float]) -> Axis:
    finite = [value for value in values if abs(value) < 1e300] or [0.0]
    low, high = min(finite), max(finite)
    span = high - low if high - low > 1e-5 * abs(high) else abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 6)
    ticks = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(title, ticks[0], ticks[-1], {tick: f"{tick:.6g}" for tick in ticks}, log=False)


def size_axis(title: str, sizes: Iterable[int]) -> Axis:
    """Logarithmic, with ticks at the sizes themselves where there is room."""
    ordered = sorted(set(sizes))
    low, high = max(ordered[0], 1), max(ordered[-1], 1)
    ticks = [low]
    for size in ordered[1:]:
        if size > ticks[-1] * (high / low) ** (1 / 12):
            ticks.append(size)
    return Axis(title, low, high, {tick: str(tick) for tick in ticks}, log=True)


def error_axis(title: str, errors: Iterable[float]) -> Axis:
    """Logarithmic, with a row of its own for 0 at the bottom and for infinity at the top, if they occur."""
    values = set(errors)
    powers = [min(max(math.log10(value), -60), 60) for value in values if 0 < value < math.inf] or [-7]
    first, last = math.floor(min(powers)), math.ceil(max(powers))
    step = max(1, math.ceil((last - first) / 6))
    last = first + step * max(1, math.ceil((last - first) / step))
    ticks = {10.0**power: f"1e{power}" if power else "1" for power in range(first, last + 1, step)}
    if 0 in values:
        ticks[10.0 ** (first - step)] = "0"
    if math.inf in values:
        ticks[10.0 ** (last + step)] = "inf"
    return Axis(title, min(ticks), max(ticks), ticks, log=True)


def chart(x: Axis, y: Axis, points: Sequence[Point], lines: Iterable[Sequence[Point]] = ()) -> Markup:
    """Draw `points`, later ones on top, over `lines`, each of which has the style of its first point."""
    return rendered(
        "chart.svg",
        x=x,
        y=y,
        points=points,
        lines=[line for line in lines if len(line) > 1],
        width=_WIDTH,
        height=_HEIGHT,
        across=lambda value: round(x.position(value, _WIDTH), 1),
        down=lambda value: round(_HEIGHT - y.position(value, _HEIGHT), 1),
    )
