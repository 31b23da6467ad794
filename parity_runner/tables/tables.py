"""The tables of a run or a sweep, in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..verdicts import worst
from .columns import SCHEMAS


@dataclass(frozen=True)
class Tables:
    runs: pa.Table
    tensors: pa.Table
    culprits: pa.Table
    graph: pa.Table
    steps: pa.Table
    pairs: pa.Table
    tokens: pa.Table
    effects: pa.Table

    @classmethod
    def from_rows(cls, **rows: Iterable[Mapping[str, Any]]) -> "Tables":
        """A table that is not given is empty, and a column that a row lacks is null."""
        return cls(**{name: _table_of(rows.get(name, ()), schema) for name, schema in SCHEMAS.items()})

    def of_worst_run(self) -> "Tables":
        verdicts = self.runs["verdict"].to_pylist()
        is_worst = pc.field("run_id") == self.runs["run_id"][verdicts.index(worst(verdicts))]
        return Tables(**{name: getattr(self, name).filter(is_worst) for name in SCHEMAS})

    def with_run_columns(self, **values: Any) -> "Tables":
        runs = [{**run, **values} for run in self.runs.to_pylist()]
        return replace(self, runs=_table_of(runs, SCHEMAS["runs"]))


def _table_of(rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_pylist(
        [{name: _storable(cell) for name, cell in row.items()} for row in rows], schema
    )


def _storable(cell: Any) -> Any:
    """Parquet's text is UTF-8, which a file's name need not be."""
    if isinstance(cell, list):
        return [_storable(each) for each in cell]
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell
