"""A sweep over torch's ops, as a table of op by dtype."""

import re
from collections import Counter
from typing import NamedTuple

from ..verdicts import PASSES
from ..wording import NOTHING
from .run import Run
from .sweep import Sweep

STATES = ("right", "on the CPU", "wrong", "loses digits", "missing", "fails", "unchecked")
_OF_VERDICTS = {"mismatch": "wrong", "precision_loss": "loses digits", "crash": "fails"}
_OF_DTYPE = re.compile(r"dtype|\bb?float16\b|\bhalf\b", re.IGNORECASE)  # each op refuses one in its own words


class Cell(NamedTuple):
    job: int
    state: str


class Coverage(NamedTuple):
    columns: list[str]
    rows: dict[str, dict[str, Cell]]  # by op, then by column

    def counts(self) -> dict[str, list[int]]:
        """For each state that occurs, its count in each column."""
        found = Counter((cell.state, column) for row in self.rows.values() for column, cell in row.items())
        counts = {state: [found[state, column] for column in self.columns] for state in STATES}
        return {state: each for state, each in counts.items() if any(each)}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A header, a row for each op that is not right everywhere, and the counts."""
        rows = [
            [op, *(row[column].state if column in row else NOTHING for column in self.columns)]
            for op, row in self.rows.items()
            if any(cell.state != "right" for cell in row.values())
        ]
        totals = [[f"in all: {state}", *map(str, counts)] for state, counts in self.counts().items()]
        return ["op", *self.columns], rows + totals


def coverage_of(sweep: Sweep) -> Coverage | None:
    """None unless the sweep is over torch's ops."""
    if "model.name" not in sweep.keys or any(run.config.get("model.source") != "op" for run in sweep.runs):
        return None
    others = [key for key in sweep.keys if key not in ("model.name", "dtype")]
    columns = [f"{run.row['dtype']} {sweep.label(job, others)}".strip() for job, run in enumerate(sweep.runs)]
    rows: dict[str, dict[str, Cell]] = {}
    for job, run in enumerate(sweep.runs):
        rows.setdefault(sweep.values["model.name"][job], {})[columns[job]] = Cell(job, _state_of(run))
    return Coverage(list(dict.fromkeys(columns)), rows)


def _state_of(run: Run) -> str:
    if run.verdict in PASSES:
        return "on the CPU" if run.row["ops_on_cpu"] else "right"
    message = (run.row["error"] or "").rpartition("Error: ")[2]
    is_missing = run.row["cause"] == "unsupported_op" or (
        run.verdict == "crash" and _OF_DTYPE.search(message)
    )
    return "missing" if is_missing else _OF_VERDICTS.get(run.verdict, "unchecked")
