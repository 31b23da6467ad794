"""The rounding inside a decomposition's kernel, as a jitter should imitate it.

Such a kernel rewrites the whole matrix once for each of its columns. So its errors follow the matrix's size,
and not each element's own, and they are several times as large as one rounding.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..base.tensors import dense, is_complex
from ..protocol import thresholds
from ..protocol.formats import FLOAT32_UNIT


def with_inner_rounding(proceed: Callable[..., Any], matrices: torch.Tensor) -> torch.Tensor:
    """The matrices, moved as the op handlers behind `proceed` move an exact quotient. Most do not move it."""
    values = dense(matrices)
    steps = proceed(torch.ops.aten.div.Scalar, [torch.full_like(values, 3), 3], {}) - 1
    if not bool(steps.any()):
        return matrices
    if values.dtype == torch.float64:  # a larger jitter is meant to flip decisions, and would change the rank
        steps = steps.clamp(-FLOAT32_UNIT, FLOAT32_UNIT)
    dims = (-3, -2, -1) if is_complex(matrices) else (-2, -1)
    sizes = (values.square().sum(dims, keepdim=True) / min(matrices.shape[-2:])).sqrt()
    moved = values + steps * sizes * thresholds.INNER_ROUNDING
    return torch.view_as_complex(moved.contiguous()) if is_complex(matrices) else moved
