"""The files that are written beside the tables."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..tables.store import TableError, write_tables
from ..tables.tables import Tables
from .html import page
from .junit import junit_xml
from .markdown import summary_markdown
from .run import runs_of
from .sweep import Sweep


def write_report(tables: Tables, folder: Path) -> None:
    """Write the tables, and then their views."""
    write_tables(tables, folder)
    write_views(tables, folder)


def write_views(tables: Tables, folder: Path | str) -> None:
    """Write report.html, junit.xml and summary.md for a run or a sweep. Each is whole or left as it was."""
    sweep = Sweep(runs_of(tables))
    _replace(Path(folder, "junit.xml"), [junit_xml(sweep)])
    _replace(Path(folder, "summary.md"), [summary_markdown(sweep)])
    _replace(Path(folder, "report.html"), page(sweep, Path(folder)))


def _replace(path: Path, chunks: Iterable[str]) -> None:
    partial = path.with_name(f".{path.stem}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(chunks)
        os.replace(partial, path)
    except OSError as error:
        raise TableError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
