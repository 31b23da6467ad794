"""Trying boxes for some pieces, on a sample of their values."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Dict, List, NamedTuple, Sequence, Tuple

import numpy as np
import torch

from .boxes import Box, Indices, tidied, usual_parts
from .layout import Group, Pieces, comparable, size_of

Listed = Dict[Tuple[int, int], List[Indices]]  # indices that follow no pattern, by a size and their count

_SAMPLED, _DRAWN = 256, 4096  # of those drawn, the sample takes the elements that are not zero first
_FEATURES = 32  # the values by which a row is recognised
_MOST_BOXES, _MOST_FRAMES = 256, 16
_MOST_COMPARISONS = 50_000_000  # of a piece's rows with the whole tensor's
_FEWEST_TO_SCALE = 4  # fewer values would fit some factor by chance
_TIE = 1e-12


class Match(NamedTuple):
    group: Group
    distance: float
    factor: float  # 0 if the values show none


def views_for(
    whole: tuple[int, ...], piece: tuple[int, ...]
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Shapes for a tensor and a piece of it, in which the piece is a box. Either may have merged its rows."""
    if len(whole) == len(piece) and all(part <= size for size, part in zip(whole, piece)):
        return [(whole, piece)]
    if np.prod(whole) == np.prod(piece):
        return [(whole, whole)]
    rows, own_rows = ((int(np.prod(shape[:-1])), *shape[-1:]) for shape in (whole, piece))
    is_inside = (
        len(whole) != len(piece) and len(rows) == len(own_rows) and all(map(int.__le__, own_rows, rows))
    )
    return [(rows, own_rows)] if is_inside else []


