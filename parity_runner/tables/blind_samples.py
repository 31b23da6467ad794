"""The exit statuses of a sweep that tries one model on many samples."""

from dataclasses import replace

import pyarrow as pa

from ..verdicts import PASSES
from .tables import Tables

_NOTHING_TO_SEE = ("unseen", "empty", "shared_nan")  # causes of `inconclusive`


def excusing_blind_samples(tables: Tables) -> Tables:
    """One that left nothing to see, as attention over one token does, passes if another of its dtype did."""
    runs = tables.runs.select(["model", "dtype", "verdict", "cause", "exit_status"]).to_pylist()
    seen = {(run["model"], run["dtype"]) for run in runs if run["verdict"] in PASSES}
    statuses = [
        0 if run["cause"] in _NOTHING_TO_SEE and (run["model"], run["dtype"]) in seen else run["exit_status"]
        for run in runs
    ]
    field = tables.runs.field("exit_status")
    position = tables.runs.column_names.index(field.name)
    return replace(tables, runs=tables.runs.set_column(position, field, pa.array(statuses, field.type)))
