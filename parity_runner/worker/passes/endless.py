"""Telling a pass that will never end from a long one, and keeping what it showed at its start."""

from __future__ import annotations

from dataclasses import replace

from ..base.recording import cut_short
from ..observe.observer import Listener
from ..protocol.keys import CallId
from ..step.failure import failure_of
from ..step.step import Stepper

_LINES_PER_MOVE = 10  # of a recording's index. A pass writes far fewer.


def moves_needed(stepper: Stepper, at_most: int) -> int | None:
    """By this side's own step. None if it needs more, or raises."""
    placed, journal = stepper.placed, stepper.journal
    stepper = replace(stepper, widens=placed.setup.dtype == "float64", most_moves=at_most)
    began = journal.moves
    failure = failure_of(stepper, lambda: stepper.run_step(stepper.observer(Listener(), ())))
    needed = journal.moves - began
    placed.restore_parameters()
    placed.drop_gradients(placed.model)
    return None if failure or needed > at_most else needed


def keep_the_start(folder: str, needed: int) -> CallId:
    """Of an endless pass's recording, so that judging it takes about as long as a healthy one.

    Returns the call that loops.
    """
    return cut_short(folder, _LINES_PER_MOVE * needed)
