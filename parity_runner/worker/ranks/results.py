"""A step's results, put together from the ranks: gradients and buffers as their weights lie, and outputs."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple

import torch

from ..base.tensors import is_all_zero
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import ANY_NAME, STEP, Key
from .boxes import from_json, subscript_of
from .layout import Fit, Layout, Pieces, comparable, fit_of, size_of
from .recordings import Held, RankRecordings
from .search import LayoutSearch

_GRADIENT = Key(STEP, 0, "param_grad", ANY_NAME)
_NOISE_UNITS = 64  # of the largest gradient: a gradient that is truly zero holds this much round-off


class Found(NamedTuple):
    key: Key
    truth: torch.Tensor
    fit: Fit | None  # None if the ranks lack it
    pieces: Pieces


class RankResults:
    """One run's results. `truths` are the reference's, or those of another run that has been judged."""

    def __init__(self, ranks: RankRecordings, tolerance: float) -> None:
        self._ranks, self._tolerance = ranks, tolerance
        self.unplaced: list[str] = []  # weights with a gradient of which no rank is known to hold some part
        self.idle_copies: dict[str, int] = {}

    def against(self, truths: Mapping[Key, torch.Tensor]) -> Iterator[Found]:
        has_own_step = self._ranks.headers[0].has_own_step
        largest = max(
            (size_of(comparable(t)) for k, t in truths.items() if k.role == "param_grad"), default=0
        )
        noise = _NOISE_UNITS * FORMATS[self._ranks.narrowest].unit / self._tolerance
        for key, tensor in truths.items():
            if key.role == "param_grad":
                yield from self._gradient(
                    key, comparable(tensor), min(noise, thresholds.LEAST_SIZE) * largest
                )
            elif key.role == "buffer":
                yield from self._buffer(key, comparable(tensor))
            elif key.role in ("output", "text", "loss") and not has_own_step:
                yield self._output(key, comparable(tensor))

    def extra_gradients(self, truths: Mapping[Key, torch.Tensor]) -> Iterator[str]:
        """The weights that get a gradient on the ranks alone."""
        for name, held in self._ranks.held.items():
            is_ours = Key(STEP, 0, "param_grad", name) in truths
            theirs = [each for each in held if not is_ours and self._ranks.has(each, _GRADIENT)]
            if not all(map(is_all_zero, self._ranks.parts(theirs, _GRADIENT)[1].values())):
                yield name

    def _gradient(self, key: Key, truth: torch.Tensor, least_size: float) -> Iterator[Found]:
        held = self._ranks.held.get(key.name, [])
        idle = [each for each in held if self._ranks.is_idle(each) and not self._ranks.has(each, _GRADIENT)]
        active = [each for each in held if each not in idle]
        if not _covers(active, truth):
            self.unplaced.append(key.name)
        elif active:
            if idle and bool(truth.any()):
                self.idle_copies[key.name] = idle[0].rank
            yield self._found(key, truth, *self._ranks.parts(active, _GRADIENT), least_size)

    def _buffer(self, key: Key, truth: torch.Tensor) -> Iterator[Found]:
        template = key._replace(name=ANY_NAME)
        held = [each for each in self._ranks.held.get(key.name, []) if self._ranks.has(each, template)]
        if held and _covers(held, truth):
            yield self._found(key, truth, *self._ranks.parts(held, template))

    def _found(
        self, key: Key, truth: torch.Tensor, layout: Layout, pieces: Pieces, least: float = 0
    ) -> Found:
        return Found(
            key, truth, fit_of(layout, pieces, truth, least) if layout.suits(pieces, truth) else None, pieces
        )

    def _output(self, key: Key, truth: torch.Tensor) -> Found:
        """Its caller gets each rank's as it is, so it may be a shard, and no summand."""
        pieces = self._ranks.pieces(key, next(iter(self._ranks.choices_for(key)), ()))
        fit = LayoutSearch(self._tolerance).best_fit(truth, pieces, may_add=False)
        return Found(key, truth, fit, pieces)


def _covers(held: list[Held], truth: torch.Tensor) -> bool:
    """Whether the parts hold every element that is not zero."""
    left = (truth != 0).contiguous()
    for _, holding in held:
        if torch.Size(holding.shape).numel() == left.numel():
            left.view(holding.shape)[subscript_of(from_json(holding.box))] = False
    return not bool(left.any())
