"""The exit statuses of a sweep that tries one model on many samples."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..verdicts import PASSES
from .tables import Tables

_NOTHING_TO_SEE = ("unseen", "empty")  # causes of `inconclusive`
# Outside what the model takes. On the ordinary inputs that is the user's to hear of.
_UNSUITABLE = ("refused", "shared_nan")


def excusing_blind_samples(tables: Tables) -> Tables:
    """One that left nothing to see, as attention over one token does, passes if another of its dtype did.

    The first of each model and dtype has the ordinary inputs.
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
