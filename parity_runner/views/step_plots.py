"""A job's steps: the two sides' losses, and their distance beside the distance that round-off alone makes."""

import math
from typing import NamedTuple

from ..verdicts import PASSES
from ..wording import number
from .charts import Axis, Point, chart, count_axis, error_axis, linear_axis
from .plots import Plot, SeriesPlots, height_of
from .run import Row, Run


class _Series(NamedTuple):
    column: str
    name: str
    style: str


_LOSSES = (
    _Series("reference_loss", "reference", "series-1"),
    _Series("candidate_loss", "candidate", "series-0"),
)
_DISTANCES = (
    _Series("twin_distance", "twins that differ only by round-off", "series-7"),
    _Series("weight_distance", "candidate", "series-0"),
)


def step_plots(run: Run, most_points: int) -> SeriesPlots | None:
    steps = run.step_table.to_pylist()
    if len(steps) < 2:
        return None
    stride, marked = math.ceil(len(steps) / most_points), run.row["culprit_step"]
    shown = [row for row in steps if (row["step"] - 1) % stride == 0 or row["step"] in (marked, len(steps))]
    lines = {each: line for each in (*_LOSSES, *_DISTANCES) if (line := _line(each, shown, marked))}
    x, plots = count_axis("step", 1, len(steps)), []

    def plot(caption: str, series: tuple[_Series, ...], axis: Axis) -> None:
        if drawn := [lines[each] for each in series if each in lines]:
            plots.append(Plot(caption, chart(x, axis, [point for line in drawn for point in line], drawn)))

    def heights(series: tuple[_Series, ...]) -> list[float]:
        return [point.y for each in series for point in lines.get(each, ())]

    plot("Loss", _LOSSES, linear_axis("loss", heights(_LOSSES)))
    plot(
        "The weights' distance from the reference's, when each trains freely",
        _DISTANCES,
        error_axis("relative distance", heights(_DISTANCES)),
    )
    return SeriesPlots(plots, {each.name: each.style for each in lines}) if plots else None


def _line(series: _Series, steps: list[Row], marked: int | None) -> list[Point]:
    def point(row: Row) -> Point:
        value, is_own = row[series.column], series.name == "candidate"
        tooltip = f"step {row['step']:,}, {row['verdict']}\n{series.name}: {number(value)}"
        label = row["verdict"] if is_own and row["step"] == marked and row["verdict"] not in PASSES else ""
        return Point(row["step"], height_of(value), series.style, tooltip, label=label)

    return [point(row) for row in steps if row[series.column] is not None]
