"""The size below which a singular value counts as zero. By default it follows the dtype's epsilon.

With float64's, the reference would invert the round-off that the candidate rightly drops.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ..base import compat
from ..protocol.formats import FORMATS

WITH_CUTOFF = ("linalg_pinv", "linalg_lstsq")


def default_cutoff(matrix: torch.Tensor, dtype: str) -> float:
    return 2 * FORMATS[dtype].unit * max(matrix.shape[-2:])


def with_cutoff_of(dtype: str, op: Any, args: Sequence[Any], kwargs: Any) -> tuple[Sequence[Any], Any]:
    """The op's arguments, with that dtype's default cutoff unless they give one."""
    given, cutoff = compat.op_arguments(op, args, kwargs), default_cutoff(args[0], dtype)
    if given.get("rcond") is not None or given.get("rtol") is not None:
        return args, kwargs
    if compat.op_family(op) == "linalg_lstsq":
        return [*args[:2], cutoff], kwargs
    atol = given.get("atol")
    if "float" in str(op):
        return args, kwargs if atol else {**kwargs, "rtol": cutoff}
    rtol = torch.tensor(cutoff, dtype=torch.float64, device=args[0].device)
    return args, {**kwargs, "rtol": rtol if atol is None else torch.where(atol > 0, 0, rtol)}
