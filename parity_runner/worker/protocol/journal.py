"""Where a worker is, written ahead of each step so that it outlives the worker."""

from __future__ import annotations

import json
from typing import Any

_RECORD_BYTES = 2048


class Journal:
    def __init__(self, path: str | None = None) -> None:
        self._file = open(path, "wb", buffering=0) if path else None  # noqa: SIM115
        self._steps = 0
        self.position: dict[str, Any] = {}
        self.pass_s = 0.0  # how long the model's first pass took

    def begin(self, activity: str) -> None:
        self.position = {}
        self.write(activity=activity, pass_s=self.pass_s)

    def write(self, **position: Any) -> None:
        self.position.update(position)
        if self._file:
            self._steps += 1  # a reader takes an unchanged record for a hang
            self._file.seek(0)
            self._file.write(json.dumps([self._steps, self.position]).encode().ljust(_RECORD_BYTES))

    def write_error(self, error: Exception, **position: Any) -> None:
        """On its way out of a device's backward thread, an error may get lost or end the process."""
        self.write(op_error=f"{type(error).__name__}: {error}"[:300], **position)


def read_journal(path: str) -> tuple[int, dict[str, Any]]:
    """The number of steps taken, and the last position."""
    try:
        with open(path, "rb") as file:
            steps, position = json.JSONDecoder().raw_decode(file.read().decode())[0]
    except (OSError, ValueError):
        return 0, {}
    return steps, position
