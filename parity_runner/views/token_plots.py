"""A language model's log-probs by position, beside what round-off alone does to them."""

import math
from collections import defaultdict

from ..wording import number
from .charts import Point, chart, count_axis, error_axis
from .plots import Plot, SeriesPlots, height_of
from .run import Row, Run

_SERIES = {"round_off_": ("round-off alone", "series-7"), "": ("candidate", "series-0")}  # by prefix
_PLOTS = {
    "kl": ("KL divergence from the reference", "nats"),
    "log_prob_gap": ("Gap in the chosen token's log-prob", "absolute difference"),
}


def token_plots(run: Run, most_points: int) -> SeriesPlots | None:
    """Each point is the worst among the prompts, at one position or in a short stretch of them."""
    tokens = run.token_table.to_pylist()
    if not tokens:
        return None
    last = max(row["position"] for row in tokens)
    stretches = defaultdict(list)
    for row in tokens:
        stretches[(row["position"] - 1) // math.ceil(last / most_points)].append(row)
    series = {prefix: each for prefix, each in _SERIES.items() if tokens[0][f"{prefix}kl"] is not None}
    x, plots = count_axis("generated token" if run.generates else "position", 1, last), []
    for column, (caption, unit) in _PLOTS.items():
        lines = [
            [_worst_of(rows, prefix + column, *each) for _, rows in sorted(stretches.items())]
            for prefix, each in series.items()
        ]
        points = [point for line in lines for point in line]
        y = error_axis(unit, [point.y for point in points])
        plots.append(Plot(f"{caption}, the largest among the prompts", chart(x, y, points, lines)))
    return SeriesPlots(plots, dict(series.values()))


def _worst_of(rows: list[Row], column: str, name: str, style: str) -> Point:
    row = max(rows, key=lambda each: height_of(each[column]))
    tooltip = f"prompt {row['prompt']:,}, position {row['position']:,}\n{name}: {number(row[column])}"
    return Point(row["position"], max(height_of(row[column]), 0.0), style, tooltip)
