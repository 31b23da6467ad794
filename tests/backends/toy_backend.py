"""A young backend for tests: the device `toy`, registered through PrivateUse1 on import (torch 2.10 on).

Its tensors have real storages, strides and views. It has few kernels, no float64, and no fallback to the CPU.
Put this folder on PYTHONPATH, and run with `device=toy imports=[toy_backend]`. Three variables spoil it, and
are read at each call:

    TOY_BACKEND_FAULT=threshold_backward        that op's results are 1% too large
    TOY_BACKEND_FAULT=convolution_backward:1.5  or too large by this factor
    TOY_BACKEND_MISSING=native_batch_norm,mm    those ops raise, as one that has no kernel does
    TOY_BACKEND_ON_CPU=sigmoid                  that op copies its operands to the CPU, as a fallback does
"""

import os

import torch
from host_memory import on_device, on_host, overload, register_memory_ops
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
library = torch.library.Library("aten", "IMPL")

KERNELS = """
    fill_.Scalar zero_ _local_scalar_dense
    add.Tensor add_.Tensor sub.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor sum.dim_IntList mean.dim
    mm addmm relu relu_ threshold_backward sigmoid sigmoid_backward
    convolution convolution_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    native_batch_norm native_batch_norm_backward
    _log_softmax _log_softmax_backward_data nll_loss_forward nll_loss_backward
"""


def refuse_float64(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("the toy device has no float64")


def operand(tensor):
    if tensor.device.type == "cpu" and tensor.dim() > 0:
        raise RuntimeError("Expected all tensors to be on the same device, but found toy:0 and cpu")
    return on_host(tensor)


def compute_kernel(name):
    family = name.partition(".")[0]

    def kernel(*args, **kwargs):
        if family in os.environ.get("TOY_BACKEND_MISSING", "").split(","):
            raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'toy' backend.")
        read = torch.Tensor.cpu if os.environ.get("TOY_BACKEND_ON_CPU") == family else operand
        host_args, host_kwargs = tree_map_only(torch.Tensor, read, (args, kwargs))
        results = overload(name)(*host_args, **host_kwargs)
        faulty, _, factor = os.environ.get("TOY_BACKEND_FAULT", "").partition(":")
        if faulty == family:
            tree_map_only(torch.Tensor, lambda result: spoil(result, float(factor or 1.01)), results)
        return args[0] if family.endswith("_") else tree_map_only(torch.Tensor, on_device, results)

    return kernel


def spoil(result, factor):
    if result.is_floating_point():
        result.mul_(factor)


register_memory_ops(library, ["as_strided", "view", "_reshape_alias"], on_allocation=refuse_float64)
for kernel_name in KERNELS.split():
    library.impl(kernel_name, compute_kernel(kernel_name), "PrivateUse1")
