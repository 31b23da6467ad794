"""Letting an optimizer that names its dtypes, as in `grad.float()`, step on float64 weights."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Collection, Iterator, Sequence

import torch

from ..arithmetic.widening import Widening
from ..base import compat, nest
from ..base.tensors import is_real


@contextlib.contextmanager
def following_casts(dtypes: Collection[str]) -> Iterator[None]:
    """`dtypes` are those of the candidate's weights. A cast rounds here too, unless it did nothing there."""
    with contextlib.ExitStack() as stack:
        if set(dtypes) == {"float32"}:
            stack.enter_context(Widening(lambda tensor: True).casts_in_place())
        if set(dtypes) - {"float64"}:
            stack.enter_context(compat.handling_ops([_in_one_dtype]))
        yield


def _in_one_dtype(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Ops such as `lerp_` and `mm` refuse two dtypes, which only our float64 has given them."""
    try:
        return proceed(op, args, kwargs)
    except RuntimeError:
        given = _dtypes_in((args, kwargs))
        written = _dtypes_in([arg for i, arg in enumerate(args) if i in compat.op_writes(op)] or kwargs)
        if torch.float64 not in given or len(given) == 1 or len(written) > 1:
            raise
    dtype = written.pop() if written else torch.float64
    return proceed(op, *nest.mapped((list(args), kwargs), lambda _, t: t.to(dtype) if is_real(t) else t))


def _dtypes_in(value: Any) -> set[torch.dtype]:
    return {tensor.dtype for _, tensor in nest.tensors_in(value) if is_real(tensor)}
