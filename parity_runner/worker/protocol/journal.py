"""Where a worker is, written ahead of each move so that it outlives the worker.

A move is the start or the end of a module's call, an op, or a node of the backward graph.
"""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any, Iterator

from .errors import PassTooLong

_RECORD_BYTES = 2048


class Journal:
    def __init__(self, path: str | None = None) -> None:
        self._file = open(path, "wb", buffering=0) if path else None  # noqa: SIM115
        self.moves, self._last_allowed = 0, math.inf
        self.position: dict[str, Any] = {}
        self.pass_s = 0.0  # how long the model's first pass took
        self.longest_step = 0  # the most moves that an observed step has made

    def begin(self, activity: str) -> None:
        self.position = {}
        self.write(activity=activity, pass_s=self.pass_s)

    @contextlib.contextmanager
    def one_pass(self, most_moves: float) -> Iterator[None]:
        """Past `most_moves`, each further move raises."""
        self.position["pass_began"], self._last_allowed = self.moves, self.moves + most_moves
        try:
            yield
        finally:
            self._last_allowed = math.inf

    def write(self, **position: Any) -> None:
        self.position.update(position)
        self.moves += 1  # a reader takes an unchanged record for a hang
        if self.moves > self._last_allowed:
            raise PassTooLong
        if self._file:
            self._file.seek(0)
            self._file.write(json.dumps([self.moves, self.position]).encode().ljust(_RECORD_BYTES))

    def write_error(self, error: Exception, **position: Any) -> None:
        """Log an op's error at once: on leaving a backward thread, it may get lost or end the process."""
        self.write(op_error=f"{type(error).__name__}: {error}"[:300], **position)


def read_journal(path: str) -> tuple[int, dict[str, Any]]:
    """The number of moves made, and the last position."""
    try:
        with open(path, "rb") as file:
            moves, position = json.JSONDecoder().raw_decode(file.read().decode())[0]
    except (OSError, ValueError):
        return 0, {}
    return moves, position
