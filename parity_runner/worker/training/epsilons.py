"""Giving a float64 optimizer the `finfo` constants that it would take in the candidate's dtypes.

Adafactor's epsilon is that of its weights' dtype, so with float64's it would be another optimizer.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, ContextManager, Mapping

import torch

from ..base.tensors import dtype_name
from ..observe.dtype_constants import substituting_finfo


class Epsilons:
    """`rehearse` runs the same code on copies in the candidate's dtypes, if it ever asks for float64's.

    Only that tells whether it asks by name, for a weight's dtype, or for a promoted one. What the rehearsal
    does not show is answered with `narrowest`.
    """

    def __init__(self, narrowest: str, rehearse: Callable[[], Any] = lambda: None) -> None:
        self._narrowest, self._rehearse = narrowest, rehearse
        self._rehearsed: list[str] | None = None

    def given(self) -> ContextManager[None]:
        turns = itertools.count()

        def answer(name: str) -> str:
            turn = next(turns)
            if name != "float64":
                return name
            asked = self._asked()
            return asked[turn] if turn < len(asked) else self._narrowest

        return contextlib.nullcontext() if self._narrowest == "float64" else substituting_finfo(answer)

    def _asked(self) -> list[str]:
        if self._rehearsed is None:
            asked = self._rehearsed = []

            def noted(name: str) -> str:
                asked.append(name)
                return name

            with substituting_finfo(noted), contextlib.suppress(Exception):  # it may refuse those dtypes
                self._rehearse()
        return self._rehearsed


def narrowed(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    """A copy, in `dtype` if the tensor is float64."""
    is_wide = dtype_name(tensor) == "float64"
    return tensor.detach().to(getattr(torch, dtype) if is_wide else tensor.dtype, copy=True)


def narrowed_copies(weights: Mapping[str, list[torch.Tensor]], dtypes: Mapping[str, str]) -> dict[int, Any]:
    """A parameter in place of each weight, by its id, with its gradient."""
    copies = {}
    for name, dtype in dtypes.items():
        for weight in weights[name]:
            copies[id(weight)] = torch.nn.Parameter(narrowed(weight, dtype), weight.requires_grad)
            copies[id(weight)].grad = None if weight.grad is None else narrowed(weight.grad, dtype)
    return copies
