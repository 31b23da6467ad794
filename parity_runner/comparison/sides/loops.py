"""A candidate that loops for ever makes progress all the time, so only the reference can show it up."""

import contextlib
from collections.abc import Callable, Iterator

from ...worker.protocol import trace
from ...worker.protocol.journal import FAR_MORE
from ...worker.protocol.messages import CountMoves, KeepTheStart
from .recorded_side import RecordedSide
from .sides import Side


@contextlib.contextmanager
def watching_for_loops(
    candidate: RecordedSide, reference: Side, free_reference: Callable[[], None]
) -> Iterator[None]:
    """While the candidate records its trace. `free_reference` waits for any work that it was given."""
    needed = None

    def check(moves: int) -> str | None:
        nonlocal needed
        free_reference()
        needed = reference.ask(CountMoves(moves // FAR_MORE))
        if needed is None:
            return None
        return f"It had made over {FAR_MORE} times the calls and ops that the reference needs."

    assert candidate.side is not None
    worker, theirs = candidate.side.worker, reference.description
    worker.check_loops_with(check if theirs.can_watch_ops and theirs.execution.sees_ops else None)
    yield
    worker.check_loops_with(None)
    if needed is None:
        return
    failure = candidate.runs.failures[trace.LOST]
    if failure.stage in candidate.runs.recordings:
        looping = reference.ask(KeepTheStart(str(candidate.folder / failure.stage), needed))
        if failure.phase == "forward":
            failure.call = looping
    failure.op = failure.node = None  # it was stopped in one of many
