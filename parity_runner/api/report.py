"""A job's result, for programs and notebooks."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..tables.store import read_tables
from ..tables.tables import Tables
from ..views.html import run_fragment
from ..views.run import runs_of
from ..views.terminal import run_summary


class Report:
    """The tables as DataFrames. In a sweep's report, the other attributes describe its worst run."""

    def __init__(self, tables: Tables, folder: Path | None) -> None:
        self._tables, self._folder = tables, folder
        self.runs: pd.DataFrame = tables.runs.to_pandas()
        self.tensors: pd.DataFrame = tables.tensors.to_pandas()
        self.culprits: pd.DataFrame = tables.culprits.to_pandas()
        self.graph: pd.DataFrame = tables.graph.to_pandas()
        self.steps: pd.DataFrame = tables.steps.to_pandas()
        self.pairs: pd.DataFrame = tables.pairs.to_pandas()
        self.tokens: pd.DataFrame = tables.tokens.to_pandas()
        self.effects: pd.DataFrame = tables.effects.to_pandas()
        self._worst = tables.of_worst_run()
        (self._run,) = runs_of(self._worst)
        self.verdict: str = self._run.verdict
        self.passed: bool = not any(run.status for run in runs_of(tables))
        self.culprit_module: str | None = self._run.row["culprit_module"]
        self.culprit_phase: str | None = self._run.row["culprit_phase"]
        self.culprit_op: str | None = self._run.row["culprit_op"]
        self.culprit_rank: int | None = self._run.row["culprit_rank"]
        self.culprit_step: int | None = self._run.row["culprit_step"]

    def kept(self, side: str) -> dict[str, Any]:
        """The arrays that the `keep` key asked for, from the "candidate" or the "reference"."""
        path = self._folder and self._run.file(f"kept/{side}.npz", self._folder)
        if not path or not path.exists():
            raise ValueError(f"No tensors of the {side} were kept. Give `keep` and `output_dir`.")
        with np.load(path) as arrays:
            return dict(arrays)

    def __repr__(self) -> str:
        return run_summary(self._worst, self._folder)

    def _repr_html_(self) -> str:
        return run_fragment(self._worst)


def load_report(folder: str | PathLike[str]) -> Report:
    """Open the tables that a run or a sweep wrote."""
    return Report(read_tables(Path(folder)), Path(folder))
