"""Gathers the files that a job's workers imported, from the log that each of them keeps."""

import contextlib
import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

Stamps = list[tuple[str, str]]  # a path comes twice if two workers saw two versions of its file


class Imported:
    def __init__(self) -> None:
        self._entries: set[tuple[str, str, bool]] = set()
        self._awaited: set[Path] = set()

    def expect(self, log: Path) -> None:
        self._awaited.add(log)

    def read(self, log: Path) -> None:
        """Read a worker's log, once that worker has ended."""
        with contextlib.suppress(OSError, ValueError):
            if lines := log.read_text().splitlines():
                self._entries.update(map(tuple, json.loads(f"[{','.join(lines)}]")))
                self._awaited.discard(log)

    def stamps(self) -> Stamps | None:
        """The imported files, or None unless every worker left a whole log.

        Files that the job itself created and deleted again, such as generated kernels, are left out.
        """
        if self._awaited or not self._entries:
            return None
        lasting = {
            (path, stamp) for path, stamp, is_new in self._entries if not is_new or os.path.exists(path)
        }
        return sorted(lasting)


_current: ContextVar[Imported | None] = ContextVar("imported", default=None)


@contextlib.contextmanager
def gathering_imports() -> Iterator[Imported]:
    """Gather the imports of every worker that is started in the block."""
    token = _current.set(imported := Imported())
    try:
        yield imported
    finally:
        _current.reset(token)


def gatherer() -> Imported | None:
    return _current.get()
