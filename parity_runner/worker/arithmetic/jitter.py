"""Imitating rounding, by moving the operands and the result of each op a little at random."""

from __future__ import annotations

import functools
from typing import Any, ContextManager, Sequence

import numpy as np
import torch

from ..base import compat
from ..base.patching import wrapping
from ..base.tensors import copy_in_float64, is_inexact, is_real, is_strided, overwrite, random_like
from ..protocol import thresholds
from ..protocol.formats import FORMATS, Precision
from ..protocol.keys import CallId
from .point import Arithmetic

# Drawing is slow, and a long cycle of prime length does as well as fresh numbers.
_CYCLE = 32749

# Ops that select or move values, and round nothing.
_EXACT = {
    *("clone", "copy", "cat", "stack", "index", "index_select", "gather", "embedding", "_unsafe_view"),
    *("flip", "repeat", "constant_pad_nd", "where", "masked_fill", "relu", "threshold_backward", "hardtanh"),
    *("hardtanh_backward", "clamp", "neg", "abs", "max", "min", "amax", "amin", "maximum", "minimum", "topk"),
    *("sort", "max_pool2d_with_indices", "select_backward", "slice_backward", "zeros", "zeros_like", "ones"),
    *("ones_like", "new_zeros", "new_ones", "zero", "fill", "full", "tril", "triu", "round", "floor", "ceil"),
    *("bernoulli", "arange", "lift_fresh_copy", "roll", "eq"),
}
# Ops that, like pointwise ones, hold their intermediate values in the accumulator's precision.
_WIDE_INSIDE = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward", "sum"),
    *("mean", "avg_pool2d", "_adaptive_avg_pool2d", "_to_copy", "_softmax", "_log_softmax", "gelu_backward"),
}
# These multiply their first operand by a factor such as 1 + erf(x), which is accurate only next to 1.
CANCELS_IN_TAIL = {"gelu", "gelu_backward", "silu_backward", "mish", "mish_backward"}


def rounds(op: Any) -> bool:
    return compat.op_family(op) not in _EXACT


def scattered(values: torch.Tensor, size: float, generator: np.random.RandomState) -> torch.Tensor:
    """The values in float64, each times a random factor within `size` of 1. Infinities stay."""
    return random_like(values, generator).double().mul_(size).add_(1).mul_(values.double())


def jittering_numbers(size: float, seed: int) -> ContextManager[Any]:
    """A context that jitters Python's arithmetic on the floats that `Tensor.item` returns."""
    generator = np.random.RandomState(seed)

    def jittered(name: str) -> Any:
        def operator(number: float, other: Any) -> Any:
            result = getattr(float, name)(number, other)
            return (
                number_type(result * (1 + size * generator.uniform(-1, 1)))
                if type(result) is float
                else result
            )

        return operator

    names = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")]
    number_type = type("Jittered", (float,), {name: jittered(name) for name in names})

    def item(plain_item: Any, tensor: torch.Tensor) -> Any:
        value = plain_item(tensor)
        return number_type(value) if isinstance(value, float) else value

    return wrapping(torch.Tensor, {"item": item})


@functools.lru_cache(maxsize=None)
def _draws() -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, 2 * _CYCLE))


class Jitter(Arithmetic):
    def __init__(self, call: CallId | None, precision: Precision, size: float, seed: int) -> None:
        super().__init__(call)
        self._size, self._generator = size, np.random.RandomState(seed)
        self._of_zeros = np.random.RandomState(seed)
        self._floor = FORMATS[precision.dtype].floor
        self._operand_share = precision.operand_unit / precision.unit
        self._spares_whole_numbers = False

    def sparing(self, is_wanted: bool = True) -> Jitter:
        """Leave whole numbers alone: counts, positions and masks are exact in any run.

        That matters where nothing anchors them, since `(1 - mask) * -1e9` magnifies any jitter.
        """
        self._spares_whole_numbers = is_wanted
        return self

    def jittered(self, tensor: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        return self._jitter(copy_in_float64(tensor), share)

    def _jitter(self, values: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        """Jitter contiguous float64 values in place."""
        flat = values.view(-1)
        start = int(self._generator.randint(_CYCLE))
        width = self._size * share * thresholds.JITTER_WIDTH
        steps = (_draws()[start : start + min(_CYCLE, len(flat))] * width).to(flat.device)
        whole = len(flat) // _CYCLE * _CYCLE
        for part in (flat[:whole].view(-1, _CYCLE) if whole else flat[:0], flat[whole:]):
            step = steps[: part.size(-1)]
            step = step * (part != part.round()) if self._spares_whole_numbers else step
            if self._floor > 1e-20:  # float16, whose small values are rounded to a fixed grid
                part.add_(part.sign() * step * self._floor)
            part.mul_(step + 1)
        return values

    def at_boundary(self, values: torch.Tensor, is_addend: bool) -> torch.Tensor:
        """Jitter a recorded tensor if no op will: it is a gradient's share, or the call's ops are unseen."""
        unwatched = self.observer.unwatched if self.observer else ()
        is_hidden = self.call.module in unwatched if self.call else bool(unwatched)
        wanted = values.is_floating_point() and (is_addend or is_hidden or not compat.CAN_WATCH_OPS)
        return self.jittered(values) if wanted else values

    def parting_ties(self, values: torch.Tensor, is_addend: bool) -> torch.Tensor:
        """As `at_boundary`, but for every input, so that ties also break inside an opaque kernel."""
        if not values.is_floating_point() or not values.numel():
            return values
        moved = self.jittered(values)
        sizes = moved.abs()[moved != 0]
        least = float(sizes.min()) if len(sizes) else 0.0  # zeros tie too, and no factor would part them
        at_zeros = (moved == 0).double() * random_like(moved, self._of_zeros).double()
        return moved + at_zeros * (least * self._size)

    def covers(self, op: Any) -> bool:
        return super().covers(op) and rounds(op)

    def can_change(self, result: Any) -> bool:
        """Complex results too, but not those that are only marked as conjugated."""
        is_plain = isinstance(result, torch.Tensor) and is_strided(result) and not result.is_conj()
        return is_plain and is_inexact(result)

    def is_wide_inside(self, op: Any) -> bool:
        return compat.op_family(op) in _WIDE_INSIDE or compat.op_has_tag(op, "pointwise")

    def operands(self, op: Any, args: Sequence[Any]) -> list[Any]:
        """Jittered operands stand for the roundings inside a kernel, which cancellation there magnifies."""
        is_wide = self.is_wide_inside(op)
        largest, args = max((arg.numel() for arg in args if is_real(arg)), default=0), list(args)
        for position, arg in enumerate(args):
            # Small vectors are left alone: BatchNorm updates its statistics without declaring it.
            is_read = is_real(arg) and position not in compat.op_writes(op)
            if is_read and (arg.dim() > 1 or arg.numel() == largest):
                jittered = self.jittered(arg, self._operand_share if is_wide else 1.0)
                is_plain = arg.is_contiguous() and arg.dtype == jittered.dtype
                args[position] = jittered if is_plain else torch.empty_like(arg).copy_(jittered)
        return args

    def change_result(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> None:
        if compat.has_no_memory(result):
            return
        if compat.op_family(op) in CANCELS_IN_TAIL:
            jittered = self.jittered(result)
            overwrite(result, jittered.add_(self.jittered(args[0], self._operand_share) - args[0]))
        elif result.is_contiguous() and result.dtype == torch.float64:
            self._jitter(result.data)
        else:
            overwrite(result, self.jittered(result))
