"""In a sweep of one model over many inputs, excuses the jobs whose input could show nothing."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..verdicts import PASSES
from .tables import Tables

_NOTHING_TO_SEE = ("unseen", "empty")  # causes of `inconclusive`
# Causes that mean that the model does not take this input. They are not excused for the ordinary inputs.
_UNSUITABLE = ("refused", "shared_nan")


def excusing_blind_samples(tables: Tables) -> Tables:
    """Give exit status 0 to such a job, if another with the same model and dtype has passed.

    Attention over one token is an example. The first job of each model and dtype has the ordinary inputs.
    """
    runs = tables.runs.select(["model", "dtype", "verdict", "cause", "exit_status"]).to_pylist()
    seen = {_group(run) for run in runs if run["verdict"] in PASSES}
    ordinary = {_group(run): run for run in reversed(runs)}

    def is_excused(run: dict[str, Any]) -> bool:
        is_odd_one = run["cause"] in _UNSUITABLE and ordinary[_group(run)]["cause"] not in _UNSUITABLE
        return _group(run) in seen and (run["cause"] in _NOTHING_TO_SEE or is_odd_one)

    statuses = [0 if is_excused(run) else run["exit_status"] for run in runs]
    field = tables.runs.field("exit_status")
    position = tables.runs.column_names.index(field.name)
    return replace(tables, runs=tables.runs.set_column(position, field, pa.array(statuses, field.type)))


def _group(run: dict[str, Any]) -> tuple[str, str]:
    return run["model"], run["dtype"]
