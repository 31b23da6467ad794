"""torch's own CUDA kernels, where they behave otherwise than its CPU ones."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .device import fail_later, kernel

_NARROW = (torch.float16, torch.bfloat16)
_scheduler = np.random.default_rng(0)  # another order in each call, and the same orders in each process


def in_any_order(count):
    """The order in which a kernel's blocks happen to finish."""
    return _scheduler.permutation(count).tolist()


@kernel("avg_pool3d", "avg_pool3d_backward", "grid_sampler_2d", "grid_sampler_2d_backward")
def in_float32(op, *args, **kwargs):
    """A GPU kernel widens narrow operands, and rounds once at the end."""
    dtype = next(leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    if dtype not in _NARROW:
        return op(*args, **kwargs)
    results = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda result: result.to(dtype), results)


@kernel("index_select")
def index_select(op, source, dim, index):
    if bool(((index < 0) | (index >= source.size(dim))).any()):
        fail_later("device-side assert triggered")
    return op(source, dim, index.clamp(0, source.size(dim) - 1))


@kernel("binary_cross_entropy")
def binary_cross_entropy(op, given, target, *args):
    if any(bool(((each < 0) | (each > 1)).any()) for each in (given, target)):
        fail_later("device-side assert triggered")
    return op(given.clamp(0, 1), target.clamp(0, 1), *args)


@kernel("histc")
def histc(op, values, *args, **kwargs):
    """It takes integers too, as CUDA's does."""
    return op(values.double(), *args, **kwargs).to(values.dtype)


@kernel("index_add_")
def index_add_(op, total, dim, index, source, **kwargs):
    """Atomic adds: in any order, and each rounded to the dtype."""
    if torch.are_deterministic_algorithms_enabled():
        return op(total, dim, index, source, **kwargs)
    for position in in_any_order(len(index)):
        total.select(dim, index[position]).add_(source.select(dim, position), **kwargs)
    return total


@kernel("index_add")
def index_add(op, total, *args, **kwargs):
    return index_add_(torch.Tensor.index_add_, total.clone(), *args, **kwargs)


@kernel("hardswish")
def hardswish(op, x):
    """Its 1/6 is a float32 constant in every dtype."""
    return x * (x + 3).clamp(0, 6) * float(np.float32(1 / 6)) if x.dtype == torch.float64 else op(x)


@kernel("hardsigmoid")
def hardsigmoid(op, x):
    return (x + 3).clamp(0, 6) * float(np.float32(1 / 6)) if x.dtype == torch.float64 else op(x)
