"""The tables on disk: a Parquet file each, replaced all together or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..verdicts import VERDICTS
from .columns import FORMAT_VERSION, SCHEMAS
from .tables import Tables

# Several files cannot be renamed in one step, but a folder can. They are written to _WRITING, which becomes
# _WRITTEN once all are whole. From then on the write counts, even if it is killed while moving them out.
_WRITING = ".tables-writing"
_WRITTEN = ".tables-written"
_ESSENTIAL = ("runs", "tensors")


class TableError(Exception):
    """Tables could not be read or written. The message is meant for the user."""


def write_tables(tables: Tables, folder: Path | str) -> None:
    """Replace the tables in `folder`, after any other writer. A failed write changes nothing."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _alone_in(folder):
            _write(tables, folder)
    except OSError as error:
        raise TableError(f"Cannot write the tables to {folder}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Lock the folder against other writers."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write(tables: Tables, folder: Path) -> None:
    writing = folder / _WRITING
    try:
        _move_into_place(folder)
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir()
        for name in SCHEMAS:
            with open(writing / name, "wb") as file:
                pq.write_table(getattr(tables, name), file, compression="zstd", write_page_checksum=True)
                file.flush()
                os.fsync(file.fileno())  # some filesystems admit to being full only here
        writing.rename(folder / _WRITTEN)
        _move_into_place(folder)
    finally:
        shutil.rmtree(writing, ignore_errors=True)


def read_tables(folder: Path | str) -> Tables:
    """Open the tables of a run or a sweep. Columns added since they were written are null."""
    folder = Path(folder)
    if not os.path.isdir(folder):
        problem = "is not a folder" if os.path.exists(folder) else "does not exist"
        raise TableError(f"{folder} {problem}. Give the output folder of a run or a sweep.")
    tables = Tables(**{name: _read(folder, name) for name in SCHEMAS})
    _check_runs(tables, folder)
    return tables


def concat(parts: Sequence[Tables]) -> Tables:
    """The union of several runs or sweeps, in the order given."""
    if not parts:
        return Tables(**{name: _empty(name) for name in SCHEMAS})
    return Tables(**{name: pa.concat_tables([getattr(part, name) for part in parts]) for name in SCHEMAS})


def _move_into_place(folder: Path) -> None:
    written = folder / _WRITTEN
    if not written.is_dir():
        return
    for name in reversed(SCHEMAS):  # runs.parquet comes last, so whoever sees it finds the others
        if (written / name).exists():
            os.replace(written / name, folder / f"{name}.parquet")
    written.rmdir()


def _read(folder: Path, name: str) -> pa.Table:
    path = folder / _WRITTEN / name
    if not os.path.exists(path):
        path = folder / f"{name}.parquet"
    try:
        # pq.read_table would import pandas, and its threads would make a later fork unsafe.
        with open(path, "rb") as file:
            reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            stored = reader.read(use_threads=False)
        stored.validate(full=True)
        _check_version(stored, path)
        return _with_current_columns(stored, name, path)
    except FileNotFoundError:
        if name in _ESSENTIAL:
            raise TableError(f"{folder} holds no report: {path.name} is missing.") from None
        return _empty(name)
    except (PermissionError, IsADirectoryError) as error:
        raise TableError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise TableError(f"{path} is damaged: {' '.join(str(error).split())}") from error


def _check_version(stored: pa.Table, path: Path) -> None:
    if "format_version" not in stored.column_names:
        return
    newest = max(filter(None, stored["format_version"].to_pylist()), default=FORMAT_VERSION)
    if newest > FORMAT_VERSION:
        raise TableError(
            f"{path} has format version {newest}, and this parity_runner reads up to version "
            f"{FORMAT_VERSION}. Upgrade parity_runner."
        )


def _with_current_columns(stored: pa.Table, name: str, path: Path) -> pa.Table:
    if "run_id" not in stored.column_names:
        raise TableError(f"{path} is not a table of parity_runner: it has no run_id column.")
    columns = []
    for field in SCHEMAS[name]:
        if field.name not in stored.column_names:
            columns.append(pa.nulls(stored.num_rows, field.type))
        else:
            columns.append(stored[field.name].cast(field.type))
    return pa.Table.from_arrays(columns, schema=SCHEMAS[name])


def _check_runs(tables: Tables, folder: Path) -> None:
    for verdict in tables.runs["verdict"].unique().to_pylist():
        if verdict not in VERDICTS:
            raise TableError(f"{folder / 'runs.parquet'} is damaged: {verdict!r} is not a verdict.")
    known = set(tables.runs["run_id"].to_pylist())
    for name in SCHEMAS:
        if not known.issuperset(getattr(tables, name)["run_id"].unique().to_pylist()):
            raise TableError(
                f"The tables in {folder} do not belong together: "
                f"{name}.parquet has rows of a run that runs.parquet lacks."
            )


def _empty(name: str) -> pa.Table:
    return pa.Table.from_batches([], SCHEMAS[name])
