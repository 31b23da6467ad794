"""Finding a tensor's layout from its values: where each rank's piece lies in it, and which pieces add up."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Iterator, Sequence

import numpy as np
import torch

from .boxes import is_regular
from .layout import Fit, Layout, PieceId, Pieces, fit_of
from .samples import Alike, Listed, Match, views_for

_MOST_REMEMBERED = 16  # lists of indices, for each pair of sizes
_UNRELATED = 0.5  # a piece that is further from a box than this says nothing of it
_SAME_FACTOR = 0.01


class LayoutSearch:
    """One pass's searches. Its tensors are mostly split alike, so what was found before is tried first."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self._latest: dict[object, Layout] = {}  # by the shapes of a tensor and of its pieces
        self._listed: Listed = defaultdict(list)
        self._factors: dict[float, None] = {}

    def best_fit(
        self, truth: torch.Tensor, pieces: Pieces, may_scale: bool = False, may_add: bool = True
    ) -> Fit | None:
        """The nearest layout, however far. None if the pieces' shapes allow none.

        With `may_scale` the pieces may be a multiple of the truth, as gradients may.
        """
        shapes = (truth.shape, may_scale, *((each, piece.shape) for each, piece in pieces.items()))
        best: Fit | None = None
        for layout in self._proposals(truth, pieces, may_scale, may_add, self._latest.get(shapes)):
            fit = fit_of(layout, pieces, truth)
            best = fit if best is None or fit.distance < best.distance else best
            if self.is_near(best):
                self._latest[shapes] = best.layout
                self.remember(best.layout)
                break
        return best

    def is_near(self, fit: Fit | None) -> bool:
        return fit is not None and fit.distance <= self.tolerance

    def remember(self, layout: Layout) -> None:
        self._factors[layout.factor] = None
        for group in layout.groups:
            for size, indices in zip(group.shape, group.box):
                known = self._listed[size, len(indices)]
                if not isinstance(indices, range) and indices not in known:
                    known[:] = [indices, *known][:_MOST_REMEMBERED]

    def _proposals(
        self, truth: torch.Tensor, pieces: Pieces, may_scale: bool, may_add: bool, latest: Layout | None
    ) -> Iterator[Layout]:
        if latest and latest.is_regular:  # a list of indices may hold for one tensor, and nearly for the next
            yield latest
        by_shape: dict[tuple[int, ...], dict[PieceId, torch.Tensor]] = defaultdict(dict)
        for each, piece in pieces.items():
            if piece.numel():
                by_shape[tuple(piece.shape)][each] = piece
        kinds = [
            Alike(truth, alike, view, may_scale, self.tolerance)
            for shape, alike in by_shape.items()
            for view in views_for(tuple(truth.shape), shape)
        ]
        claimed: Counter[object] = Counter()
        boxes = [kind.boxes(self._listed) for kind in kinds]
        singly = [match for kind, some in zip(kinds, boxes) for match in kind.singly(some, claimed)]
        if singly and all(is_regular(match.group.box) for match in singly):
            yield self._layout_of(singly)
        by_rows = [match for kind in kinds for match in kind.by_rows(self._listed)]
        nearest = _nearest_for_each_piece([*by_rows, *singly])
        if nearest:
            yield self._layout_of(nearest)
        sums = [match for kind, some in zip(kinds, boxes) if may_add for match in kind.summed(some)]
        if sums:
            yield self._layout_of(sums)

    def _layout_of(self, matches: Sequence[Match]) -> Layout:
        """A piece that fits nowhere is left out if its rank has others that do, as after a trial call."""
        near = [match for match in matches if match.distance <= self.tolerance]
        served = {member.rank for match in near for member in match.group.members}
        places = {match.group.place for match in near}
        far = [
            match
            for match in matches
            if match.distance > self.tolerance
            if match.group.members[0].rank not in served
            or (match.group.place not in places and match.distance < _UNRELATED)
        ]
        factors = [match.factor for match in near or far if match.factor]
        if factors and not any(match.distance < 1 for match in (*near, *far)):  # no factor explains these
            factors = [*self._factors][-1:]
        factor = self._snapped(factors[int(np.argsort(factors)[len(factors) // 2])]) if factors else 1.0
        return Layout(tuple(match.group for match in (*near, *far)), factor)

    def _snapped(self, factor: float) -> float:
        """A factor is a count, such as that of the ranks. The fitted one has the pieces' round-off too."""
        for known in reversed([1.0, *self._factors]):
            ratio = factor / known
            count = known * round(ratio) if abs(ratio) >= 1 else known / round(1 / ratio)
            if abs(factor / count - 1) <= min(self.tolerance, _SAME_FACTOR):
                return count
        return factor


def _nearest_for_each_piece(matches: Sequence[Match]) -> list[Match]:
    """The first wins, unless a later one is clearly nearer."""
    best: dict[object, Match] = {}
    for match in matches:
        earlier = best.setdefault(match.group.members, match)
        best[match.group.members] = match if match.distance < earlier.distance / 2 else earlier
    return list(best.values())
