"""The view through which one of their arrays comes nearest to one of ours."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Sequence

import numpy as np

from ..protocol import thresholds as t
from .forms import VIEWS, Arrays, Form, Link, Rows, forms_of, squeezed, whole

_PROBES = 16  # rows whose neighbours show where a stretch of rows lies
_BLOCK = 1024


def distance(ours: np.ndarray, theirs: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Relative to the spread of our values, since unrelated tensors can have the same large mean."""
    if valid is not None:
        ours, theirs = ours[valid], theirs[valid]
    ours = ours.reshape(-1).astype(np.float64, copy=False)
    error = theirs.reshape(-1) - ours
    energy = float(error @ error)
    if not energy:
        return 0.0 if len(ours) else math.inf
    centred = ours - float(ours.sum()) / len(ours)
    return math.sqrt(energy / (float(centred @ centred) or float(ours @ ours) or energy))


def _nearest(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    centre = among.mean(0, dtype=np.float64)
    rows, among = rows - centre, among - centre
    lengths = (among * among).sum(1) / 2
    blocks = (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))
    return np.concatenate([(block @ among.T - lengths).argmax(1) for block in blocks])


def _one_each(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """As `_nearest`, but where several rows want one, the further take a free one that is about as near."""
    places = _nearest(rows, among)
    apart = np.linalg.norm(rows - among[places], axis=1)
    order = np.argsort(apart)
    losers = np.delete(order, np.unique(places[order], return_index=True)[1])
    free = np.setdiff1d(np.arange(len(among)), places)
    if len(losers) and len(free):
        second = free[_nearest(rows[losers], among[free])]
        is_near = np.linalg.norm(rows[losers] - among[second], axis=1) <= t.SPOILT * apart[losers]
        places[losers[is_near]] = second[is_near]
    return places


def _centred(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1, keepdims=True)


class Fitting:
    """The links that are worth trying between two arrays. Each is first weighed on a sample of its rows."""

    def __init__(self, ours: Arrays, first: int, theirs: Arrays, second: int) -> None:
        self._numbers, self._shapes = (first, second), (ours.shapes[first], theirs.shapes[second])
        self._ours, self._theirs, self._valid = ours.read(first), theirs.read(second), ours.valid(first)

    def best(self, forms: Sequence[tuple[Form, Form]], may_permute: bool = True) -> Link | None:
        if all(not (ours.across or theirs.across) for ours, theirs in forms) and forms:
            return self.as_it_lies()
        best = None
        for link in (self._weighed(link) for pair in forms for link in self._regular(*pair)):
            best = link if best is None or rank(link) < rank(best) else best
            if best.distance <= t.SAME_DISTANCE:  # no other view could come nearer
                break
        if may_permute and (best is None or best.distance > t.SAME_DISTANCE):
            freer = (self._permuted(*pair) for pair in forms)
            free = min(map(self._weighed, filter(None, freer)), key=rank, default=None)
            if free and (best is None or free.distance * t.BETTER_FIT < best.distance):
                best = free if self._detail_apart(free) < _by_chance(free) else best
        return best and self.measured(best)

    def plainest(self) -> Link | None:
        """For an output: any layout will do, but not another order of its classes, tokens or samples."""
        ours, theirs = self._shapes
        if squeezed(ours) == squeezed(theirs):
            return self.as_it_lies()
        forms = [(a, b) for a in forms_of(ours) for b in forms_of(theirs) if a.width == b.width]
        return self.best([pair for pair in forms if pair[0].along or len(squeezed(ours)) < 2], False)

    def as_it_lies(self) -> Link:
        ours, theirs = map(whole, self._shapes)
        return self.measured(self._link(ours, theirs, None, None, self._unmoved))

    def measured(self, link: Link) -> Link:
        valid = None if self._valid is None else link.ours.of(self._valid)
        ours, theirs = link.ours.of(self._ours), link.theirs.of(self._theirs)
        link.distance = distance(ours, theirs, valid)
        if link.distance > t.ALIKE:  # a wrong factor may put it anywhere, and vetting shows whether it is one
            factor = float((ours * theirs).sum()) / (float((theirs * theirs).sum()) or math.inf)
            is_scaled = factor > 0 and distance(ours, theirs * factor, valid) < t.MAY_HIDE_A_BREAK
            link.distance = t.ALIKE if is_scaled else link.distance
        return link

    def _detail_apart(self, link: Link) -> float:
        """The distance without each row's and column's mean. Any rows can be sorted to make those alike."""
        ours, theirs = link.ours.of(self._ours), link.theirs.of(self._theirs)
        if self._valid is not None:
            valid = link.ours.of(self._valid)
            kept = np.ix_(valid.any(1), valid[valid.any(1)].all(0))
            ours, theirs = ours[kept], theirs[kept]
        return distance(_centred(ours), _centred(theirs)) if ours.size else math.inf

    @property
    def _unmoved(self) -> str:
        return "same" if self._shapes[0] == self._shapes[1] else "reshaped"

    def _link(
        self, ours: Form, theirs: Form, our_rows: np.ndarray | None, their_rows: np.ndarray | None, view: str
    ) -> Link:
        return Link(Rows(self._numbers[0], ours, our_rows), Rows(self._numbers[1], theirs, their_rows), view)

    def _weighed(self, link: Link) -> Link:
        def sample(rows: Rows, array: np.ndarray) -> np.ndarray:
            found = rows.form.sample(array)
            return found if rows.chosen is None else found[rows.chosen]

        valid = None if self._valid is None else sample(link.ours, self._valid)
        link.distance = distance(sample(link.ours, self._ours), sample(link.theirs, self._theirs), valid)
        return link

    def _regular(self, ours: Form, theirs: Form) -> Iterator[Link]:
        """The links that keep the order along each axis."""
        if ours.rows == theirs.rows:
            for own, other in _transpositions(ours, theirs):
                yield self._link(
                    own, other, None, None, self._unmoved if own.lies_like(other) else "transposed"
                )
            return
        live, own_rows, other_rows = self._samples(ours, theirs)
        if len(live) == theirs.rows:  # their samples are packed, with no padding between them
            yield self._link(ours, theirs, live, None, "part")
        if not len(live):
            return
        if ours.rows < theirs.rows:
            for start in _starts(own_rows, live, other_rows, np.arange(theirs.rows), theirs.rows - ours.rows):
                yield self._link(
                    ours, theirs, None, start + np.arange(ours.rows), "slice" if start else "padded"
                )
        else:
            for start in _starts(other_rows, np.arange(theirs.rows), own_rows, live, ours.rows - theirs.rows):
                yield self._link(ours, theirs, start + np.arange(theirs.rows), None, "part")

    def _permuted(self, ours: Form, theirs: Form) -> Link | None:
        """Each row of the smaller array with the nearest of the larger."""
        live, own_rows, other_rows = self._samples(ours, theirs)
        if min(len(live), theirs.rows) < 2:
            return None
        if len(live) <= theirs.rows:
            return self._link(ours, theirs, live, _one_each(own_rows, other_rows), "permuted")
        return self._link(ours, theirs, live[_one_each(other_rows, own_rows)], None, "permuted")

    def _samples(self, ours: Form, theirs: Form) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers of our rows that are no padding, and a sample of those and of their rows."""
        own, other = ours.sample(self._ours), theirs.sample(self._theirs)
        if self._valid is None:
            return np.arange(ours.rows), own, other
        valid = ours.sample(self._valid)
        live = np.flatnonzero(valid.any(1))
        columns = valid[live].all(0)
        return live, own[live][:, columns], other[:, columns]


def rank(link: Link) -> tuple[float, int]:
    """The nearer comes first, and the plainer of two that differ only by the order of their sums."""
    return float(f"{link.distance:.4g}"), VIEWS.index(link.view)


def _transpositions(ours: Form, theirs: Form) -> Iterable[tuple[Form, Form]]:
    own, other = ours.with_rows_transposed(), theirs.with_rows_transposed()
    return dict.fromkeys([*((ours, each) for each in other), *((each, theirs) for each in own)])


def _starts(
    rows: np.ndarray, numbers: np.ndarray, among: np.ndarray, places: np.ndarray, last: int
) -> list[int]:
    """Where the rows with these `numbers` may begin as a stretch of those with the numbers `places`."""
    step = max(1, len(rows) // _PROBES)
    starts = places[_nearest(rows[::step], among)] - numbers[::step]
    values, counts = np.unique(starts[(starts >= 0) & (starts <= last)], return_counts=True)
    return list(dict.fromkeys([0, *values[np.argsort(-counts)[:2]].tolist()]))


def _by_chance(link: Link) -> float:
    """Among many short rows, any row has a near neighbour."""
    rows = max(link.ours.form.rows, link.theirs.form.rows)
    return t.BELOW_CHANCE * float(rows ** (-1 / link.ours.form.width))
