"""Charts as inline SVG. leather lays them out; this adds the logarithmic axes and tooltips that it lacks.

leather imports in milliseconds and ships no script, which matters when each job of a sweep writes a page.
Colours come from the page's style sheet, by class.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather
from leather.scales import Scale
from leather.shapes import Line, Shape
from markupsafe import Markup

_HEIGHT = 300
_INSET = 8  # keeps marks off the edges
_LIBRARY_MARGIN = 0.05  # of the width, on every side


class Point(NamedTuple):
    x: float
    y: float
    style: str = ""
    tooltip: str = ""
    link: str = ""
    label: str = ""  # written beside the point, which is then ringed


class Axis(Scale):
    """Maps values to positions, and holds the title and the ticks."""

    def __init__(self, title: str, low: float, high: float, ticks: dict[float, str], log: bool) -> None:
        self.title, self.low, self.high, self.labels, self.log = title, low, high, ticks, log

    def contains(self, value: float) -> bool:
        return True  # what lies outside is drawn at the edge

    def project(self, value: float, range_min: float, range_max: float) -> float:
        value, low, high = min(max(value, self.low), self.high), self.low, self.high
        if self.log:
            value, low, high = math.log(value), math.log(low), math.log(high)
        share = (value - low) / (high - low) if high > low else 0.5
        inset = math.copysign(_INSET, range_max - range_min)
        return round(range_min + inset + share * (range_max - range_min - 2 * inset), 1)

    def ticks(self) -> list[float]:
        return list(self.labels)

    def format_tick(self, value: float, position: int, count: int) -> str:
        return self.labels[value]


def count_axis(title: str, low: int, high: int) -> Axis:
    steps = (factor * 10**power for power in range(19) for factor in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step <= 6)
    ticks = range(math.ceil(low / step) * step, high + 1, step)
    return Axis(title, low, high, {tick: f"{tick:,}" for tick in ticks}, log=False)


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


def chart(
    x: Axis, y: Axis, points: Sequence[Point], lines: Iterable[Sequence[Point]] = (), width: int = 640
) -> Markup:
    """Draw `points`, later ones on top, over `lines`, each of which has the style of its first point."""
    figure = leather.Chart()
    figure.set_x_scale(x)
    figure.set_y_scale(y)
    figure.add_x_axis(name=x.title)
    figure.add_y_axis(name=y.title)
    lines = [line for line in lines if len(line) > 1]
    figure.add_series(leather.Series(points), _Marks(lines))
    margin = round(width * _LIBRARY_MARGIN)
    svg = ElementTree.Element("svg", viewBox=f"{margin - 8} {margin} {width - 2 * margin + 24} {_HEIGHT + 4}")
    svg.set("aria-label", f"{y.title} against {x.title}")
    svg.append(figure.to_svg_group(width, _HEIGHT + 2 * margin))
    return Markup(ElementTree.tostring(svg, encoding="unicode"))  # ElementTree has escaped all text


class _Marks(Shape):
    """One layer for everything, as with several leather adds a legend that overflows the chart."""

    def __init__(self, lines: Sequence[Sequence[Point]]) -> None:
        self.lines = lines

    def validate_series(self, series: leather.Series) -> bool:
        return True

    def to_svg(
        self, width: float, height: float, x: Axis, y: Axis, series: leather.Series, palette: Any
    ) -> ElementTree.Element:
        group = ElementTree.Element("g")
        for line in self.lines:
            drawn = Line("gray").to_svg(width, height, x, y, leather.Series(line), palette)
            drawn.set("class", f"line {line[0].style}")
            group.append(drawn)
        for datum in series.data():
            across, down = x.project(datum.x, 0, width), y.project(datum.y, height, 0)
            group.append(
                _mark(datum.row, across, down, leftwards=across > width / 2, upwards=down > height / 2)
            )
        return group


def _mark(point: Point, x: float, y: float, leftwards: bool, upwards: bool) -> ElementTree.Element:
    """The label lies towards the middle of the chart, where there is room."""
    mark = ElementTree.Element("a", {"class": f"mark {point.style}", "href": point.link, "tabindex": "-1"})
    ElementTree.SubElement(mark, "title").text = point.tooltip
    ElementTree.SubElement(mark, "circle", cx=str(x), cy=str(y), r="2.6")
    if point.label:
        ElementTree.SubElement(mark, "circle", {"class": "ring"}, cx=str(x), cy=str(y), r="7")
        place = {"x": str(x), "y": str(y), "dy": "-14" if upwards else "22"}
        place["text-anchor"] = "end" if leftwards else "start"
        ElementTree.SubElement(mark, "text", place).text = point.label
    return mark
