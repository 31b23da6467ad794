"""Ops with several right answers, such as `argmax` on a tie. The reference takes the candidate's if valid."""

from __future__ import annotations

from typing import Any, Callable, Optional

import torch

from ..base import compat
from ..base.tensors import is_real, on_cpu, overwrite

# Tells the listener of this side's choice, and returns the other side's if that differs.
Sharer = Callable[[torch.Tensor], Optional[torch.Tensor]]

_POOLED_DIMS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# These return the positions of the elements that they chose.
OF_ELEMENTS = {"topk", "sort", "kthvalue", "max", "min", "argmax", "argmin", "median", *_POOLED_DIMS}
# Decompositions: the result whose columns are right with either sign, and the one whose rows follow them.
OF_SIGNS = {"_linalg_svd": (0, 2), "_linalg_eigh": (1, None), "linalg_qr": (0, 1)}


def share_elements(share: Sharer, op: Any, args: Any, kwargs: Any, result: Any) -> None:
    results = result if isinstance(result, tuple) else (result,)
    indices, operand = results[-1], args[0]
    other = None if indices.is_floating_point() or not operand.dim() else share(indices)
    if other is None:
        return
    family, named = compat.op_family(op), compat.op_arguments(op, args, kwargs)
    if family in _POOLED_DIMS:
        dim = operand.dim() - _POOLED_DIMS[family]
        operand = operand.flatten(dim)
    else:
        dim = named.get("dim", None if family.startswith("arg") else -1)
        operand, dim = (operand.flatten(), 0) if dim is None else (operand, dim % operand.dim())
    if not bool(((other >= 0) & (other < operand.size(dim))).all()):
        return
    shape = (*operand.shape[:dim], -1, *operand.shape[dim + 1 :])
    ours, theirs = (operand.gather(dim, choice.reshape(shape)) for choice in (indices, other))
    unordered = family == "topk" and not named.get("sorted", True)
    if torch.equal(*((side.sort(dim)[0] if unordered else side) for side in (ours, theirs))):
        overwrite(indices, other)
        if unordered:
            overwrite(results[0], theirs)


def share_signs(share: Sharer, family: str, results: Any) -> None:
    """Flip the columns of an SVD, `eigh` or QR to the other side's signs.

    A column's sign is shared as the position of its largest element, from 1, with that element's sign.
    """
    first, second = OF_SIGNS[family]
    vectors = results[first]
    if not is_real(vectors) or vectors.dim() < 2 or not vectors.numel():
        return
    columns = on_cpu(vectors)
    largest = columns.abs().argmax(-2, keepdim=True)
    other = share((largest + 1) * torch.where(columns.gather(-2, largest) < 0, -1, 1))
    if other is None or int(other.abs().max()) > columns.size(-2):
        return
    signs = torch.where(columns.gather(-2, other.abs() - 1) * other < 0, -1, 1)
    overwrite(vectors, columns * signs)
    if second is not None:
        rows = results[second][..., : signs.size(-1), :]
        overwrite(rows, on_cpu(rows) * signs[..., : rows.size(-2)].mT)
