"""Telling a pass that will never end from a long one."""

from __future__ import annotations

from dataclasses import replace

from ..step.failure import try_observed_step
from ..step.step import Stepper


def moves_needed(stepper: Stepper, at_most: int) -> int | None:
    """How many calls and ops this side's own step takes. None if it needs more, or raises."""
    placed, journal = stepper.placed, stepper.journal
    stepper = replace(stepper.ways_to_follow(None)[0], most_moves=at_most)
    began = journal.moves
    _, failure = try_observed_step(stepper)
    needed = journal.moves - began
    placed.restore_parameters()
    placed.drop_gradients(placed.model)
    return None if failure or needed > at_most else needed
