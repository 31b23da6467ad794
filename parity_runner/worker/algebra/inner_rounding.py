"""The rounding inside a kernel of linear algebra, as a jitter should imitate it.

Such a kernel rewrites the whole matrix once for each of its columns. So its errors follow the matrix's size,
and not each element's own, and they are several times as large as one rounding.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..base.tensors import dense, is_complex
from ..protocol import thresholds
from ..protocol.formats import FLOAT32_UNIT

_ELIMINATIONS = ("linalg_inv_ex", "_linalg_solve_ex", "_linalg_det", "_linalg_slogdet", "linalg_cholesky_ex")
_EXPONENTIAL = "linalg_matrix_exp"
WITH_ONE_ANSWER = (*_ELIMINATIONS, _EXPONENTIAL)


def with_inner_rounding(proceed: Callable[..., Any], family: str, matrices: torch.Tensor) -> torch.Tensor:
    """The matrices, moved as the op handlers behind `proceed` move an exact quotient. Most do not move it."""
    values = dense(matrices)
    steps = proceed(torch.ops.aten.div.Scalar, [torch.full_like(values, 3), 3], {}) - 1
    if not bool(steps.any()):
        return matrices
    if values.dtype == torch.float64:  # a larger jitter is meant to flip decisions, and would change the rank
        steps = steps.clamp(-FLOAT32_UNIT, FLOAT32_UNIT)
    sizes = _sizes_in(family, matrices.detach().abs().square()).nan_to_num(0, 0) * thresholds.INNER_ROUNDING
    if is_complex(matrices):
        return torch.view_as_complex((values + steps * sizes.unsqueeze(-1)).contiguous())
    return values + steps * sizes


def _sizes_in(family: str, squares: torch.Tensor) -> torch.Tensor:
    """For each element, the size of a value whose one rounding is as large as all that the element gets."""
    order, total = min(squares.shape[-2:]), squares.sum((-2, -1), keepdim=True)
    if family in _ELIMINATIONS:  # unlike a rotation, it keeps to the scale of each row and column
        return (squares.sum(-1, keepdim=True) / total * squares.sum(-2, keepdim=True) * order).sqrt()
    if family == _EXPONENTIAL:  # it scales the matrix down, and each squaring after that doubles the error
        return total.sqrt()
    return (total / order).sqrt()
