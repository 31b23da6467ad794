"""Detecting an endless loop. It never stops making progress, so no timeout would catch it."""

import contextlib
import json
from pathlib import Path

from ..launch.workers import Worker, WorkerLost
from ..worker.protocol import trace
from ..worker.protocol.codec import encoded
from ..worker.protocol.errors import SetupError
from ..worker.protocol.keys import ROOT, CallId
from ..worker.protocol.messages import CountMoves
from ..worker.protocol.records import Runs
from ..worker.protocol.thresholds import FAR_MORE
from .candidate import Yardstick

_LINES_PER_MOVE = 10  # index lines kept for each call or op. A healthy pass writes far fewer.


class LoopWatch:
    """Kills the candidate's worker if a pass makes far more calls and ops than the reference needs."""

    def __init__(self, worker: Worker, yardstick: Yardstick) -> None:
        self._worker, self._yardstick = worker, yardstick
        self._needed: int | None = None
        worker.check_loops_with(self._check)

    def _check(self, moves: int) -> str | None:
        with contextlib.suppress(SetupError, WorkerLost):  # the pass may still be a healthy one
            self._needed = self._yardstick().ask(CountMoves(moves // FAR_MORE))
        if self._needed is None:
            return None
        return f"It had made over {FAR_MORE} times the calls and ops that the reference needs."

    def finish(self, runs: Runs, folder: Path) -> None:
        """Stop watching. If the worker was killed, put the call that loops into its failure."""
        self._worker.check_loops_with(None)
        if self._needed is None:
            return
        failure = runs.failures[trace.LOST]
        if failure.stage in runs.recordings:
            # Judging it then takes about as long as judging a healthy pass.
            looping = _cut_short(folder / failure.stage, _LINES_PER_MOVE * self._needed)
            if failure.phase == "forward":
                failure.call = looping
        failure.op = failure.node = None  # the op in which it happened to be stopped means nothing


def _cut_short(folder: Path, lines: int) -> CallId:
    """Keep only that many lines of the index. Returns the innermost call among them that never returned."""
    running: list[CallId] = []
    with (folder / trace.INDEX).open("r+b") as index:
        end = 0
        for number, text in enumerate(index):
            if not text.endswith(b"\n"):
                break
            line = json.loads(text)
            end += len(text) if number < lines else 0
            if "parent" in line and number < lines:
                running.append(CallId(*line["call"]))
            elif "is_leaf" in line and CallId(*line["call"]) in running:
                running.remove(CallId(*line["call"]))
        index.seek(end)
        index.truncate()
        index.write(encoded({"most_moves": lines}).encode() + b"\n")
    return running[-1] if running else CallId(ROOT, 0)
