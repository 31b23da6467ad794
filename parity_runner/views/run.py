"""One run's share of the tables, in the form that the views read."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..tables.tables import Tables
from ..verdicts import FAULTS, UNDECIDED, exit_status

Row = dict[str, Any]


@dataclass
class Run:
    row: Row
    culprits: list[Row]
    tensor_table: pa.Table
    graph_table: pa.Table
    step_table: pa.Table
    pair_table: pa.Table
    token_table: pa.Table
    effect_table: pa.Table

    @property
    def verdict(self) -> str:
        return self.row["verdict"]

    @property
    def status(self) -> int:
        """The exit status, which follows the verdicts that the user chose to fail on."""
        recorded = self.row["exit_status"]
        return exit_status(self.verdict, FAULTS + UNDECIDED) if recorded is None else recorded

    @property
    def summary(self) -> str:
        return self.row["summary"] or self.row["error"] or ""

    @cached_property
    def config(self) -> dict[str, str]:
        """By dotted key, with values as they are typed on a command line."""
        return _flat_json(self.row["config"])

    @property
    def has_ranks(self) -> bool:
        return self.config.get("ranks", "1") != "1"

    @property
    def generates(self) -> bool:
        return self.config.get("generate.tokens", "null") != "null"

    @cached_property
    def overrides(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self.row["overrides"] or ())
        return {key.lstrip("+~"): value.strip("'\"") for key, _, value in pairs}

    @cached_property
    def environments(self) -> tuple[dict[str, str], dict[str, str]]:
        return _flat_json(self.row["candidate_environment"]), _flat_json(self.row["reference_environment"])

    def file(self, name: str, report_folder: Path) -> Path:
        """A reproducer or kept tensors. They stay in the job's folder when its tables are merged."""
        places = [Path(folder, name) for folder in (report_folder, self.row["output_dir"]) if folder]
        return next(filter(os.path.exists, places), places[0])

    def tensors(self) -> list[Row]:
        """In the order of computation. Not cached: a sweep's rows would not fit in memory as dicts."""
        return sorted(self.tensor_table.to_pylist(), key=lambda row: (row["order"] is None, row["order"]))


def runs_of(tables: Tables) -> list[Run]:
    culprits = defaultdict(list)
    for culprit in tables.culprits.to_pylist():
        culprits[culprit["run_id"]].append(culprit)
    others = (tables.tensors, tables.graph, tables.steps, tables.pairs, tables.tokens, tables.effects)
    split = [_split_by_run(table) for table in others]
    return [
        Run(row, culprits[row["run_id"]], *(table[row["run_id"]] for table in split))
        for row in _run_rows(tables.runs)
    ]


def _run_rows(runs: pa.Table) -> list[Row]:
    """pyarrow would import pandas to convert a time with a zone, so the start is read as milliseconds."""
    starts = [start for chunk in runs["started_at"].chunks for start in chunk.view(pa.int64()).to_pylist()]
    return [
        {**row, "started_at": None if start is None else datetime.fromtimestamp(start / 1000, UTC)}
        for row, start in zip(runs.drop_columns("started_at").to_pylist(), starts, strict=True)
    ]


def _split_by_run(table: pa.Table) -> dict[str, pa.Table]:
    """Slices that share the table's memory. One pass, where a filter per run would be quadratic."""
    pieces = defaultdict(list)
    for batch in table.to_batches(max_chunksize=50_000):
        start = 0
        for run_id, rows in groupby(batch["run_id"].to_pylist()):
            length = sum(1 for _ in rows)
            pieces[run_id].append(batch.slice(start, length))
            start += length
    whole = {run_id: pa.Table.from_batches(batches) for run_id, batches in pieces.items()}
    return defaultdict(lambda: table.slice(0, 0), whole)


def _flat_json(text: str | None) -> dict[str, str]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        return {"(not JSON)": text or ""}
    return _flatten(value) if isinstance(value, dict) else {}


def _flatten(mapping: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flat
