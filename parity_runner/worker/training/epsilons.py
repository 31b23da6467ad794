"""Giving a float64 optimizer the `finfo` constants that it would take in the candidate's dtypes.

Adafactor's epsilon is that of its weights' dtype, so with float64's it would be another optimizer.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import Counter
from typing import Any, Callable, ContextManager, Iterable, Mapping, Tuple

import torch

from ..base import compat
from ..base.tensors import dtype_name
from ..observe.dtype_constants import substituting_finfo
from ..protocol.formats import FORMATS, narrowest

Turn = Tuple[Any, int, int]  # the code that calls `torch.finfo`, its line, and which call it is


class Epsilons:
    """`rehearse` runs the same code on copies in the candidate's dtypes, once it asks for float64's.

    Only that tells whether it asks by name, for a weight's dtype, or for a promoted one. What the rehearsal
    does not show is answered with the narrowest of those `dtypes`.
    """

    def __init__(self, dtypes: Iterable[str] = (), rehearse: Callable[[], Any] = lambda: None) -> None:
        self.dtypes = {dtype for dtype in dtypes if dtype in FORMATS}
        self._narrowest = narrowest("float64", *self.dtypes)
        self._rehearse = rehearse
        self._rehearsed: dict[Turn, str] | None = None

    def given(self) -> ContextManager[None]:
        def answer(turn: Turn, name: str) -> str:
            return self._asked().get(turn, self._narrowest) if name == "float64" else name

        return contextlib.nullcontext() if self._narrowest == "float64" else _answering(answer)

    def _asked(self) -> dict[Turn, str]:
        if self._rehearsed is None:
            self._rehearsed = {}
            # It may refuse those dtypes.
            with _answering(self._rehearsed.setdefault), compat.unobserved(), contextlib.suppress(Exception):
                self._rehearse()
        return self._rehearsed


def _answering(answer: Callable[[Turn, str], str]) -> ContextManager[None]:
    counts: Counter[tuple[Any, int]] = Counter()

    def substitute(name: str) -> str:
        caller = sys._getframe(2)  # past our `torch.finfo`
        place = (caller.f_code, caller.f_lineno)
        counts[place] += 1
        return answer((*place, counts[place]), name)

    return substituting_finfo(substitute)


def narrowed_copy(
    model: torch.nn.Module, weights: Mapping[str, list[torch.Tensor]], dtypes: Mapping[str, str]
) -> torch.nn.Module:
    """A copy of the model with its gradients, in which each float64 weight has its entry in `dtypes`."""
    copies = {}
    for name, parts in weights.items():
        for weight in parts:
            dtype = getattr(torch, dtypes[name]) if dtype_name(weight) == "float64" else weight.dtype
            own = torch.nn.Parameter(weight.detach().to(dtype, copy=True), weight.requires_grad)
            own.grad = None if weight.grad is None else weight.grad.to(dtype, copy=True)
            copies[id(weight)] = own
    return copy.deepcopy(model, copies)
