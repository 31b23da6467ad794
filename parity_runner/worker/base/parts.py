"""The parts of a tensor: its channels, rows and tokens, each of which is held against its own size."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
import torch

from ..protocol import thresholds
from ..protocol.measurements import Place

CPU_CHUNK = 1 << 18  # elements: its few float64 buffers stay in the cache


def index_of(place: Place) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in place)


def part_of(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    return tensor[index_of(place)]


def has_part(tensor: torch.Tensor, place: Place) -> bool:
    return tensor.dim() == len(place) and all(i is None or i < size for i, size in zip(place, tensor.shape))


def in_chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Tensors of one shape, flat and a little at a time, so that no temporary is as large as they are."""
    return zip(*(each.reshape(-1).split(_chunk_on(tensors[0].device)) for each in tensors))


def _chunk_on(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else 1 << 26


class Parts:
    """The slices at each index of one dimension, of the first two together, and of the others together.

    For [batch, tokens, features] that gives each sample, token and feature, and each token of each sample.
    All their sums follow from the sums of the rows and the columns of one matrix.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape, self._count = tuple(shape), int(np.prod(shape))
        dims = [dim for dim, size in enumerate(shape) if size > 1]
        split = 2 if len(dims) > 2 else 1
        self._of_rows, self._of_columns = dims[:split], dims[split:]
        self.columns = self._number(self._of_columns)
        groups = dict.fromkeys([*((dim,) for dim in dims), tuple(self._of_rows), tuple(self._of_columns)])
        self._groups = [
            group for group in groups if group and self._count >= thresholds.MANY * self._number(group)
        ]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def _number(self, dims: Sequence[int]) -> int:
        return int(np.prod([self._shape[dim] for dim in dims]))

    def chunk(self, device: torch.device) -> int:
        """How many elements to take at a time, in whole rows."""
        most = _chunk_on(device)
        return max(most // self.columns, 1) * self.columns if self else most

    def means(self, chunks: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> np.ndarray:
        """The mean of each part, from the `sums` of each chunk."""
        rows = torch.cat([of_rows for of_rows, _ in chunks]).cpu().numpy()
        columns = torch.stack([of_columns for _, of_columns in chunks]).sum(0).cpu().numpy()
        means = []
        for group in self._groups:
            dims, sums = (self._of_rows, rows) if group[0] in self._of_rows else (self._of_columns, columns)
            others = tuple(axis for axis, dim in enumerate(dims) if dim not in group)
            total = sums.reshape([self._shape[dim] for dim in dims]).sum(others).reshape(-1)
            means.append(total * (len(total) / self._count))
        return np.concatenate(means)

    def sums(self, chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        matrix = chunk.view(-1, self.columns)
        return matrix.sum(1), matrix.sum(0)

    def sums_of_zeros(self, chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return chunk.new_zeros(len(chunk) // self.columns), chunk.new_zeros(self.columns)

    def rms(self, values: torch.Tensor) -> np.ndarray:
        """The root mean square of each part."""
        chunks = values.reshape(-1).split(self.chunk(values.device))
        squares = torch.empty_like(chunks[0])
        return np.sqrt(self.means([self.sums(torch.mul(c, c, out=squares[: len(c)])) for c in chunks]))

    @property
    def counts(self) -> np.ndarray:
        """How many elements each part has."""
        numbers = [self._number(group) for group in self._groups]
        return np.repeat([self._count // number for number in numbers], numbers)

    def place(self, position: int) -> Place:
        """Where the part lies that has this position among the means."""
        for group in self._groups:
            if position < self._number(group):
                indices = dict(zip(group, np.unravel_index(position, [self._shape[dim] for dim in group])))
                return [int(indices[dim]) if dim in indices else None for dim in range(len(self._shape))]
            position -= self._number(group)
        raise IndexError(position)


def relative_errors(errors: np.ndarray, sizes: np.ndarray, floor: float) -> np.ndarray:
    """Each part's error over its size. It is 0 for a part whose true values are zero, since it has none."""
    return np.where(sizes > thresholds.HAS_TRUE_VALUES * errors, errors / (sizes + floor), 0.0)
