"""How much error honest rounding causes in a call, found by imitating it in float64.

Every op's result is jittered, once by a small amount and once by twice that in the same direction.
Exact ties break alike in both runs, so the difference between them holds only the noise.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np
import torch

from .. import compat
from ..formats import FORMATS, STATISTICS
from ..keys import CallId, Key
from ..observer import Observer
from ..replay import Pair, Replayer
from ..statistics import measure
from ..tensors import dense, is_inexact, is_real, overwrite
from .scope import Scope

# Too small to flip a decision, and far above float64's own noise.
_GENTLE = 2.0**-32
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


@functools.lru_cache(maxsize=None)
def _draws() -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, 2 * _CYCLE))


class _Jitter:
    """An op handler for one call's own ops."""

    def __init__(self, call: CallId, precision: dict[str, Any], size: float, seed: int) -> None:
        self._call, self._size, self._generator = call, size, np.random.RandomState(seed)
        self._floor = FORMATS[precision["dtype"]].floor
        self._operand_share = precision["operand_unit"] / precision["unit"]
        self._observer: Observer | None = None

    def within(self, observer: Observer) -> _Jitter:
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
        wanted = values.is_floating_point() and (is_addend or not compat.CAN_WATCH_OPS)
        return self.jittered(values) if wanted else values

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        current, family = self._observer and self._observer.current, compat.op_family(op)
        if not current or current.id != self._call or family in _EXACT or compat.op_moves_no_data(op):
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
            if is_real(output):
                is_plain = output.is_contiguous() and output.dtype == torch.float64
                if is_plain and family not in _CANCELS_IN_TAIL:
                    self._jitter(output.data)
                    continue
                jittered = self.jittered(output)
                if family in _CANCELS_IN_TAIL:
                    jittered += self.jittered(args[0], self._operand_share) - args[0]
                overwrite(output, jittered)
        return result


def noise_of_sum(
    scope: Scope, target: dict[str, Any], precision: dict[str, Any], seed: int
) -> dict[str, float] | None:
    """For a gradient whose whole error comes from adding recorded shares up. Nothing need run again.

    Its users may lie all over the model, and no smaller call than that would repeat the sum.
    """
    recording, key = scope.recording, Key(*target["key"])
    entry = recording.entries.get(key, {})
    shares = [Key(*share) for share in entry.get("shares", ())]
    if len(shares) < 2 or entry["hooked_by"]:
        return None
    jitter = _Jitter(scope.call_id, precision, _GENTLE, seed)
    exact = jittered = torch.zeros(entry["shape"], dtype=torch.float64)
    for share in (recording[share].double() for share in shares):
        exact, jittered = exact + share, jitter.jittered(jittered + jitter.jittered(share))
    error, sample = (
        measure(side, exact, target["dtype"], scales=target["scales"]) for side in (recording[key], jittered)
    )
    if not math.isclose(error["rms"], target["rms"], rel_tol=0.01):
        return None
    return {name: sample[name] * precision["unit"] / _GENTLE for name in STATISTICS}


def sample_noise(
    scope: Scope,
    call: CallId,
    targets: list[dict[str, Any]],
    precision: dict[str, Any],
    amplitude: float | None,
    seed: int,
) -> list[dict[str, float] | None]:
    """One draw of the noise in each target tensor of `call`, which lies in `scope`.

    With no `amplitude` the jitter is gentle and the result is scaled to the precision. With one, the
    jitter really is that large, and may flip decisions. A target that the scope alone does not
    reproduce gets None.
    """
    wanted = {Key(*target["key"]): target for target in targets}
    backward = any(target["phase"] == "backward" for target in targets)
    size = amplitude or _GENTLE
    first: dict[Key, torch.Tensor] = {}
    found: dict[Key, dict[str, float]] = {}

    def is_wanted(pair: Pair) -> bool:
        return pair.key in wanted and not pair.problem and is_inexact(pair.computed)

    def keep(pair: Pair) -> None:
        if is_wanted(pair):
            first[pair.key] = dense(pair.computed).double().clone()

    def subtract(pair: Pair) -> None:
        if not is_wanted(pair) or pair.key not in first or pair.recorded is None:
            return
        target, once = wanted[pair.key], first.pop(pair.key)
        noise = dense(pair.computed).double() - once
        # Jitter moves an element off its pole, and its noise would then swamp all the others.
        unjudged = (noise != noise) | ~(pair.recorded.to(noise.device).double().abs() < math.inf)
        noise.masked_fill_(unjudged, 0)
        once.masked_fill_(unjudged, 0)
        truth = once if amplitude else once - noise
        if not amplitude:
            error = measure(pair.recorded, truth, target["dtype"], scales=target["scales"])["rms"]
            if error > 4 * target["rms"] + 64 * precision["unit"] and error > 1e-9:
                return
        gain = 1.0 if amplitude else precision["unit"] / _GENTLE
        sample = measure(truth + noise, truth, target["dtype"], scales=target["scales"])
        found[pair.key] = {name: sample[name] * gain for name in STATISTICS}
        if not amplitude and sample["rms"] > sample["signal"] / 8:
            # So faint a jitter changes only a value that is all round-off. It is then a sample of the
            # kernel's own noise, even from terms that cancel whatever the inputs are.
            own = measure(truth * 2, truth, target["dtype"], scales=target["scales"])
            gain = precision["unit"] / FORMATS["float64"].unit
            found[pair.key] = {name: max(size, own[name] * gain) for name, size in found[pair.key].items()}

    for multiple, on_pair in ((1, keep), (2, subtract)):
        jitter = _Jitter(call, precision, size * multiple, seed)
        scope.run(Replayer(scope.recording, on_pair, jitter.at_boundary), backward, jitter.within)
    return [found.get(key) for key in wanted]
