"""Trading page faults for memory. A worker starts with a heap that keeps all its pages."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap

import torch

from . import devices

# Beyond a trace of this size, memory is the scarcer thing.
_LARGE_TRACE_BYTES = 4e9
LARGE_GROWTH_BYTES = 5e8
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4


@functools.lru_cache(maxsize=None)
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def held_bytes() -> int:
    """This process's memory, without mapped files. 0 where the system does not tell."""
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        resident, of_files = map(int, file.read().split()[1:3])
        return (resident - of_files) * mmap.PAGESIZE
    return 0


def give_back(device: torch.device) -> None:
    """Allocators keep what a pass has freed, and the next pass is in another process."""
    devices.of(device).free_memory()
    with contextlib.suppress(AttributeError):  # only glibc has it
        libc().malloc_trim(0)


def suit_allocator_to(trace_bytes: int) -> None:
    """For a large job, map big tensors apart. Gaps make a heap a third larger than its contents."""
    if trace_bytes > _LARGE_TRACE_BYTES:
        with contextlib.suppress(AttributeError):
            libc().mallopt(_M_MMAP_THRESHOLD, 1 << 24)
            libc().mallopt(_M_MMAP_MAX, 1 << 16)
