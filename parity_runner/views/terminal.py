"""A run, a sweep or a diff, as text. Styles are added to spans: nothing is parsed as markup."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..tables.tables import Tables
from ..verdicts import FAULTS, UNDECIDED
from ..wording import counted, first_few, printable
from .breaking import what_breaks_it
from .coverage import coverage_of
from .diff import KINDS, REGRESSIONS, Diff
from .run import Run, runs_of
from .run_summary import ONE_SCREEN, Limits, SummaryLine, aligned, summary_lines
from .sides import title
from .sweep import Sweep

_SCREEN_LINES = 20  # below the verdict
_TERSE = Limits(culprits=1, modules=2, items=2, error_lines=4, characters=160)
_EXPLAINED_FAILURES = 8


def run_summary(tables: Tables, folder: Path | None) -> str:
    """One run's summary as plain text. `folder` is where its report was written, if anywhere."""
    return "\n".join(line.plain for line in _run_lines(runs_of(tables)[0], folder))


def print_run(tables: Tables, folder: Path | None) -> None:
    _print(_run_lines(runs_of(tables)[0], folder))


def print_sweep(tables: Tables, folder: Path | None, footnote: str = "") -> None:
    sweep = Sweep(runs_of(tables))
    table = (coverage_of(sweep) or sweep).table()
    lines = [*_table_lines(*table), Text(), *_failure_lines(sweep), Text(sweep.tally(), "bold")]
    if sentence := what_breaks_it(sweep):
        lines.append(Text(sentence, "bold"))
    if folder is not None:
        lines.append(Text(f"Report: {_report_path(folder)}"))
    if footnote:
        lines.append(Text(footnote))
    _print(lines)


def print_diff(diff: Diff) -> None:
    sections = {kind: [f"{c.job}: {c.text}" for c in diff.changes if c.kind == kind] for kind in KINDS}
    sections["Changed for every job"] = diff.context
    lines = []
    for heading, entries in sections.items():
        if entries:
            style = "bold red" if heading in REGRESSIONS else "bold"
            lines.append(Text(f"{heading} ({len(entries)})", style))
            lines += [*(Text(f"  {entry}") for entry in entries), Text()]
    outcome = counted(diff.regressions, "regression") if diff.regressions else "no regression"
    _print([*lines, Text(f"{counted(diff.paired, 'job')} compared: {outcome}", "bold")])


def _print(lines: Iterable[Text]) -> None:
    console = Console(highlight=False, soft_wrap=True)  # the terminal wraps, so paths can be copied whole
    # When `| head` closes the pipe, rich exits with status 1, which would read as a mismatch.
    with contextlib.suppress(SystemExit, BrokenPipeError):
        for line in lines:
            encodable = line.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
            console.print(line if encodable == line.plain else Text(encodable))


def _verdict_text(verdict: str) -> Text:
    colour = "red" if verdict in FAULTS else "yellow" if verdict in UNDECIDED else "green"
    return Text(verdict, f"bold {colour}")


def _run_lines(run: Run, folder: Path | None) -> list[Text]:
    verdict = Text.assemble(_verdict_text(run.verdict), ": " if run.summary else "", printable(run.summary))
    if run.verdict == "error":
        return [verdict]

    def path_of(name: str) -> str:
        return name if folder is None else _shown_path(run.file(name, folder))

    where = [] if folder is None else [SummaryLine("Report", [_report_path(folder)])]
    body = aligned(summary_lines(run, ONE_SCREEN, path_of) + where)
    if len(body) > _SCREEN_LINES:
        body = aligned(summary_lines(run, _TERSE, path_of) + where)
    lines = [Text.assemble((label, "bold"), text) for label, text in body]
    return [Text(title(run), "dim"), verdict, Text(), *lines]


def _report_path(folder: Path) -> str:
    page = Path(folder, "report.html")
    return _shown_path(page if page.exists() else folder)


def _shown_path(path: Path) -> str:
    return printable(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))


def _table_lines(header: list[str], rows: list[list[str]]) -> list[Text]:
    """Columns as wide as their contents, whatever the terminal's width: a cropped name is of no use."""
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for row in [header, *rows]:
        line = Text(style="bold" if row is header else "")
        for name, cell, width in zip(header, row, widths, strict=True):
            line.append(_verdict_text(cell) if name == "verdict" and row is not header else Text(cell))
            line.append(" " * (width - cell_len(cell) + 2))
        line.rstrip()
        lines.append(line)
    return lines


def _failure_lines(sweep: Sweep) -> list[Text]:
    lines = []
    for verdict, reason, jobs in sweep.failures():
        where = " ".join(first_few([sweep.labels[job] for job in jobs], 1))
        lines.append(Text.assemble(_verdict_text(verdict), f" at {where}: {reason}"))
    if len(lines) > _EXPLAINED_FAILURES:
        lines[_EXPLAINED_FAILURES:] = [Text("The report explains the other failures.")]
    return [*lines, Text()] if lines else []
