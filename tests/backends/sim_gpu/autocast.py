"""The commonest entries of CUDA's autocast lists. Unlike the CPU's, they widen norms, softmax and sums."""

import functools

import torch
from host_memory import overload
from torch.utils._pytree import tree_map_only

from .device import all_namespaces, library

NARROWED = "conv1d conv2d conv3d conv_transpose2d.input linear matmul mm bmm addmm baddbmm einsum prelu"
NARROWED += " scaled_dot_product_attention"
WIDENED = "softmax.int log_softmax.int layer_norm group_norm sum sum.dim_IntList exp log rsqrt softplus cdist"
WIDENED += " pow.Tensor_Scalar nll_loss mse_loss"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _cast_and_run(op, dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(dtype or torch.get_autocast_dtype("sim")) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


all_namespaces.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for names, target in ((NARROWED, None), (WIDENED, torch.float32)):
    for name in names.split():
        library.impl(name, functools.partial(_cast_and_run, overload(name), target), "AutocastPrivateUse1")
