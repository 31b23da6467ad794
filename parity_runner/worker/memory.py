"""Making room for the other side."""

from __future__ import annotations

import contextlib
import ctypes

import torch


def give_back(device: torch.device) -> None:
    """Allocators keep what a pass has freed, and the next pass is in another process."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
