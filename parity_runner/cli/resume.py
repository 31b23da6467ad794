"""Finds the jobs that an earlier sweep finished, and takes their results over."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.validate import ConfigError
from ..tables.store import TableError, read_tables
from ..tables.tables import Tables
from . import imported_files

SWEEP_MARK = "multirun.yaml"  # Hydra's name for a sweep's config


class Finished(NamedTuple):
    folder: Path
    imported: bytes  # its list of imported files


def earlier_sweep(resume: str | None, folder: Path) -> Path | None:
    """`true` means this sweep's own folder, if it was used before, or else the latest sweep beside it."""
    if resume is None or resume.lower() in ("false", "no", "off"):
        return None
    if resume.lower() in ("true", "yes", "on"):
        if (folder / SWEEP_MARK).exists():
            return folder
        marks = folder.parent.glob(f"*/{SWEEP_MARK}")
        latest = max(marks, key=os.path.getmtime, default=None)
        return latest and latest.parent
    path = Path(os.path.abspath(os.path.expanduser(resume)))
    if not (path / SWEEP_MARK).exists():
        raise ConfigError(f"resume={resume} is not the folder of a sweep: it has no {SWEEP_MARK}.")
    # If the path is a link to this sweep's own folder, say so. Otherwise a job's results might be copied
    # from there after this sweep had overwritten them.
    return folder if folder.exists() and path.samefile(folder) else path


def finished_jobs(sweep: Path) -> dict[str, Finished]:
    """By fingerprint. An `error` is tried again: its cause, such as a lack of memory, may have passed."""
    finished = {}
    lists: dict[bytes, bytes] = {}  # most are equal, and a launcher then pickles only one
    for folder, tables in stored_jobs(sweep):
        (run,) = tables.runs.select(["run_id", "fingerprint", "verdict"]).to_pylist()
        imported = imported_files.stored(folder, run["run_id"])
        if run["fingerprint"] and run["verdict"] != "error" and imported:
            finished[run["fingerprint"]] = Finished(folder, lists.setdefault(imported, imported))
    return finished


def stored_jobs(sweep: Path) -> Iterator[tuple[Path, Tables]]:
    """Each job's tables, from its own folder: a driver that was killed may not have merged them."""
    for file in sweep.glob("*/**/runs.parquet"):
        try:
            tables = read_tables(file.parent)
        except TableError:
            continue
        if tables.runs.num_rows == 1:
            yield file.parent, tables


def taken_over(earlier: Path, folder: Path, overrides: Sequence[str]) -> Tables:
    """Copies the job's files too, so that the new sweep's folder is complete by itself."""
    tables = read_tables(earlier)
    if earlier != folder:
        shutil.copytree(
            earlier, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".hydra", "*.parquet")
        )
    return tables.with_run_columns(output_dir=str(folder), overrides=list(overrides))
