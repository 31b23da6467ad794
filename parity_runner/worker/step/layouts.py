"""Where in memory the elements of an input, or of an output's gradient, lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..base import compat, nest
from ..base.tensors import is_real, is_strided, laid_out, on_cpu
from ..protocol.error_hints import unknown_choice
from ..protocol.layout_names import AS_GIVEN, EACH, EXPANDED, LEAST_RANKS, split

_PADDING = 16  # elements, so that rows which were aligned stay so


class Layout(NamedTuple):
    stride: tuple[int, ...]
    offset: int = 0


def ranks_of_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
    """Each input tensor's rank, by position or keyword, as `input_layout` names them."""
    return {name: t.dim() for name, t in nest.tensors_in(nest.packed(args, kwargs)) if is_strided(t)}


class InputLayouts:
    def __init__(self, batch: Any, input_layout: str) -> None:
        """`batch` is (args, kwargs, targets)."""
        self._layout, chosen = split(input_layout)
        names = {name: name.partition(".")[2] for name, _ in nest.tensors_in(batch[:2])}
        if chosen != EACH and chosen not in names.values():
            raise unknown_choice(f"input in input_layout={input_layout}:", chosen, names.values())
        self._moved = [in_batch for in_batch, name in names.items() if chosen in (EACH, name)]

    def of(self, name: str, tensor: torch.Tensor) -> Layout:
        """The layout for the tensor that has this `name` within the batch."""
        if name not in self._moved:
            return Layout(tensor.stride())
        return _layout_of(tensor, self._layout, self._moved.index(name))


def with_gradients_laid_out(output: Any, layout: str) -> Any:
    """The same values, whose gradients reach the model in that layout."""
    if layout == AS_GIVEN:
        return output
    passed: dict[int, torch.Tensor] = {}  # the sum of two gradients would be an ordinary tensor again

    def passed_on(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_real(tensor) and id(tensor) not in passed:
            passed[id(tensor)] = _LaysGradientOut.apply(tensor, layout, len(passed))
        return passed.get(id(tensor), tensor)

    return nest.mapped(output, passed_on)


class _LaysGradientOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, layout: str, position: int) -> torch.Tensor:
        ctx.placing = layout, position
        with compat.unobserved():
            return tensor.clone()  # a loss may work in place, which autograd forbids on a view from here

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        with compat.unobserved():
            values = on_cpu(gradient).contiguous()
            stride, offset = _layout_of(values, *ctx.placing)
            return laid_out(values, stride, gradient.dtype, gradient.device, offset), None, None


def _layout_of(tensor: torch.Tensor, name: str, position: int) -> Layout:
    shape, stride = tuple(tensor.shape), tensor.stride()
    if name == EXPANDED:
        return Layout((0,) * len(shape))
    if name not in LEAST_RANKS or len(shape) < LEAST_RANKS[name]:
        return Layout(stride)
    if name == "transposed":
        swapped = _row_major((*shape[:-2], shape[-1], shape[-2]))
        return Layout((*swapped[:-2], swapped[-1], swapped[-2]))
    if name == "sliced":  # every other element of longer rows, so that no reshape is a view of it
        wider = _row_major((*shape[:-1], 2 * shape[-1] + 1))
        return Layout((*wider[:-1], 2))
    if name == "padded":  # each tensor by another amount, so that none can take another's strides
        return Layout(_row_major((*shape[:-1], shape[-1] + _PADDING * (position + 1))))
    return Layout(stride, 1)  # an offset, which no vector load finds aligned


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape).stride()
