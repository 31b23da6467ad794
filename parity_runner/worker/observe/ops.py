"""What happens inside a module, op by op: random draws, decisions, casts and long sums."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from typing import Any, Callable, Sequence

import torch

from ..base import compat
from ..base.frames import source_line
from ..base.tensors import dtype_name, is_real, overwrite
from ..protocol.formats import FORMATS
from ..protocol.keys import SUMS_A_BAG, Key
from ..protocol.records import Cast
from ..setup import tf32
from . import draws, integer_ties, linear_algebra, picks
from .calls import Call
from .dtype_constants import with_candidates_thresholds
from .observer import Observer

# Ops whose result or derivative jumps, so that round-off in their input can change either by any amount.
_DECISIONS = {
    *picks.OF_ELEMENTS,
    *("relu", "leaky_relu", "_prelu_kernel", "threshold", "hardtanh", "hardswish", "hardsigmoid", "elu"),
    *("hardshrink", "softshrink", "clamp", "clamp_min", "clamp_max", "abs", "sign", "sgn", "maximum"),
    *("minimum", "fmax", "fmin", "amax", "amin", "round", "floor", "ceil", "trunc", "frac", "remainder"),
    *("fmod", "floor_divide", "gt", "ge", "lt", "le", "eq", "ne", "bucketize", "searchsorted", "nms"),
    *("grid_sampler_2d", "grid_sampler_3d", "roi_align", "roi_pool"),
    *("fake_quantize_per_tensor_affine_cachemask", "rrelu_with_noise"),
}
_FUSED = re.compile("rnn|transformer|embedding_bag|_reduce|margin|l1_loss|dist|hist|fractional")
_REDUCTIONS = {"sum", "mean", "var", "std", "var_mean", "linalg_vector_norm", "dot", "logsumexp"}


class OpWatch:
    """An op handler that reports to an observer's listener."""

    def __init__(self, observer: Observer, candidate_dtype: str | None) -> None:
        self._candidate_dtype = candidate_dtype
        self._observer, self._listener = observer, observer.listener
        self._counts: Counter[tuple[Call, str]] = Counter()
        self._last_clone: tuple[torch.Tensor, torch.Tensor] | None = None  # original and copy
        self._linear_algebra = linear_algebra.LinearAlgebraWatch(observer, candidate_dtype)
        self._integer_ties = integer_ties.IntegerTies(observer)

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        call, family = self._observer.current, compat.op_family(op)
        if call is None or compat.op_moves_no_data(op):
            return proceed(op, args, kwargs)
        self._observer.wait_for_device()
        self._observer.journal.write(op=compat.op_name(op), op_error=None)
        key = self._next_key(call, family) if self._decides(family, args, kwargs) else None
        clone, self._last_clone = self._last_clone, None
        if key:
            self._report_operands(key, call, family, args)
            # Before an op works in place, autograd saves a copy, and its backward pass decides from that.
            if self._candidate_dtype and clone and clone[0] is args[0] and compat.op_writes(op):
                overwrite(clone[1], args[0])
        if self._candidate_dtype:
            args = with_candidates_thresholds(family, args, call.decides_in or self._candidate_dtype)
            if family == "eq" and self._observer.in_backward and "dist" in call.ops:
                # It looks for the difference that equals the distance, which is the candidate's rounded one.
                args = [
                    arg.to(getattr(torch, self._candidate_dtype)) if is_real(arg) else arg for arg in args
                ]
        if family in linear_algebra.FAMILIES and op.namespace == "aten":
            proceed = functools.partial(self._linear_algebra, proceed)
        elif family in integer_ties.FAMILIES and op.namespace == "aten":
            proceed = functools.partial(self._integer_ties, proceed)
        try:
            result = self._run(functools.partial(proceed, op, args, kwargs), call, op, args, kwargs)
        except Exception as error:
            self._observer.journal.write_error(error)
            raise
        if key and family in picks.OF_ELEMENTS:
            picks.share_elements(self._sharer(key, call), op, args, kwargs, result)
        elif family == "clone":
            self._last_clone = (args[0], result)
        call.changes_device |= family == "_to_copy" and result.device != args[0].device
        call.is_recomputed |= self._observer.is_recomputing
        call.hides_ops |= op.namespace != "aten" or bool(_FUSED.search(family))
        _note_precision(call, op, args, result)
        is_autocast = bool(self._observer.note_autocast(call, in_op=True))
        _note_width(call, op, args, result, is_autocast, self._observer.in_backward)
        if self._observer.has_tf32 and tf32.reaches(op, args):
            call.tf32_phases.add("backward" if self._observer.in_backward else "forward")
        return result

    def _run(self, run: Callable[[], Any], call: Call, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        def share(name: str, draw: torch.Tensor) -> None:
            key = self._next_key(call, name)._replace(role="draw")
            for argument, operand in draws.operands_of(op, args, kwargs).items():
                self._listener.operand(key.operand(argument), operand, call)
            self._listener.draw(key, draw, call)

        device = self._observer.device
        if draws.may_draw(op):
            result, hides_draws = draws.run_sharing_draws(run, op, args, kwargs, share, device)
            call.hides_draws |= hides_draws
        else:
            result = run()
        device.wait()
        return result

    def _next_key(self, call: Call, family: str) -> Key:
        # Counted by name within a call: the same module is different ops on different sides.
        self._counts[call, family] += 1
        return call.key("decision", f"{family}#{self._counts[call, family]}")

    def _sharer(self, key: Key, call: Call) -> picks.Sharer:
        return functools.partial(self._listener.picks, key._replace(role="picks"), owner=call)

    def _decides(self, family: str, args: Sequence[Any], kwargs: Any) -> bool:
        if self._observer.in_backward and not torch.is_grad_enabled():
            return False
        if family == "_to_copy":
            return is_real(args[0]) and not kwargs.get("dtype", args[0].dtype).is_floating_point
        if family in ("norm", "linalg_vector_norm"):  # of infinite order, it picks an element
            return is_real(args[0]) and any(order in (math.inf, -math.inf) for order in args[1:2])
        return family in _DECISIONS and any(is_real(arg) for arg in args[:2])

    def _report_operands(self, key: Key, call: Call, family: str, args: Sequence[Any]) -> None:
        cuts = {"relu": [0], "leaky_relu": [0], "hardtanh": args[1:3], "hardswish": [-3, 3]}.get(family)
        for position, operand in enumerate(args[: 1 if family == "rrelu_with_noise" else 2]):
            # These take an image first, and decide on the second argument alone.
            smooth = position == 0 and family.startswith(("grid_", "roi_align"))
            if is_real(operand) and not smooth:
                named = key._replace(name=f"{key.name}.{position}")
                self._listener.decision(named, operand, call, self._observer.seen_as(operand), cuts)


def _note_width(
    call: Call, op: Any, args: Sequence[Any], result: Any, is_autocast: bool, in_backward: bool
) -> None:
    """Note whether the call computes in 16 bits, or keeps its arithmetic out of autocast's reach."""
    made, given = (
        [t.element_size() < 4 for t in side if is_real(t)] for side in (compat.op_results(result), args)
    )
    if not made:
        return
    if compat.op_family(op) not in ("_to_copy", "copy", "clone"):
        is_reached = is_autocast and not compat.op_has_tag(op, "pointwise")
        call.may_compute_narrow |= is_reached or any(made) or any(given)
        call.ran_without_autocast |= not (is_autocast or in_backward)
    elif not in_backward:
        call.may_compute_narrow |= call.has_cast_down and any(given) and not any(made)
        call.has_cast_down |= any(made) and not all(given)


def _note_precision(call: Call, op: Any, args: Sequence[Any], result: Any) -> None:
    family = compat.op_family(op)
    call.ops.add(family)
    output = result[0] if isinstance(result, (tuple, list)) and result else result
    if not is_real(output):
        return
    if family in _REDUCTIONS and is_real(args[0]):
        call.longest_sum = max(call.longest_sum, args[0].numel() // max(output.numel(), 1))
    elif family == SUMS_A_BAG:  # all its tokens may be the same
        call.longest_sum = max(call.longest_sum, args[1].numel())
    for dtype in {dtype_name(tensor) for tensor in (output, *args) if is_real(tensor)} - call.dtypes:
        call.dtypes.add(dtype)
        if dtype in FORMATS and (
            not call.narrowest or FORMATS[dtype].unit > FORMATS[call.narrowest.dtype].unit
        ):
            call.narrowest = Cast(dtype, compat.op_name(op), source_line() or call.source)
