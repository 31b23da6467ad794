"""A sweep that tries one model on many samples, each of which differs from the first in one key."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from .tables.tables import Tables
from .verdicts import PASSES

Value = TypeVar("Value")

_NOTHING_TO_SEE = ("unseen", "empty", "shared_nan")  # causes of `inconclusive`


def combinations(
    axes: Mapping[str, Sequence[Value]], one_at_a_time: Collection[str]
) -> Iterator[list[Value]]:
    """Of the axes in `one_at_a_time`, at most one leaves its first value."""
    is_single = [name in one_at_a_time for name in axes]
    for choice in itertools.product(*map(enumerate, axes.values())):
        if sum(single and index > 0 for single, (index, _) in zip(is_single, choice, strict=True)) <= 1:
            yield [value for _, value in choice]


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
