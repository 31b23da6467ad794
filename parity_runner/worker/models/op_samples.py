"""One op of torch's own test table, on a few of its samples. Reproducers copy this file."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_MOST_SAMPLES = 4


class OpSample(nn.Module):
    """Takes the sample's tensors, and keeps its other arguments."""

    def __init__(self, info: Any, sample: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._info, self._dtype = info, dtype
        # These two leave out what a result is free to choose, such as the signs of singular vectors.
        self._call, self._well_defined = info.gradcheck_wrapper, sample.output_process_fn_grad
        leaves, self._nesting = _pytree().tree_flatten((sample.input, sample.args, sample.kwargs))
        self._leaves = [_Given(leaf.requires_grad) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        # It follows the module's dtype and device, which an op that makes a tensor is to be told.
        self.register_buffer("like", torch.zeros(1), persistent=False)

    def forward(self, *tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        leaves = [
            each.taken(next(remaining)) if isinstance(each, _Given) else self._placed(each)
            for each in self._leaves
        ]
        first, args, kwargs = _pytree().tree_unflatten(leaves, self._nesting)
        return self._well_defined(self._call(self._info.op, first, *args, **kwargs))

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
            return self.like.device
        return self.like.dtype if value is self._dtype else value


class _Given:
    def __init__(self, is_differentiable: bool) -> None:
        self._is_differentiable = is_differentiable

    def taken(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._is_differentiable else tensor.detach()


class OpSamples(nn.Module):
    def __init__(self, info: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.has_backward = info.supports_autograd and torch.float64 in info.supported_backward_dtypes("cpu")
        for number, sample in chosen_samples(info, dtype, self.has_backward).items():
            self.add_module(f"sample{number}", OpSample(info, sample, dtype))

    def forward(self, inputs: dict[str, list[torch.Tensor]]) -> dict[str, Any]:
        return {name: sample(*inputs[name]) for name, sample in self.named_children()}


def tensors_of(sample: Any) -> list[torch.Tensor]:
    leaves = _pytree().tree_leaves((sample.input, sample.args, sample.kwargs))
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def chosen_samples(info: Any, dtype: torch.dtype, backward: bool) -> dict[int, Any]:
    """By their numbers in the table: the largest, and others evenly spaced, as their options differ."""
    samples = dict(enumerate(info.sample_inputs("cpu", dtype, requires_grad=backward)))
    sizes = {
        number: sum(tensor.numel() for tensor in tensors_of(sample))
        for number, sample in samples.items()
        if all(tensor.numel() and tensor.layout == torch.strided for tensor in tensors_of(sample))
        and not _names_other_dtype(sample, dtype)
    }
    numbers = [number for number, size in sizes.items() if size > 1] or list(sizes)
    spaced = numbers[::-1][:: -(-len(numbers) // (_MOST_SAMPLES - 1)) or 1]
    return {
        number: samples[number] for number in sorted({*spaced, *sorted(numbers, key=sizes.__getitem__)[-1:]})
    }


def _names_other_dtype(sample: Any, dtype: torch.dtype) -> bool:
    """Such a sample asks for another precision than the one that is to be judged."""
    leaves = _pytree().tree_leaves((sample.args, sample.kwargs))
    return any(isinstance(leaf, torch.dtype) and leaf.is_floating_point and leaf != dtype for leaf in leaves)


def _pytree() -> Any:
    from torch.utils import _pytree  # which old releases lack

    return _pytree
