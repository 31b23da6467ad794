"""The `report` and `diff` commands, which read stored tables and run no model."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..tables.store import TableError, concat, read_tables, write_tables
from ..tables.tables import Tables
from ..views.diff import diff_sweeps
from ..views.files import write_views
from ..views.run import runs_of
from ..views.sweep import Sweep
from ..views.terminal import print_diff, print_run, print_sweep


def main(argv: Sequence[str]) -> int:
    """Run a command line that starts with `report` or `diff`, and return its exit status."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, or what is wrong
        return int(stop.code or 0)
    try:
        if arguments.command == "report":
            return _report(arguments.folders, arguments.output)
        return _diff(arguments.before, arguments.after, arguments.growth)
    except TableError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m parity_runner")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report", description="Rebuild report.html, junit.xml and summary.md from the Parquet tables."
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of a run or a sweep")
    report.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a new folder for the report and its tables; needed to merge several",
    )
    diff = commands.add_parser(
        "diff", description="Compare two sweeps or runs. Exits 1 on a regression, and 2 if it cannot compare."
    )
    diff.add_argument("before", type=Path, help="the earlier output folder")
    diff.add_argument("after", type=Path, help="the later output folder")
    diff.add_argument(
        "--growth", type=_growth, default=10.0, help="the factor by which an error may grow (default 10)"
    )
    return parser


def _growth(text: str) -> float:
    try:
        if float(text) >= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 1 or more")


def _report(paths: list[Path], output: Path | None) -> int:
    if output is None and len(paths) > 1:
        raise TableError("To merge several folders, say where the report goes with --output.")
    tables = concat([_load(path) for path in paths])
    run_ids = tables.runs["run_id"].to_pylist()
    if len(set(run_ids)) < len(run_ids):
        raise TableError("A run is there twice. Give a sweep's folder or its jobs' folders, not both.")
    folder = output or _folder_of(paths[0])
    if output is not None:
        _store(tables, output, paths)
    write_views(tables, folder)
    (print_run if len(run_ids) == 1 else print_sweep)(tables, folder)
    return 0


def _store(tables: Tables, output: Path, sources: list[Path]) -> None:
    if (output / "runs.parquet").exists():
        if len(sources) == 1 and output.samefile(_folder_of(sources[0])):
            return  # writing them again would drop the columns that a later release added
        stored = read_tables(output).runs["run_id"].to_pylist()
        if not set(stored).issubset(tables.runs["run_id"].to_pylist()):
            raise TableError(f"{output} holds the tables of other runs. Choose another --output.")
    write_tables(tables, output)


def _diff(before: Path, after: Path, growth: float) -> int:
    diff = diff_sweeps(Sweep(runs_of(_load(before))), Sweep(runs_of(_load(after))), growth)
    if not diff.paired:
        raise TableError(f"{before} and {after} have no job in common, so nothing was compared.")
    print_diff(diff)
    return 1 if diff.regressions else 0


def _folder_of(path: Path) -> Path:
    return path.parent if path.suffix == ".parquet" and path.is_file() else path


def _load(path: Path) -> Tables:
    """A folder's tables; or, for a sweep that was killed before it merged them, its finished jobs'."""
    folder = _folder_of(path)
    jobs = [] if (folder / "runs.parquet").exists() else [run.parent for run in folder.glob("*/runs.parquet")]
    if not jobs:
        return read_tables(folder)
    return concat([read_tables(job) for job in sorted(jobs, key=lambda job: (len(job.name), job.name))])
