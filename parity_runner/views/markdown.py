"""A summary to paste into a bug report. Foreign text is always set as code, where Markdown has no effect."""

import re
import shlex

from ..wording import counted, one_line, printable
from .breaking import what_breaks_it
from .coverage import coverage_of
from .run import Run
from .run_summary import long_summary
from .sides import environment_rows, title
from .sweep import Sweep

# GitHub refuses a comment of more than 65,536 characters.
_TABLE_ROWS = 200
_EXPLAINED_FAILURES = 10


def summary_markdown(sweep: Sweep) -> str:
    blocks = _run_blocks(sweep.runs[0]) if len(sweep.runs) == 1 else _sweep_blocks(sweep)
    return "\n\n".join(blocks) + "\n"


def _run_blocks(run: Run) -> list[str]:
    blocks = [f"## parity_runner: {run.verdict}", _code(title(run)), _fenced(long_summary(run))]
    if run.row["overrides"]:
        blocks.append(f"Overrides: {_code(shlex.join(run.row['overrides']))}")
    return blocks + _environment_blocks(run, "Environments")


def _sweep_blocks(sweep: Sweep) -> list[str]:
    blocks = [f"## parity_runner: {sweep.tally()}"]
    if not sweep.runs:
        return blocks
    blocks += filter(None, [_code(sweep.title()), _code(what_breaks_it(sweep))])
    coverage = coverage_of(sweep)
    blocks += [_table(*coverage.table())] if coverage else _job_blocks(sweep)
    examples = [failure.jobs[0] for failure in sweep.failures()[:_EXPLAINED_FAILURES]]
    for job in examples:
        blocks += [f"### {_code(sweep.labels[job])}", _fenced(long_summary(sweep.runs[job]))]
    job = examples[0] if examples else 0
    return blocks + _environment_blocks(sweep.runs[job], f"Environments of {_code(sweep.labels[job])}")


def _job_blocks(sweep: Sweep) -> list[str]:
    header, rows = sweep.table()
    failed_first = sorted(range(len(rows)), key=lambda job: not sweep.runs[job].status)
    blocks = [_table(header, [rows[job] for job in sorted(failed_first[:_TABLE_ROWS])])]
    if len(rows) > _TABLE_ROWS:
        blocks.append(f"Left out: {counted(len(rows) - _TABLE_ROWS, 'job')}, passing ones first.")
    return blocks


def _environment_blocks(run: Run, heading: str) -> list[str]:
    rows = [list(row) for row in environment_rows(run)]
    return [f"### {heading}", _table(["key", "candidate", "reference"], rows)] if rows else []


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[_code(cell).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(text: str) -> str:
    text = one_line(text)
    if "`" not in text:
        return f"`{text}`" if text else ""
    ticks = _more_backticks_than(text)
    return f"{ticks} {text} {ticks}"


def _fenced(text: str) -> str:
    fence = _more_backticks_than(text).ljust(3, "`")
    return f"{fence}text\n{printable(text)}\n{fence}"


def _more_backticks_than(text: str) -> str:
    return max(re.findall("`+", text), default="") + "`"
