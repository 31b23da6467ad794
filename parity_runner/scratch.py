"""Folders for a job's temporary files. A lock tells one that is in use from one that a killed job left."""

import contextlib
import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = ".work-", "parity_runner.lock"


@contextlib.contextmanager
def scratch_folder(parent: Path | None) -> Iterator[Path]:
    """Give a parent where there is one, since the system's temporary folder is often memory."""
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        folder = Path(name).absolute()
        with open(folder / "unlocked", "wb") as lock:
            # Where the file system has no locks, the folder never counts as abandoned.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "unlocked").rename(folder / _LOCK)
            yield folder


def remove_abandoned(parent: Path, at_any_depth: bool = False) -> None:
    with contextlib.suppress(OSError):  # a live job may delete a folder while it is searched
        for path in list(parent.glob(f"{'**/' * at_any_depth}{_PREFIX}*/{_LOCK}")):
            with contextlib.suppress(OSError), open(path, "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent, ignore_errors=True)