class Alike:
    """The pieces of one shape, and the same sample of each."""

    def __init__(
        self,
        truth: torch.Tensor,
        pieces: Pieces,
        view: tuple[tuple[int, ...], tuple[int, ...]],
        may_scale: bool,
        tolerance: float,
    ) -> None:
        self.shape, self.sizes = view
        self._truth, self._size = truth.reshape(self.shape).numpy(), size_of(truth) or 1.0
        self._ids, self._tolerance = list(pieces), tolerance
        self._pieces = [piece.reshape(self.sizes) for piece in pieces.values()]
        count = self._pieces[0].numel()
        self._fits_factors = may_scale and count >= _FEWEST_TO_SCALE
        drawn = np.arange(count) if count <= _DRAWN else np.random.RandomState(0).randint(count, size=_DRAWN)
        drawn = np.random.RandomState(0).permutation(drawn)
        values = np.stack([comparable(piece.reshape(-1)[drawn]).numpy() for piece in self._pieces])
        kept = np.argsort(~values.any(0), kind="stable")[:_SAMPLED]
        self._samples = values[:, kept]
        self._at = np.unravel_index(drawn[kept], self.sizes) if self.sizes else ()

    def _parts(self, listed: Listed) -> list[list[Indices]]:
        return [[*listed[sizes], *usual_parts(*sizes)] for sizes in zip(self.shape, self.sizes)]

    def boxes(self, listed: Listed) -> list[Box]:
        return list(itertools.islice(itertools.product(*self._parts(listed)), _MOST_BOXES))

    def _truth_in(self, box: Box) -> np.ndarray:
        places = tuple(
            indices.start + indices.step * at if isinstance(indices, range) else np.asarray(indices)[at]
            for indices, at in zip(box, self._at)
        )
        return np.atleast_1d(self._truth[places])

    def _match(self, members: Sequence[int], box: Box) -> Match:
        values, truth = self._samples[list(members)].sum(0), self._truth_in(box)
        energy, factor = float(truth @ truth), 1.0
        if self._fits_factors:
            factor = float(values @ truth) / energy if energy else 0.0
        error = values / factor - truth if factor else values - truth
        size = max(self._size, float(np.sqrt(energy / len(truth))))
        group = Group(self.shape, box, tuple(self._ids[member] for member in members))
        return Match(group, float(np.sqrt(np.mean(error**2))) / size, factor)

    def singly(self, boxes: Sequence[Box], claimed: Counter[object]) -> list[Match]:
        """The best box for each piece. Among equals, as in a constant, it takes one that no other has."""
        found = []
        for member in range(len(self._ids)):
            matches = [self._match([member], box) for box in boxes]
            least = min(match.distance for match in matches)
            equals = [match for match in matches if match.distance <= least * (1 + 1e-6) + _TIE]
            found.append(min(equals, key=lambda match: claimed[match.group.place]))
            claimed[found[-1].group.place] += found[-1].distance <= self._tolerance
        return found

    def summed(self, boxes: Sequence[Box]) -> list[Match]:
        """For each box, the pieces that add up to it, by least squares. Copies of a piece count once."""
        distinct = sorted(np.unique(self._samples, axis=0, return_index=True)[1])
        if len(distinct) < 2:
            return []
        matches, solver = [], np.linalg.pinv(self._samples[distinct].T)
        for box in boxes:
            weights = solver @ self._truth_in(box)
            members = [member for member, weight in zip(distinct, weights) if weight > weights.max() / 2]
            is_solvable = len(distinct) < self._samples.shape[1] and members
            matches.append(self._match(members if is_solvable else distinct, box))
        near = [match for match in matches if match.distance <= self._tolerance]
        if near and self._serve_every_rank(near):
            return near
        return [self._match(distinct, boxes[0])] if len(boxes) == 1 else []

    def _serve_every_rank(self, sums: Sequence[Match]) -> bool:
        """A rank with no term in any sum must have zeros or a copy of one, or its wrong piece would hide."""
        terms = [self._samples[self._ids.index(each)] for match in sums for each in match.group.members]
        served = {
            each.rank
            for each, sample in zip(self._ids, self._samples)
            if not sample.any() or any(np.array_equal(sample, term) for term in terms)
        }
        return served == {each.rank for each in self._ids}

    def by_rows(self, listed: Listed) -> list[Match]:
        """Boxes whose indices along one dimension follow no pattern, as a zigzag's or an expert's do."""
        found, parts = [], self._parts(listed)
        for dim, (size, count) in enumerate(zip(self.shape, self.sizes)):
            if count == size or count * size > _MOST_COMPARISONS:
                continue
            others = [[range(size)] if each == dim else part for each, part in enumerate(parts)]
            frames = list(itertools.islice(itertools.product(*others), _MOST_FRAMES))
            taken = {frame: np.zeros(size) for frame in frames}
            for member in range(len(self._ids)):
                boxes = {self._rows_of(member, dim, frame, taken[frame]): frame for frame in frames}
                best = min((self._match([member], box) for box in boxes), key=lambda match: match.distance)
                if best.distance <= self._tolerance:
                    taken[boxes[best.group.box]][list(best.group.box[dim])] += 1
                    found.append(best)
        return found

    def _rows_of(self, member: int, dim: int, frame: Box, taken: np.ndarray) -> Box:
        """The frame, with the nearest of the truth's rows for each of the piece's."""
        at = [each[:_FEATURES] for each in self._at]
        own_rows, true_rows = (np.arange(sizes[dim])[:, None] for sizes in (self.sizes, self.shape))
        own = comparable(
            self._pieces[member][tuple(own_rows if d == dim else each[None] for d, each in enumerate(at))]
        ).numpy()
        places = (true_rows if d == dim else np.asarray(frame[d])[each][None] for d, each in enumerate(at))
        true = self._truth[tuple(places)]
        if self._fits_factors:
            own, true = (
                rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300) for rows in (own, true)
            )
        costs = torch.cdist(torch.from_numpy(own), torch.from_numpy(true)).numpy()
        # Equal rows, as of a repeated token, go to places that are still free.
        step, used, chosen = 1e-7 * (float(np.abs(true).max()) or 1.0), taken.copy(), []
        for row in costs:
            chosen.append(int((row + step * used).argmin()))
            used[chosen[-1]] += 1
        return (*frame[:dim], tidied(chosen), *frame[dim + 1 :])
