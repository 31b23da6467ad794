"""The list of files that a job imported: kept in its folder, and held against the files as they are now."""

import contextlib
import gzip
import json
import shutil
import zlib
from pathlib import Path

from ..launch.imported import Stamps
from ..worker.protocol.stamps import still_holds

FOLDER = "imported"


def store(stamps: Stamps | None, folder: Path, run_id: str) -> None:
    """A job that has no list is only run again, so a failed write is no error."""
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    if stamps is not None:
        with contextlib.suppress(OSError):
            (folder / FOLDER).mkdir(parents=True)
            _file(folder, run_id).write_bytes(gzip.compress(json.dumps(stamps).encode(), 6, mtime=0))


def stored(folder: Path, run_id: str) -> bytes | None:
    """Still packed, as it may have to travel to the machine that runs the job."""
    try:
        return _file(folder, run_id).read_bytes()
    except OSError:
        return None


def are_unchanged(packed: bytes) -> bool:
    try:
        return all(still_holds(path, stamp) for path, stamp in json.loads(gzip.decompress(packed)))
    except (OSError, EOFError, ValueError, zlib.error):  # the list is damaged
        return False


def _file(folder: Path, run_id: str) -> Path:
    # Named for the run, so that it never speaks for the tables of another that used the folder.
    return folder / FOLDER / f"{run_id}.json.gz"
