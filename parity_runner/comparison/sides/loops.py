"""A side that loops for ever makes progress all the time, so only a float64 run can show it up."""

import contextlib
from collections.abc import Callable, Iterator

from ...launch.workers import WorkerLost
from ...worker.protocol import trace
from ...worker.protocol.errors import SetupError
from ...worker.protocol.journal import FAR_MORE
from ...worker.protocol.messages import CountMoves, KeepTheStart
from .recorded_side import RecordedSide
from .sides import Side


@contextlib.contextmanager
def watching_for_loops(recorded: RecordedSide, yardstick: Callable[[], Side]) -> Iterator[None]:
    """While it records its trace. `yardstick` gives an idle side that runs the same code eagerly."""
    needed = None

    def check(moves: int) -> str | None:
        nonlocal needed
        with contextlib.suppress(SetupError, WorkerLost):  # the pass may still be a healthy one
            needed = yardstick().ask(CountMoves(moves // FAR_MORE))
        if needed is None:
            return None
        return f"It had made over {FAR_MORE} times the calls and ops that the reference needs."

    assert recorded.side is not None
    worker = recorded.side.worker
    worker.check_loops_with(check)
    yield
    worker.check_loops_with(None)
    if needed is None:
        return
    failure = recorded.runs.failures[trace.LOST]
    if failure.stage in recorded.runs.recordings:
        looping = yardstick().ask(KeepTheStart(str(recorded.folder / failure.stage), needed))
        if failure.phase == "forward":
            failure.call = looping
    failure.op = failure.node = None  # it was stopped in one of many
