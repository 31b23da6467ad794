"""Sharing draws with a port that keeps its hidden units in another order.

A draw's *subject* is the tensor that it is made for, such as a dropout's input. Where the two sides' subjects
hold the same slices in another order, each slice takes its numbers along. That can hide no fault: the numbers
all have one distribution, so in an order that does not depend on them they are as good a draw as before.
"""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

import numpy as np
import torch

from ..base import compat
from ..base.recording import Recording
from ..base.tensors import is_real, on_cpu, overwrite
from ..protocol import thresholds
from ..protocol.keys import CallId, Key
from ..protocol.measurements import Counterpart
from .counterparts import values_of

_DRAW_FOR_THEIR_INPUT = ("native_dropout", "rrelu_with_noise")


def subjects_folder(recording: str) -> str:
    return os.path.join(recording, "subjects")


class Subjects:
    """An op handler that finds each draw's subject, and gives it to `on_draw` with the key and the draw."""

    def __init__(self, on_draw: Callable[[Key, torch.Tensor, torch.Tensor], None]) -> None:
        self._on_draw = on_draw
        self._inputs: dict[CallId, torch.Tensor] = {}  # the first of each running call
        self._template: torch.Tensor | None = None
        self._is_uniform = True

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        family = compat.op_family(op)
        takes_a_shape = family.endswith("_like") or family.startswith("new_")
        if (takes_a_shape or family in _DRAW_FOR_THEIR_INPUT) and is_real(args[0]):
            self._template = args[0]
        return proceed(op, args, kwargs)

    def note_input(self, call: CallId, tensor: torch.Tensor) -> None:
        self._template = None
        if is_real(tensor):
            self._inputs.setdefault(call, tensor)

    def note_end(self, call: CallId) -> None:
        self._template = None
        self._inputs.pop(call, None)

    def note_operand(self, operand: torch.Tensor) -> None:
        """With a rate for each element, say, a draw in another order would have another distribution."""
        values = on_cpu(operand).reshape(-1)
        self._is_uniform &= bool((values == values[:1]).all())

    def note_draw(self, key: Key, draw: torch.Tensor) -> None:
        options = (self._template, self._inputs.get(key.call)) if self._is_uniform else ()
        subject = next((each for each in options if each is not None and _covers(draw, each)), None)
        self._template, self._is_uniform = None, True
        if subject is not None:
            self._on_draw(key, draw, subject)


def _covers(draw: torch.Tensor, subject: torch.Tensor) -> bool:
    sizes = zip(draw.shape, subject.shape)
    return draw.dim() == subject.dim() and subject.numel() > 0 and all(own in (1, n) for own, n in sizes)


class Reordering:
    """Puts the draws that this side took from the other into the order of its own units."""

    def __init__(self, theirs: Recording, draws: Sequence[Counterpart]) -> None:
        """`theirs` holds the subjects of the other side's draws."""
        self._theirs = theirs
        self._draws = {each.key: each for each in draws if all(p in theirs.entries for p in each.parts)}
        self.changed: set[Key] = set()

    def __call__(self, key: Key, draw: torch.Tensor, subject: torch.Tensor) -> None:
        theirs = values_of(self._theirs, self._draws[key]) if key in self._draws else None
        if theirs is None or theirs.numel() != subject.numel():
            return
        dimensions = [dimension for dimension, size in enumerate(draw.shape) if size > 1]
        found = _order_between(theirs.reshape(subject.shape).double(), on_cpu(subject).double(), dimensions)
        if found:
            overwrite(draw, on_cpu(draw).index_select(*found))
            self.changed.add(key)


def _order_between(
    theirs: torch.Tensor, ours: torch.Tensor, dimensions: Sequence[int]
) -> tuple[int, torch.Tensor] | None:
    """A dimension, and where along it they have each of our slices. None if in the same place, or nowhere."""
    for any_scale in (False, True):  # a port may scale each unit too
        for dimension in dimensions:
            (first, their_marks), (second, our_marks) = (
                _slices(side, dimension, any_scale) for side in (theirs, ours)
            )
            if _are_alike(first, second):
                return None
            order = their_marks.argsort()[our_marks.argsort().argsort()]
            if _are_alike(first[order], second):
                return dimension, order
    return None


def _slices(tensor: torch.Tensor, dimension: int, any_scale: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The slices as rows, and a number for each by which to sort them."""
    rows = tensor.transpose(0, dimension).reshape(tensor.size(dimension), -1)
    marks = rows @ torch.from_numpy(np.random.RandomState(0).standard_normal(rows.size(1)))
    if not any_scale:
        return rows, marks
    factors = marks.sign() / rows.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return rows * factors[:, None], marks * factors


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return float((first - second).norm()) <= thresholds.SAME_UNITS * float(second.norm())
