"""Imitating rounding, by moving the operands and the result of each op a little at random."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np
import torch

from ..base import compat
from ..base.tensors import dense, is_real, overwrite
from ..observe.observer import Observer
from ..protocol.formats import FORMATS, Precision
from ..protocol.keys import CallId
from ..step.placed_model import PlacedModel

# Uniform jitter of this width has the variance of rounding to nearest, over a binade.
_WIDTH = 0.74
# Drawing is slow, and a long cycle of prime length does as well as fresh numbers.
_CYCLE = 32749

# Ops that select or move values, and round nothing.
_EXACT = {
    *("clone", "copy", "cat", "stack", "index", "index_select", "gather", "embedding", "_unsafe_view"),
    *("flip", "repeat", "constant_pad_nd", "where", "masked_fill", "relu", "threshold_backward", "hardtanh"),
    *("hardtanh_backward", "clamp", "neg", "abs", "max", "min", "amax", "amin", "maximum", "minimum", "topk"),
    *("sort", "max_pool2d_with_indices", "select_backward", "slice_backward", "zeros", "zeros_like", "ones"),
    *("ones_like", "new_zeros", "new_ones", "zero", "fill", "full", "tril", "triu", "round", "floor", "ceil"),
    *("bernoulli", "arange", "lift_fresh_copy", "roll"),
}
# Ops that, like pointwise ones, hold their intermediate values in the accumulator's precision.
_WIDE_INSIDE = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward", "sum"),
    *("mean", "avg_pool2d", "_adaptive_avg_pool2d", "_to_copy", "_softmax", "_log_softmax", "gelu_backward"),
}
# These multiply their first operand by a factor such as 1 + erf(x), which is accurate only next to 1.
_CANCELS_IN_TAIL = {"gelu", "gelu_backward", "silu_backward", "mish", "mish_backward"}


def gentle(placed: PlacedModel) -> float:
    """A jitter far above the side's own round-off, and too small to leave the linear range."""
    return 2.0**-32 if placed.dtype == "float64" and not placed.ops_in_float32 else 2.0**-16


@functools.lru_cache(maxsize=None)
def _draws() -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, 2 * _CYCLE))


class Jitter:
    """An op handler for one call's own ops, or with no call, for all."""

    def __init__(self, call: CallId | None, precision: Precision, size: float, seed: int) -> None:
        self._call, self._size, self._generator = call, size, np.random.RandomState(seed)
        self._floor = FORMATS[precision.dtype].floor
        self._operand_share = precision.operand_unit / precision.unit
        self._observer: Observer | None = None

    def within(self, observer: Observer) -> Jitter:
        self._observer = observer
        return self

    def jittered(self, tensor: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        values = dense(tensor)
        return self._jitter(values.new_empty(values.shape, dtype=torch.float64).copy_(values), share)

    def _jitter(self, values: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        """In place, of contiguous float64 values."""
        flat = values.view(-1)
        start = int(self._generator.randint(_CYCLE))
        steps = (_draws()[start : start + min(_CYCLE, len(flat))] * (self._size * share * _WIDTH)).to(
            flat.device
        )
        whole = len(flat) // _CYCLE * _CYCLE
        for part in (flat[:whole].view(-1, _CYCLE) if whole else flat[:0], flat[whole:]):
            step = steps[: part.size(-1)]
            if self._floor > 1e-20:  # float16, whose small values are rounded to a fixed grid
                part.add_(part.sign() * step * self._floor)
            part.mul_(step + 1)
        return values

    def at_boundary(self, values: torch.Tensor, is_addend: bool) -> torch.Tensor:
        """Where ops cannot be watched, the call's inputs are all that can be jittered."""
        unwatched = self._observer.unwatched if self._observer else ()
        is_hidden = self._call.module in unwatched if self._call else bool(unwatched)
        wanted = values.is_floating_point() and (is_addend or is_hidden or not compat.CAN_WATCH_OPS)
        return self.jittered(values) if wanted else values

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        current, family = self._observer and self._observer.current, compat.op_family(op)
        if (
            not current
            or self._call not in (None, current.id)
            or family in _EXACT
            or compat.op_moves_no_data(op)
        ):
            return proceed(op, args, kwargs)
        # Jittered operands stand for the roundings inside a kernel, which cancellation there magnifies.
        is_wide = family in _WIDE_INSIDE or compat.op_has_tag(op, "pointwise")
        largest = max((arg.numel() for arg in args if is_real(arg)), default=0)
        args = list(args)
        for position, arg in enumerate(args):
            # Small vectors are left alone: BatchNorm updates its statistics without declaring it.
            if (
                is_real(arg)
                and position not in compat.op_writes(op)
                and (arg.dim() > 1 or arg.numel() == largest)
            ):
                jittered = self.jittered(arg, self._operand_share if is_wide else 1.0)
                is_plain = arg.is_contiguous() and arg.dtype == jittered.dtype
                args[position] = jittered if is_plain else torch.empty_like(arg).copy_(jittered)
        result = proceed(op, args, kwargs)
        for output in compat.op_results(result):
            if is_real(output) and not compat.has_no_memory(output):
                is_plain = output.is_contiguous() and output.dtype == torch.float64
                if is_plain and family not in _CANCELS_IN_TAIL:
                    self._jitter(output.data)
                    continue
                jittered = self.jittered(output)
                if family in _CANCELS_IN_TAIL:
                    jittered += self.jittered(args[0], self._operand_share) - args[0]
                overwrite(output, jittered)
        return result
