"""Reading the tensors inside `torch.func` transforms, which only wrap plain ones."""

from __future__ import annotations

import torch

from . import compat


def plain_tensors(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The plain tensors behind one, by name: under `vmap` the whole batch, under `jvp` also its tangents."""
    if not compat.is_in_func_transform():
        return [(name, tensor)]
    parts = [(name, tensor)]
    if compat.belongs_to_innermost_transform(tensor):
        tangent = compat.tangent_of(tensor)
        parts += [] if tangent is None else [(f"{name}.tangent{compat.transform_depth()}", tangent)]
    inner = [(label, compat.unwrapped_once(part)) for label, part in parts]
    with compat.outside_innermost_transform():
        return [found for label, part in inner for found in plain_tensors(label, part)]
