"""What the pages plot: error along a run's two passes, and a sweep's results against a size."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from markupsafe import Markup

from ..verdicts import FAULTS
from ..wording import module_name, number, one_line
from .charts import Axis, Point, chart, count_axis, error_axis, size_axis
from .listings import severity, share_of_allowance
from .run import Row, Run
from .sweep import Sweep

_COLOURS = 10  # in the style sheet
_LEGEND_ENTRIES = 30
_SWEPT_SIZES = {"batch_size": "batch size", "micro_batches": "micro-batches"}


class Plot(NamedTuple):
    caption: str
    svg: Markup


class SeriesPlots(NamedTuple):
    plots: list[Plot]
    legend: dict[str, str]  # the style of each name


class SweepPlots(NamedTuple):
    against: str
    plots: list[Plot]
    legend: dict[str, str]  # the style of each name


def pass_plots(run: Run, tensors: list[Row], most_points: int) -> list[Plot]:
    """A plot for each phase, on a shared axis. `tensors` is in the order of computation.

    Allowances differ from one tensor to the next, so each error is divided by its own: one line is the limit.
    """
    passes = {
        phase: [(position, row) for position, row in enumerate(tensors, 1) if _is_on_pass(row, phase)]
        for phase in ("forward", "backward", "update")
    }
    culprit = _culprit_row(run, [row for rows in passes.values() for _, row in rows])
    shown = {phase: _thinned(rows, most_points, culprit) for phase, rows in passes.items() if rows}
    heights = [_tensor_height(row) for rows in shown.values() for _, row in rows]
    y = error_axis("error / allowance", [1.0, *heights])
    plots = []
    for phase, rows in shown.items():
        x = count_axis("tensor, in order of computation", rows[0][0], rows[-1][0])
        allowed = [Point(end, 1.0, "allowance") for end in (x.low, x.high)]
        on_top_last = sorted(rows, key=lambda pair: (pair[1] is culprit, severity(pair[1])))
        points = [_tensor_point(position, row, row is culprit) for position, row in on_top_last]
        caption = "Update" if phase == "update" else f"{phase.capitalize()} pass"
        if len(rows) < len(passes[phase]):
            caption += f": of {len(passes[phase]):,} tensors, the worst in each short stretch"
        plots.append(Plot(caption, chart(x, y, points, [allowed])))
    return plots


def sweep_plots(sweep: Sweep) -> SweepPlots | None:
    """Plots against the batch size if that varies, or else against the number of micro-batches."""
    for key, title in _SWEPT_SIZES.items():
        given = (run.row.get(key) or run.config.get(key, "") for run in sweep.runs)
        sizes = {job: int(size) for job, size in enumerate(given) if str(size).isdecimal() and int(size)}
        if len(set(sizes.values())) > 1:
            return _plots_against(sweep, key, title, sizes)
    return None


def _plots_against(sweep: Sweep, key: str, title: str, jobs: dict[int, int]) -> SweepPlots:
    """`jobs` gives the value of `key` in each job."""
    others = [other for other in sweep.keys if other != key]
    # A line for each setting of the other keys; where colours would run out, lines share them by first key.
    coloured_by = others if len({sweep.settings(job, others) for job in jobs}) <= _COLOURS else others[:1]
    names = dict.fromkeys(sweep.label(job, coloured_by) for job in jobs)
    styles = {name: f"series-{index % _COLOURS}" for index, name in enumerate(names)}

    def plot(column: str, caption: str, y_axis: Callable[[list[float]], Axis]) -> list[Plot]:
        lines = defaultdict(list)
        for job in jobs:
            row = sweep.runs[job].row
            if row[column] is not None:
                style = styles[sweep.label(job, coloured_by)]
                value = number(row[column]) if isinstance(row[column], float) else row[column]
                tooltip = f"{sweep.labels[job]}\n{row['verdict']}, {value}"
                point = Point(jobs[job], height_of(row[column]), style, tooltip, f"#job-{job}")
                lines[sweep.settings(job, others)].append(point)
        points = [point for line in lines.values() for point in line]
        if not points:
            return []
        x, y = size_axis(title, jobs.values()), y_axis([point.y for point in points])
        return [Plot(caption, chart(x, y, points, map(sorted, lines.values())))]

    plots = plot(
        "max_abs_diff", "End-to-end difference", lambda ys: error_axis("largest absolute difference", ys)
    )
    plots += plot(
        "distinct_values",
        "Distinct values over the repeats",
        lambda ys: count_axis("distinct values", 0, int(max(ys)) + 1),
    )
    return SweepPlots(title, plots, styles if others and len(styles) <= _LEGEND_ENTRIES else {})


def _is_on_pass(row: Row, phase: str) -> bool:
    return row["phase"] == phase and (share_of_allowance(row) is not None or row["verdict"] in FAULTS)


def _tensor_height(row: Row) -> float:
    """A fault with no size, such as a wrong shape or a missing gradient, goes at the very top."""
    share = share_of_allowance(row)
    return math.inf if share is None else share


def height_of(value: float) -> float:
    """A NaN is drawn at the very top."""
    return math.inf if math.isnan(value) else value


def _culprit_row(run: Run, rows: list[Row]) -> Row | None:
    place = run.row["culprit_module"], run.row["culprit_phase"]
    there = [row for row in rows if (row["module"], row["phase"]) == place]
    return next((row for row in there if row["verdict"] == run.verdict and not row["exempt"]), None)


def _thinned(rows: list[tuple[int, Row]], most: int, culprit: Row | None) -> list[tuple[int, Row]]:
    """At most `most` rows: the worst of each stretch. A sample or a mean could lose the one that matters."""
    length = math.ceil(len(rows) / most)
    return [
        max(
            rows[start : start + length],
            key=lambda pair: (pair[1] is culprit, severity(pair[1]), _tensor_height(pair[1])),
        )
        for start in range(0, len(rows), length)
    ]


def _tensor_point(position: int, row: Row, is_culprit: bool) -> Point:
    name = one_line(module_name(row["module"]))
    tooltip = (
        f"{name} {one_line(row['role'] or '')} {one_line(row['name'] or '')}\n"
        f"{row['verdict']}: error {number(row['error'])}, allowance {number(row['allowance'])}"
    )
    style = f"{row['verdict']} culprit" if is_culprit else row["verdict"]
    label = one_line(name, 36) if is_culprit else ""
    return Point(position, _tensor_height(row), style, tooltip, f"#tensor-{position}", label)
