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
    """Write the list. A failed write is no error: `resume` just runs a job without a list again."""
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    if stamps is not None:
        with contextlib.suppress(OSError):
            (folder / FOLDER).mkdir(parents=True)
            _file(folder, run_id).write_bytes(gzip.compress(json.dumps(stamps).encode(), 6, mtime=0))


def stored(folder: Path, run_id: str) -> bytes | None:
    """The list, still compressed, as it may have to travel to the machine that runs the job."""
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
    # Named for the run, so that it is never taken for the list of another run in the same folder.
    return folder / FOLDER / f"{run_id}.json.gz"
