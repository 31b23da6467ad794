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
        """Once its worker has ended."""
        with contextlib.suppress(OSError, ValueError):
            if lines := log.read_text().splitlines():
                self._entries.update(map(tuple, json.loads(f"[{','.join(lines)}]")))
                self._awaited.discard(log)

    def stamps(self) -> Stamps | None:
        """None unless every worker left a whole log. Code that came and went with the job is its own work."""
        if self._awaited or not self._entries:
            return None
        lasting = {
            (path, stamp) for path, stamp, is_new in self._entries if not is_new or os.path.exists(path)
        }
        return sorted(lasting)


_current: ContextVar[Imported | None] = ContextVar("imported", default=None)


@contextlib.contextmanager
def gathering_imports() -> Iterator[Imported]:
    """From every worker that is started in the block."""
    token = _current.set(imported := Imported())
    try:
        yield imported
    finally:
        _current.reset(token)


def gatherer() -> Imported | None:
    return _current.get()
