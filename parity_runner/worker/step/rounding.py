"""Rounding values so that every side of a job can hold them."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

from ..base import compat
from ..base.tensors import (
    is_strided,
)
from ..protocol.formats import FORMATS, narrowest, nominal


def dtype_for(built: str, of_sides: Sequence[str]) -> str:
    return narrowest(*(nominal(dtype, [built]) for dtype in of_sides))


def rounded(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = tensor.detach().cpu().to(torch.float64 if dtype == "float64" else torch.float32)
    if dtype in ("float32", "float64") or not values.numel() or not is_strided(values):
        return values
    largest = FORMATS[dtype].largest
    if not -largest <= float(values.min()) <= float(values.max()) <= largest:
        # A mask of float32's lowest value should stay finite, as one made in this dtype would.
        values = torch.where(values.abs() < np.inf, values.clamp(-largest, largest), values)
    if dtype == "float16" or compat.RELEASE >= (1, 10):
        return values.to(getattr(torch, dtype))
    bits = values.contiguous().view(-1).numpy().view(np.uint32)  # this release cannot round to bfloat16
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return torch.from_numpy(nearest.view(np.float32)).view(values.shape)
