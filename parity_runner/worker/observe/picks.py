"""Ops with several right answers, such as `argmax` on a tie. The reference takes the candidate's if valid."""

from __future__ import annotations

from typing import Any, Callable, Optional

import torch

from ..base import compat
from ..base.tensors import overwrite

# Tells the listener of this side's choice, and returns the other side's if that differs.
Sharer = Callable[[torch.Tensor], Optional[torch.Tensor]]

_POOLED_DIMS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# These return the positions of the elements that they chose.
OF_ELEMENTS = {"topk", "sort", "kthvalue", "max", "min", "argmax", "argmin", "median", "mode", *_POOLED_DIMS}


def share_elements(share: Sharer, op: Any, args: Any, kwargs: Any, result: Any) -> None:
    results = result if isinstance(result, tuple) else (result,)
    indices, operand = results[-1], args[0]
    other = None if indices.is_floating_point() or not operand.dim() else share(indices)
    if other is None:
        return
    family, named = compat.op_family(op), compat.op_arguments(op, args, kwargs)
    if named.get("stable"):
        return
    if family in _POOLED_DIMS:
        dim = operand.dim() - _POOLED_DIMS[family]
        operand = operand.flatten(dim)
    else:
        dim = named.get("dim", None if family.startswith("arg") else -1)
        operand, dim = (operand.flatten(), 0) if dim is None else (operand, dim % operand.dim())
    if not bool(((other >= 0) & (other < operand.size(dim))).all()):
        return
    shape = (*operand.shape[:dim], -1, *operand.shape[dim + 1 :])
    if family in ("sort", "topk") and _repeats_a_place(other.reshape(shape), dim):
        return
    ours, theirs = (operand.gather(dim, choice.reshape(shape)) for choice in (indices, other))
    unordered = family == "topk" and not named.get("sorted", True)
    if torch.equal(*((side.sort(dim)[0] if unordered else side) for side in (ours, theirs))):
        overwrite(indices, other)
        if unordered:
            overwrite(results[0], theirs)


def _repeats_a_place(places: torch.Tensor, dim: int) -> bool:
    in_order = places.sort(dim)[0].transpose(0, dim)
    return bool((in_order[1:] == in_order[:-1]).any())
