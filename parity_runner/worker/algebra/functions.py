"""Decompositions in a release whose ops cannot be watched. They are found by their Python functions."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ..base.patching import wrapping
from ..base.tensors import is_all_zero, is_complex
from .decomposition import Decomposition

_OF_TORCH = {"svd": "_linalg_svd", "qr": "linalg_qr", "symeig": "_linalg_eigh"}
_OF_LINALG = {
    "svd": "_linalg_svd",
    "qr": "linalg_qr",
    "eigh": "_linalg_eigh",
    "eig": "linalg_eig",
    "eigvals": "linalg_eig",
}


@contextlib.contextmanager
def around_functions(report: Callable[[Decomposition], None]) -> Iterator[None]:
    """Have `report` run each one, with its results as the ATen op of today's releases gives them."""

    def call(is_of_linalg: bool, family: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        returned = function(*args, **kwargs)
        if not args or (is_complex(args[0]) and not is_of_linalg):
            return returned
        results = [each.detach() for each in (returned if isinstance(returned, tuple) else [returned])]
        if family == "_linalg_svd" and not is_of_linalg:
            results[2] = results[2].transpose(-1, -2)
        options = {"UPLO": _triangle_of(is_of_linalg, args, kwargs)} if family == "_linalg_eigh" else {}
        op = Decomposition(family, args[0].detach(), options, lambda operand: results)
        # Vectors that were not asked for come as zeros.
        if op.has_values and not any(each.numel() and is_all_zero(each) for each in results):
            report(op)
        return returned

    with contextlib.ExitStack() as undo:
        linalg = getattr(torch, "linalg", None)
        for owner, names in ((torch, _OF_TORCH), (torch.Tensor, _OF_TORCH), (linalg, _OF_LINALG)):
            wrappers = {name: functools.partial(call, owner is linalg, op) for name, op in names.items()}
            undo.enter_context(wrapping(owner, wrappers))
        yield


def _triangle_of(is_of_linalg: bool, args: Any, kwargs: dict[str, Any]) -> str:
    if is_of_linalg:
        return args[1] if len(args) > 1 else kwargs.get("UPLO", "L")
    return "U" if (args[2] if len(args) > 2 else kwargs.get("upper", True)) else "L"
