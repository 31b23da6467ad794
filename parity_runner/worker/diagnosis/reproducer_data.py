"""Arguments as Python source, and their tensors as a file: the raw material of a reproducer."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
import torch

from ..base.tensors import (
    as_numbers,
    dtype_name,
    extent_of,
    is_complex,
    is_strided,
    laid_out,
    offset_of,
    on_cpu,
)

_TORCH_OPTIONS = ("dtype", "layout", "memory_format")


class NotWritable(Exception):
    """An argument that no line of Python can rebuild."""


class ReproducerData:
    def __init__(self) -> None:
        self._arrays: dict[str, Any] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._arrays[name] = as_numbers(tensor).copy()

    def tensor(self, name: str, values: torch.Tensor, stride: Any, dtype: str, offset: int = 0) -> str:
        """Source for a tensor with these strides, over the flat memory that is stored for it."""
        placed = laid_out(on_cpu(values), stride, on_cpu(values).dtype, torch.device("cpu"), offset)
        start = placed.storage_offset()
        extent = start + extent_of(placed.shape, placed.stride())
        self.add(name, placed.as_strided((extent if placed.numel() else 0,), (1,), 0))
        return f"tensor({name!r}, torch.{dtype}, {tuple(placed.shape)}, {placed.stride()}, {start})"

    def source(self, value: Any) -> str:
        if isinstance(value, Written):
            return value.text
        if isinstance(value, torch.Tensor) and is_strided(value) and not is_complex(value):
            return self.tensor(
                f"argument{len(self._arrays)}", value, value.stride(), dtype_name(value), offset_of(value)
            )
        if isinstance(value, (list, tuple)):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items.rstrip()})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{label!r}: {self.source(item)}" for label, item in value.items()) + "}"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if (
            value is None
            or isinstance(value, (bool, int, float, str))
            or type(value).__name__ in _TORCH_OPTIONS
        ):
            return repr(value)
        raise NotWritable(type(value).__name__)

    def call(self, args: Any, kwargs: dict[str, Any]) -> list[str]:
        return [*map(self.source, args), *([f"**{self.source(kwargs)}"] if kwargs else [])]

    def save(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        np.savez(path, **self._arrays)


class Written:
    """An argument that is already Python source, and goes into the script as it is."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text
