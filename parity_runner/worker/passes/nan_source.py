"""Whether the NaNs in a step's results are the inputs' doing, or the model's."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence

import torch

from ..base import compat, nest
from ..base.tensors import flat_float64, has_infinity, is_inexact, is_strided, on_cpu, overwrite
from ..protocol.kernel_checks import GIVEN, MADE, OUTSIDE_DOMAIN, NanSource
from ..step.step import Stepper

_FOR_INFINITY = 1e4  # masks as an infinity does, and fits every dtype


def source_of_nans(stepper: Stepper) -> NanSource:
    placed = stepper.placed
    batch = placed.fresh_batch()
    placed.reset(placed.model)
    inputs = _floats_in(batch)
    if _has_nan([*inputs, *_floats_in([*placed.model.parameters(), *placed.model.buffers()])]):
        return NanSource(GIVEN)
    # An infinity among the inputs, as in a mask, accounts only for the NaNs that go away with it.
    infinite = [tensor for tensor in inputs if has_infinity(tensor)]
    for tensor in infinite:
        values = on_cpu(tensor).double()
        overwrite(tensor, torch.where(values.abs() == math.inf, values.sign() * _FOR_INFINITY, values))
    first = _FirstNan([flat_float64(tensor).clone() for tensor in inputs])
    results = stepper.step(batch, None, first.begin_backward, [first], False).tensors
    spoilt = {key.role for key, tensor in results.items() if _has_nan(_floats_in(tensor))}
    if infinite and not spoilt:
        return NanSource(GIVEN)
    # One that the outputs hide and the gradients do not, as behind `where`, is a fault of the formula.
    is_refusal = first.is_on_inputs and bool(spoilt) and ("output" in spoilt or first.is_in_backward)
    return NanSource(OUTSIDE_DOMAIN if is_refusal else MADE, first.op)


class _FirstNan:
    """An op handler that finds the first op to give a NaN without being given one."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._inputs, self.op = inputs, ""
        self.is_on_inputs = False  # it is torch's own, and its operands are inputs, as in acos(2)
        self.is_in_backward = False

    def begin_backward(self) -> None:
        self.is_in_backward = not self.op

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if self.op or compat.op_moves_no_data(op):
            return proceed(op, args, kwargs)
        with compat.unobserved():  # before the op, which may work in place
            operands = _floats_in(list(args))
            was_given, are_inputs = _has_nan(operands), all(map(self._is_input, operands))
        result = proceed(op, args, kwargs)
        with compat.unobserved():
            if operands and not was_given and _has_nan(_floats_in(result)):
                self.op = compat.op_name(op)
                self.is_on_inputs = are_inputs and self.op.startswith("aten.")
        return result

    def _is_input(self, operand: torch.Tensor) -> bool:
        values = flat_float64(operand)
        return any(torch.equal(values, each) for each in self._inputs)


def _floats_in(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in nest.tensors_in(value) if is_inexact(tensor) and is_strided(tensor)]


def _has_nan(tensors: Iterable[torch.Tensor]) -> bool:
    return any(bool(torch.isnan(on_cpu(tensor).double()).any()) for tensor in tensors)
