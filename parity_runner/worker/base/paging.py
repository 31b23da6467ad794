"""Float64 tensors that take memory only while ops use them, and otherwise rest in the trace.

Each is an ordinary tensor over a range of addresses of its own, so views and autograd's saved copies
follow it. Code that reads memory without an op, such as a C kernel, would find zeros. The system knows
which pages were touched, so that never goes unnoticed: see `Pager.keep_bypassed`.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from typing import Any, Callable, Optional, Sequence

import numpy as np
import torch

from . import compat
from .memory import libc
from .tensors import is_strided

IS_POSSIBLE = sys.platform == "linux" and compat.CAN_WATCH_OPS
_MOST_PRESENT_BYTES = 1 << 28  # enough for the layers of a loop to stay
_MARGIN = 1 << 21  # on each side, so that no huge page is shared with other memory
_CHUNK = 1 << 17  # elements

Stored = Optional[Callable[[], torch.Tensor]]  # reads the values; None if nothing should ask for them again


class _Region:
    def __init__(self, shape: Sequence[int]) -> None:
        self.size = 8 * int(np.prod(shape))
        self._memory = mmap.mmap(-1, self.size + 2 * _MARGIN, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError, AttributeError):  # a system may lack huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._array = np.frombuffer(self._memory, np.float64, self.size // 8, _MARGIN).reshape(shape)
        self.address = self._array.ctypes.data
        self.stored: Stored = None
        self.is_away, self.must_stay = True, False

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self._array)

    def bring_in(self) -> None:
        if self.stored:
            self.tensor().copy_(self.stored())
        self.is_away = False

    def send_away(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)
        self.is_away = True

    def note_bypass(self) -> None:
        if self.is_away and not self.must_stay:
            pages = np.zeros(-(-self.size // mmap.PAGESIZE), np.uint8)
            span = ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)
            self.must_stay = bool(libc().mincore(*span, ctypes.c_void_p(pages.ctypes.data)) or pages.any())


class Pager:
    """An op handler that fills each paged tensor just before an op needs it, and empties older ones."""

    def __init__(self) -> None:
        self._by_name: dict[Any, _Region] = {}
        self._by_address: dict[int, _Region] = {}
        self._present: dict[_Region, None] = {}  # the least recently used first
        self._known_to_stay = 0

    @property
    def is_in_use(self) -> bool:
        return bool(self._by_name)

    def active(self) -> Any:
        """A context in which ops may use the paged tensors."""
        return compat.handling_ops([self] if self.is_in_use else [])

    def paged(self, name: Any, shape: Sequence[int], stored: Stored) -> torch.Tensor | None:
        """A paged tensor, which replaces any earlier one of that name. None if that one must stay."""
        if name not in self._by_name:
            region = self._by_name[name] = _Region(shape)
            self._by_address[region.address] = region
        region = self._by_name[name]
        region.note_bypass()
        if region.must_stay:
            return None
        self._present.pop(region, None)
        region.stored = stored
        region.send_away()
        return region.tensor()

    def is_paged(self, tensor: torch.Tensor) -> bool:
        return self._region_of(tensor) is not None

    def is_away(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is paged out. Its values are then the stored ones."""
        region = self._region_of(tensor)
        return region is not None and region.is_away

    def keep_bypassed(self) -> bool:
        """Stop paging each tensor that was read while paged out. True if the work must be redone."""
        for region in self._by_name.values():
            region.note_bypass()
        staying = [region for region in self._by_name.values() if region.must_stay]
        for region in (region for region in staying if region.is_away):
            region.bring_in()
        has_grown, self._known_to_stay = len(staying) > self._known_to_stay, len(staying)
        return has_grown

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if not compat.op_is_always_a_view(op):
            given = (each for value in (*args, *kwargs.values()) for each in compat.op_results(value))
            regions = [self._region_of(each) for each in given if isinstance(each, torch.Tensor)]
            needed = [region for region in regions if region and region.stored]
            if needed:
                self._make_present(needed)
        return proceed(op, args, kwargs)

    def _region_of(self, tensor: torch.Tensor) -> _Region | None:
        if not self._by_name or tensor.dtype != torch.float64 or not is_strided(tensor):
            return None
        return self._by_address.get(compat.storage_address(tensor))

    def _make_present(self, needed: list[_Region]) -> None:
        for region in needed:
            self._present.pop(region, None)
        while self._present and sum(each.size for each in (*self._present, *needed)) > _MOST_PRESENT_BYTES:
            oldest = next(iter(self._present))
            del self._present[oldest]
            if oldest.stored and not oldest.must_stay and widens_to(oldest.stored(), oldest.tensor()):
                oldest.send_away()  # one that was changed stays until it is used again
        for region in needed:
            region.note_bypass()
            if region.is_away:
                region.bring_in()
            self._present[region] = None


def widens_to(stored: torch.Tensor, wide: torch.Tensor) -> bool:
    """Whether these are the stored values in float64, bit for bit."""
    if stored.shape != wide.shape:
        return False
    parts = zip(*(side.detach().reshape(-1).split(_CHUNK) for side in (stored, wide)))
    return all(np.array_equal(*(side.double().numpy().view(np.int64) for side in pair)) for pair in parts)
