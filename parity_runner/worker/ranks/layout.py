"""A layout says how the ranks' pieces make one whole tensor. A fit says how near that comes to the truth."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ..base.tensors import on_cpu
from .boxes import Box, in_words, is_regular, sizes_of, subscript_of, whole_box

_HUGE = 1e30  # stands in for infinity, so that equal infinities cancel


class PieceId(NamedTuple):
    rank: int
    number: int  # of the call that it belongs to, or of the weight's part


Pieces = Mapping[PieceId, torch.Tensor]


class Group(NamedTuple):
    """Pieces whose sum fills one box. Groups with the same box are copies."""

    shape: tuple[int, ...]  # of the view of the whole tensor in which the box lies
    box: Box
    members: tuple[PieceId, ...]

    @property
    def place(self) -> tuple[tuple[int, ...], Box]:
        return self.shape, self.box

    def values(self, pieces: Pieces) -> torch.Tensor:
        first, *others = (pieces[member].reshape(sizes_of(self.box)) for member in self.members)
        return sum(others, first.double())

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(self.shape)[subscript_of(self.box)]


class Layout(NamedTuple):
    groups: tuple[Group, ...]
    factor: float = 1.0  # the pieces over the true values. A gradient that is averaged later is too large.

    @property
    def is_summed(self) -> bool:
        return any(len(group.members) > 1 for group in self.groups)

    @property
    def is_regular(self) -> bool:
        return all(is_regular(group.box) for group in self.groups)

    @property
    def is_whole(self) -> bool:
        return not self.is_summed and all(group.box == whole_box(group.shape) for group in self.groups)

    def suits(self, pieces: Pieces, truth: torch.Tensor) -> bool:
        """Whether it can be used for another run's tensors."""
        return all(
            np.prod(group.shape) == truth.numel()
            and member in pieces
            and pieces[member].numel() == np.prod(sizes_of(group.box))
            for group in self.groups
            for member in group.members
        )

    def in_words(self, rank: int) -> str:
        """What one rank holds, such as `summand of [0:2, :], times 2`."""
        own = (group for group in self.groups if any(member.rank == rank for member in group.members))
        parts = dict.fromkeys(
            "summand of " * (len(group.members) > 1) + in_words(group.box, group.shape) for group in own
        )
        return "; ".join(parts) + ("" if self.factor == 1 else f", times {self.factor:.4g}")


@dataclass
class Fit:
    layout: Layout
    whole: (
        torch.Tensor
    )  # in the pieces' dtype. It has the worst of any copies, and zeros where no piece lies.
    distance: float
    by_rank: dict[int, float] = field(default_factory=dict)


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """In float64 on the CPU, with numbers in place of NaNs and infinities."""
    values = on_cpu(tensor).double()
    if math.isfinite(float(values.norm())):
        return values
    return torch.where(values != values, values.new_tensor(3 * _HUGE), values.clamp(-_HUGE, _HUGE))


def distance_of(values: torch.Tensor, truth: torch.Tensor, size: float, is_exact: bool) -> float:
    """The error's RMS over `size`. For integers, the share that differ."""
    if not truth.numel():
        return 0.0
    if is_exact:
        return float((values != truth).double().mean())
    error = float((comparable(values) - truth).norm()) / math.sqrt(truth.numel())
    return error / size if size else math.inf if error else 0.0


def size_of(truth: torch.Tensor) -> float:
    return float(truth.norm()) / math.sqrt(max(truth.numel(), 1))


def fit_of(layout: Layout, pieces: Pieces, truth: torch.Tensor, least_size: float = 0.0) -> Fit:
    """`truth` is `comparable`. Errors are relative to its RMS, or to `least_size` if that is larger."""
    dtype = next((pieces[group.members[0]].dtype for group in layout.groups), truth.dtype)
    size, is_exact = max(size_of(truth), least_size), not dtype.is_floating_point
    whole = torch.zeros(truth.shape, dtype=dtype)
    by_rank: dict[int, float] = {}
    placed: dict[tuple[tuple[int, ...], Box], tuple[Group, float]] = {}
    for group in layout.groups:
        earlier, worst = placed.get(group.place, (None, -1.0))
        if earlier and _are_equal(earlier.members, group.members, pieces):
            distance = worst
        else:
            values = group.values(pieces)
            values = values if layout.factor == 1 else values / layout.factor
            distance = distance_of(values, group.part_of(truth), size, is_exact)
            if distance > worst:
                placed[group.place] = group, distance
                whole.view(group.shape)[subscript_of(group.box)] = values.to(dtype)
        by_rank.update({rank: max(distance, by_rank.get(rank, 0.0)) for rank, _ in group.members})
    return Fit(layout, whole, distance_of(whole.double(), truth, size, is_exact), by_rank)


def _are_equal(first: Sequence[PieceId], second: Sequence[PieceId], pieces: Pieces) -> bool:
    return len(first) == len(second) and all(torch.equal(pieces[a], pieces[b]) for a, b in zip(first, second))
