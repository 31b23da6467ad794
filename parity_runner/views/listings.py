"""The data behind a page's sortable tables. The page's script turns it into rows, a screenful at a time."""

import math
from typing import Any

from ..verdicts import VERDICTS
from ..wording import NOTHING, module_name, source_line
from .run import Row, Run
from .run_summary import culprit_with_error
from .sweep import Sweep

# A table is {"columns": {heading: kind}, "rows": [[cell, ...], ...]}. The kinds are the script's.
Listing = dict[str, Any]

_MILDEST_FIRST = {verdict: rank for rank, verdict in enumerate(reversed(VERDICTS))}

_TENSOR_COLUMNS = {
    "#": "count",
    "module": "name",
    "type": "text",
    "phase": "choice",
    "role": "choice",
    "tensor": "text",
    "verdict": "verdict",
    "error": "number",
    "allowance": "number",
    "error / allowance": "number",
    "digits": "decimal",
    "distinct": "count",
    # Shown when a row is opened.
    "cause": "more",
    "detail": "more",
    "call": "more",
    "shape": "more",
    "dtype": "more",
    "statistic": "more",
    "largest difference": "more",
    "worst element": "more",
    "smallest visible fault": "more",
    "exempt": "more",
}


def severity(row: Row) -> int:
    return _MILDEST_FIRST.get(row["verdict"], 0)


def share_of_allowance(row: Row) -> float | None:
    error, allowance = row["error"], row["allowance"]
    if error is None or allowance is None or math.isnan(allowance):
        return None
    if error == 0:
        return 0.0
    return error / allowance if allowance and math.isfinite(error) else math.inf


def tensor_listing(tensors: list[Row], most_rows: int | None) -> Listing:
    """Faults first, in the order of computation so that the culprit leads; the rest by their error."""

    def urgency(numbered: tuple[int, Row]) -> tuple[bool, int, float]:
        position, row = numbered
        if row["verdict"] in ("round_off", "identical") or row["exempt"]:
            return True, -severity(row), -(share_of_allowance(row) or 0)
        return False, -severity(row), position

    rows = [
        [
            position,
            module_name(row["module"]),
            row["module_type"],
            row["phase"],
            row["role"],
            row["name"],
            row["verdict"],
            _short(row["error"]),
            _short(row["allowance"]),
            _short(share_of_allowance(row)),
            _short(row["digits"] and round(row["digits"], 2)),
            row["distinct_values"],
            row["cause"],
            row["detail"],
            row["call"],
            row["shape"],
            row["dtype"],
            row["statistic"],
            _short(row["max_abs_diff"]),
            row["worst_index"],
            _short(row["smallest_visible_fault"]),
            row["exempt"] or None,
        ]
        for position, row in sorted(enumerate(tensors, 1), key=urgency)[:most_rows]
    ]
    return {"columns": _TENSOR_COLUMNS, "rows": rows}


def graph_listing(run: Run, most_rows: int | None) -> Listing:
    columns = {"node": "count", "grad_fn": "text", "module": "name", "call": "count", "type": "text"}
    columns |= {"settings": "name", "source": "name", "next nodes": "text"}
    rows = [
        [
            node["node"],
            node["grad_fn"],
            module_name(node["module"]),
            node["call"],
            node["module_type"],
            node["settings"],
            source_line(node["source"]),
            node["next_nodes"],
        ]
        for node in run.graph_table.slice(0, most_rows).to_pylist()
    ]
    return {"columns": columns, "rows": rows}


def pair_listing(run: Run, most_rows: int | None) -> Listing:
    if run.has_ranks:
        return _layout_listing(run, most_rows)
    columns = {
        "kind": "choice",
        "reference": "name",
        "candidate": "name",
        "view": "choice",
        "distance": "number",
    }
    rows = [
        [
            pair["kind"],
            pair["reference"],
            pair["candidate"],
            pair["view"] or "unpaired",
            _short(pair["distance"]),
        ]
        for pair in run.pair_table.slice(0, most_rows).to_pylist()
    ]
    return {"columns": columns, "rows": rows}


def _layout_listing(run: Run, most_rows: int | None) -> Listing:
    columns = {"kind": "choice", "tensor": "name", "rank": "choice", "holds": "choice", "distance": "number"}
    rows = [
        [
            pair["kind"],
            pair["reference"],
            NOTHING if pair["rank"] is None else str(pair["rank"]),
            pair["view"] or "no layout",
            _short(pair["distance"]),
            pair["candidate"],
        ]
        for pair in run.pair_table.slice(0, most_rows).to_pylist()
    ]
    return {"columns": {**columns, "the rank's name for it": "more"}, "rows": rows}


def job_listing(sweep: Sweep) -> Listing:
    columns = {"job": "job", **dict.fromkeys(sweep.keys, "choice"), "verdict": "verdict"}
    columns |= {
        "output abs diff": "number",
        "overall abs diff": "number",
        "distinct": "count",
        "seconds": "decimal",
    }
    columns |= {"culprit": "name", "summary": "more"}
    measures = ("output_max_abs_diff", "max_abs_diff", "distinct_values", "duration_s")
    rows = [
        [
            job,
            *sweep.settings(job, sweep.keys),
            run.verdict,
            *(_short(run.row[column]) for column in measures),
            culprit_with_error(run),
            run.summary,
        ]
        for job, run in enumerate(sweep.runs)
    ]
    return {"columns": columns, "rows": rows}


def _short(value: float | None) -> float | str | None:
    """Three digits keep the page small. JSON has no infinity or NaN, so those go as text."""
    if not value or isinstance(value, int):
        return value
    rounded = float(f"{value:.3g}")
    return rounded if math.isfinite(rounded) else str(rounded)
