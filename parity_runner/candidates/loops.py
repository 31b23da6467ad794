"""A side that loops for ever makes progress all the time, so only a float64 run can show it up."""

import contextlib
from pathlib import Path

from ..launch.workers import Worker, WorkerLost
from ..worker.protocol import trace
from ..worker.protocol.errors import SetupError
from ..worker.protocol.journal import FAR_MORE
from ..worker.protocol.messages import CountMoves, KeepTheStart
from ..worker.protocol.records import Runs
from .candidate import Yardstick


class LoopWatch:
    """It ends the worker if a pass of its trace makes far more calls and ops than the yardstick's."""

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
        """If it ended the worker, name the call that loops."""
        self._worker.check_loops_with(None)
        if self._needed is None:
            return
        failure = runs.failures[trace.LOST]
        if failure.stage in runs.recordings:
            looping = self._yardstick().ask(KeepTheStart(str(folder / failure.stage), self._needed))
            if failure.phase == "forward":
                failure.call = looping
        failure.op = failure.node = None  # it was stopped in one of many
