"""One op of torch's own test table, on a few of its samples. Reproducers copy this file."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_MOST_TRIED = 60
_MOST_KEPT = 4
_NOISE = 1e-12  # a gradient below this is zero, but for float64's round-off


class OpSample(nn.Module):
    """Takes the sample's tensors, and keeps its other arguments."""

    def __init__(self, info: Any, sample: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._info, self._dtype = info, dtype
        self._leaves, self._nesting = _pytree().tree_flatten((sample.input, sample.args, sample.kwargs))
        self._well_defined = sample.output_process_fn_grad  # it drops what is arbitrary, such as a sign
        self.tensors = [leaf.detach() for leaf in self._leaves if torch.is_tensor(leaf)]
        self.differentiable = [leaf.requires_grad for leaf in self._leaves if torch.is_tensor(leaf)]
        # It follows the module's dtype and device, which an op that makes a tensor has to be told.
        self.register_buffer("like", torch.zeros(1, dtype=torch.float64), persistent=False)

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = (tensor if has else tensor.detach() for tensor, has in zip(tensors, self.differentiable))
        leaves = [next(given) if torch.is_tensor(leaf) else self._placed(leaf) for leaf in self._leaves]
        first, args, kwargs = _pytree().tree_unflatten(leaves, self._nesting)
        output = self._well_defined(self._info.gradcheck_wrapper(self._info.op, first, *args, **kwargs))
        # An op that returns its input has given an answer too.
        return output.clone() if output is first and torch.is_tensor(output) else output

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
            return self.like.device
        return self.like.dtype if value is self._dtype else value

    def make_telling(self) -> bool:
        """Try the sample in float64, and mend its NaNs if possible. Returns whether it can be judged."""
        inputs, outputs = self._in_float64()
        if _is_much_nan(outputs):  # many samples lie half outside their op's domain
            self.tensors = [each.abs() if each.is_floating_point() else each for each in self.tensors]
            inputs, outputs = self._in_float64()
        floats = [output for output in outputs if output.is_floating_point()]
        for output in (output for output in floats if output.requires_grad):
            output.backward(torch.linspace(1, 2, output.numel()).view(output.shape), retain_graph=True)
        self.differentiable = [t.grad is not None and bool((t.grad.abs() > _NOISE).any()) for t in inputs]
        is_wide = all(output.dtype == torch.float64 for output in floats)
        return is_wide and not _is_much_nan(outputs) and (not outputs or any(t.numel() for t in outputs))

    def _in_float64(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        inputs = [each.double() if each.is_floating_point() else each for each in self.tensors]
        inputs = [each.clone().requires_grad_(has) for each, has in zip(inputs, self.differentiable)]
        outputs = filter(torch.is_tensor, _pytree().tree_leaves(self(*(each.clone() for each in inputs))))
        return inputs, [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in outputs]


def _is_much_nan(tensors: list[torch.Tensor]) -> bool:
    return any(3 * int(tensor.isnan().sum()) > tensor.numel() for tensor in tensors)


class OpSamples(nn.Module):
    """Its children are named by their numbers among the op's samples."""

    def __init__(self, info: Any, dtype: torch.dtype) -> None:
        super().__init__()
        has_backward = info.supports_autograd and torch.float64 in info.supported_backward_dtypes("cpu")
        given = info.sample_inputs("cpu", dtype, requires_grad=has_backward)
        samples = {number: OpSample(info, sample, dtype) for number, sample in enumerate(given)}
        sizes = {number: sum(t.numel() for t in sample.tensors) for number, sample in samples.items()}
        telling = [number for number in samples if sizes[number] > 1] or list(samples)
        usable = [number for number in _spaced(telling, _MOST_TRIED) if _is_usable(samples[number])]
        # The largest, and others from all along the list, as their options differ.
        for number in sorted({*sorted(usable, key=sizes.__getitem__)[-1:], *_spaced(usable, _MOST_KEPT - 1)}):
            self.add_module(f"sample{number}", samples[number].to(dtype))

    def forward(self, inputs: dict[str, list[torch.Tensor]]) -> dict[str, Any]:
        return {name: sample(*inputs[name]) for name, sample in self.named_children()}


def _is_usable(sample: OpSample) -> bool:
    try:
        return all(tensor.layout == torch.strided for tensor in sample.tensors) and sample.make_telling()
    except (RuntimeError, TypeError, ValueError):  # so the reference could not run it
        return False


def _spaced(numbers: list[int], most: int) -> list[int]:
    return numbers[::-1][:: -(-len(numbers) // most) or 1]


def _pytree() -> Any:
    from torch.utils import _pytree  # which old releases lack

    return _pytree
