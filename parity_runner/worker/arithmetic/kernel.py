"""What a rule for the roundings inside a kernel is given, and what it gives.

It gives a variance for each element, counted in roundings: to round a value y once has a variance of y².
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Optional, Sequence

import torch

from ..base import nest
from ..base.tensors import is_real
from ..protocol.formats import Precision

Variances = Sequence[Optional[torch.Tensor]]  # one for each result


@dataclass
class Kernel:
    """One op as it has just run."""

    family: str
    arguments: dict[str, Any]
    results: list[Any]
    run: Callable[[dict[str, Any]], list[Any]]  # runs it again, with some arguments replaced
    call: Callable[[Callable[..., Any]], Any]  # calls another function with its arguments
    precision: Precision

    @property
    def inner(self) -> float:
        """The variance of a rounding in the accumulator, where one of a result has 1."""
        return (self.precision.accumulator_unit / self.precision.unit) ** 2

    def run_on(self, change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        return self.run(nest.mapped(self.arguments, lambda name, t: change(t) if is_real(t) else t))


def of_sum(total: torch.Tensor, squares: Any, count: Any) -> torch.Tensor:
    """The variance of a sum in sequence, whose partial sums drift toward `total`, and wander as well.

    That is the worst of the usual orders. A sum in blocks or in pairs stays below it.
    """
    # total² count / 3 + squares (count / 6 + 1), with one temporary
    return (total * total).mul_(2).add_(squares).mul_(count).div_(6).add_(squares)


def swallowed(weights: torch.Tensor, dim: int, kernel: Kernel) -> torch.Tensor:
    """For weights that add up to 1: the squared total of those that are lost for being too small to add."""
    unit = kernel.precision.accumulator_unit
    return ((weights * (weights < unit)).sum(dim, keepdim=True) / unit) ** 2
