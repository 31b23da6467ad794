"""Running code that quantises as if its integers had all digits, to see what else it does."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..base import compat
from ..base.tensors import is_real
from ..protocol.keys import ROUNDS_TO_INTEGERS

_CODES = (torch.int8, torch.uint8)


class Unquantized:
    """An op handler. It raises where floats go into a tensor of codes that exists already."""

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        family = compat.op_family(op)
        if family == ROUNDS_TO_INTEGERS:
            return args[0] if compat.op_writes(op) else args[0].clone()
        if family == "_to_copy" and kwargs.get("dtype") in _CODES and is_real(args[0]):
            return proceed(op, args, {**kwargs, "dtype": args[0].dtype})
        if family == "copy" and args[0].dtype in _CODES and is_real(args[1]):
            raise TypeError("Its codes cannot hold fractions.")
        return proceed(op, args, kwargs)
