"""Arrays as matrices, and links between the rows of two of them.

Every view is one of these. [batch, tokens, features] and [batch, heads, tokens, size] have the same rows, if
a row is all the features of one token. A fused projection has the rows of its parts, if a row is one feature
of all tokens. A padded batch has the rows of its samples, and a permutation has them in another order.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Callable, Iterable, NamedTuple, Sequence, Tuple

import numpy as np

Shape = Tuple[int, ...]
SAMPLED = 64  # values of a row that stand for it
MOST_AXES = 6  # with more, an array is only taken whole

# How their values lie, compared with ours, from the plainest view to the freest.
VIEWS = ("same", "reshaped", "transposed", "padded", "slice", "part", "permuted")


class Arrays(NamedTuple):
    """One side's arrays, which are read only when they are needed."""

    shapes: Sequence[Shape]
    read: Callable[[int], np.ndarray]
    valid: Callable[[int], np.ndarray | None] = lambda number: None  # false at a batch's padding


def size_of(shape: Iterable[int]) -> int:
    return functools.reduce(operator.mul, shape, 1)


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(maxsize=4096)
def _extent(shape: Shape, axes: Shape) -> int:
    return size_of(shape[axis] for axis in axes)


class Form(NamedTuple):
    """One way to read an array as a matrix."""

    shape: Shape  # with no dimension of size 1
    across: Shape  # the axes that number the rows
    along: Shape  # the axes that lie within a row

    @property
    def rows(self) -> int:
        return _extent(self.shape, self.across)

    @property
    def width(self) -> int:
        return _extent(self.shape, self.along)

    def matrix(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.shape).transpose(self.across + self.along).reshape(self.rows, self.width)

    def array(self, matrix: np.ndarray, shape: Shape) -> np.ndarray:
        """The inverse of `matrix`."""
        order = self.across + self.along
        moved = matrix.reshape([self.shape[axis] for axis in order])
        return moved.transpose(np.argsort(order).tolist()).reshape(shape)

    def sample(self, array: np.ndarray) -> np.ndarray:
        """Some columns of the matrix. They are the same ones in all forms of this width."""
        starts, steps = _sampled_places(self)
        return array.reshape(-1)[starts + steps]

    def lies_like(self, other: Form) -> bool:
        """Whether the two forms read memory in the same order."""
        return all(map(np.array_equal, _sampled_places(self), _sampled_places(other)))

    def with_rows_transposed(self) -> Iterable[Form]:
        orders = itertools.permutations(self.across) if len(self.across) <= 3 else [self.across]
        return [self._replace(across=order) for order in orders]


@functools.lru_cache(maxsize=1024)
def _sampled_places(form: Form) -> tuple[np.ndarray, np.ndarray]:
    def offsets(axes: Shape, indices: np.ndarray) -> np.ndarray:
        places = np.unravel_index(indices, [form.shape[axis] for axis in axes]) if axes else ()
        strides = [size_of(form.shape[axis + 1 :]) for axis in axes]
        return sum((place * stride for place, stride in zip(places, strides)), np.zeros_like(indices))

    width = form.width
    columns = np.arange(width) if width <= SAMPLED else np.random.RandomState(0).randint(0, width, SAMPLED)
    return offsets(form.across, np.arange(form.rows))[:, None], offsets(form.along, columns)[None]


@functools.lru_cache(maxsize=1024)
def whole(shape: Shape) -> Form:
    """The array as one row."""
    shape = squeezed(shape)
    return Form(shape, (), tuple(range(len(shape))))


@functools.lru_cache(maxsize=1024)
def forms_of(shape: Shape) -> tuple[Form, ...]:
    """Every form, those with the most axes in a row first."""
    shape = squeezed(shape)
    axes = range(len(shape))
    if len(shape) > MOST_AXES:
        return (whole(shape),)
    rows = (along for count in range(len(shape), -1, -1) for along in itertools.combinations(axes, count))
    return tuple(Form(shape, tuple(axis for axis in axes if axis not in along), along) for along in rows)


@dataclass
class Rows:
    """Some rows of one array."""

    number: int  # of the array, on its side
    form: Form
    chosen: np.ndarray | None = None  # None for all, in order

    @property
    def are_all(self) -> bool:
        chosen, rows = self.chosen, self.form.rows
        return chosen is None or (len(chosen) >= rows and len(np.unique(chosen)) == rows)

    def of(self, array: np.ndarray) -> np.ndarray:
        matrix = self.form.matrix(array)
        return matrix if self.chosen is None else matrix[self.chosen]

    def filled(self, array: np.ndarray, values: np.ndarray | bool) -> np.ndarray:
        """A copy of the array, with these rows replaced."""
        matrix = self.form.matrix(array).copy()
        matrix[slice(None) if self.chosen is None else self.chosen] = values
        return self.form.array(matrix, array.shape)


@dataclass
class Link:
    """Rows of one of our arrays, and the rows of one of theirs that hold the same values."""

    ours: Rows
    theirs: Rows
    view: str
    distance: float = 0.0


def as_ours(links: Sequence[Link], read: Callable[[int], np.ndarray], rest: np.ndarray) -> np.ndarray:
    """Their values in our layout. `rest` fills what no link covers. The first link has the last word."""
    for link in reversed(links):
        rest = link.ours.filled(rest, link.theirs.of(read(link.theirs.number)))
    return rest


def covered(parts: Iterable[Rows], shape: Shape) -> np.ndarray:
    return functools.reduce(lambda mask, rows: rows.filled(mask, True), parts, np.zeros(shape, bool))
