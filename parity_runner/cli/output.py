"""Writes a run's or a sweep's folder, and gives the exit status that goes with its tables."""

import sys
from pathlib import Path

from ..config.validate import ConfigError
from ..tables.store import TableError
from ..tables.tables import Tables
from ..verdicts import worst
from ..views.files import write_report


def created(folder: str) -> Path:
    path = Path(folder).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the output folder {path}: {error.strerror}.") from None
    return path


def save(tables: Tables, folder: Path) -> str | None:
    """Returns what went wrong, if anything: a full disk must not cost a result that is in memory."""
    try:
        write_report(tables, folder)
    except TableError as error:
        return str(error)
    except OSError as error:
        return f"Cannot write the report to {folder}: {error.strerror or error}."
    except Exception as error:  # nor must a fault in a view
        return f"Cannot write the report to {folder}: {error!r}. Please report this."
    return None


def conclude(tables: Tables, write_error: str | None) -> int:
    """The exit status: that of the worst failing job, or else 2 if the report could not be written."""
    verdicts, statuses = tables.runs["verdict"].to_pylist(), tables.runs["exit_status"].to_pylist()
    failing = {verdict: status for verdict, status in zip(verdicts, statuses, strict=True) if status}
    if write_error:
        print(f"error: {write_error}", file=sys.stderr)
    if failing:
        return failing[worst(failing)]
    return 2 if write_error else 0
