"""Tensors that need not be stored, since their very bits follow from ones that are.

A fifth of resnet50's trace is copies, ReLUs and their gradients. The values are read as signed
integers, so that one rule serves every float dtype, and gives the same bits in every release.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Callable, Iterator, Sequence

import numpy as np

RULES: dict[str, Callable[..., np.ndarray]] = {
    "copy": lambda bits: bits,
    "relu": lambda bits: np.maximum(bits, 0),
    "gated": lambda bits, gate: bits * (gate > 0),  # the gradient of a ReLU's input
}
_RECENT = 4  # tensors to look back
_SAMPLED, _CHUNK = 64, 1 << 16  # values


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"i{array.itemsize}")


class Shorthand:
    """Finds a rule for a new tensor. It knows stored ones by their offsets, and keeps a sample of each."""

    def __init__(self, read: Callable[[int, np.dtype, int], np.ndarray]) -> None:
        """`read(offset, dtype, count)` gives stored values."""
        self._read = read
        self._samples: dict[int, tuple[int, np.ndarray]] = {}  # with the tensor's size
        self._recent: deque[int] = deque(maxlen=_RECENT)

    def for_tensor(self, array: np.ndarray, offset: int, gate: int | None) -> list[Any] | None:
        """A rule's name and its operands' offsets. If None, the tensor is taken to be stored at `offset`.

        `gate` is the offset of the tensor that it is the gradient of.
        """
        bits = bits_of(array)
        sample = bits[:: len(bits) // _SAMPLED | 1].copy()
        for name, *offsets in self._possible(len(bits), sample.dtype, gate):
            is_like = np.array_equal(RULES[name](*(self._samples[each][1] for each in offsets)), sample)
            if is_like and self._gives(name, offsets, bits):
                return [name, *offsets]
        self._samples[offset] = len(bits), sample
        self._recent.append(offset)
        return None

    def _possible(self, size: int, dtype: np.dtype, gate: int | None) -> Iterator[list[Any]]:
        def fits(offset: int | None) -> bool:
            known = None if offset is None else self._samples.get(offset)
            return known is not None and (known[0], known[1].dtype) == (size, dtype)

        for offset in filter(fits, reversed(self._recent)):
            yield from (["copy", offset], ["relu", offset])
            if fits(gate):
                yield ["gated", offset, gate]

    def _gives(self, name: str, offsets: Sequence[int], bits: np.ndarray) -> bool:
        operands = [self._read(offset, bits.dtype, len(bits)) for offset in offsets]
        spans = (slice(start, start + _CHUNK) for start in range(0, len(bits), _CHUNK))
        return all(
            np.array_equal(RULES[name](*(each[span] for each in operands)), bits[span]) for span in spans
        )
