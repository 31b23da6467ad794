"""A young backend for tests: the device `toy`, registered through PrivateUse1 on import (torch 2.10 on).

Its tensors have real storages, strides and views. It has few kernels, no float64, and no fallback to the CPU.
Put this folder on PYTHONPATH, and run with `device=toy imports=[toy_backend]`. Two variables spoil it, and
are read at each call:

    TOY_BACKEND_FAULT=threshold_backward        that op's results are 1% too large
    TOY_BACKEND_FAULT=convolution_backward:1.5  or too large by this factor
    TOY_BACKEND_MISSING=native_batch_norm       that op raises, as one that has no kernel does
"""

import os

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
DEVICE = torch.device("toy:0")
aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# The CPU's own kernels for these touch only sizes and strides.
VIEWS = "as_strided view _reshape_alias"
KERNELS = """
    fill_.Scalar zero_ _local_scalar_dense
    add.Tensor add_.Tensor sub.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor sum.dim_IntList mean.dim
    mm addmm relu relu_ threshold_backward sigmoid sigmoid_backward
    convolution convolution_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    native_batch_norm native_batch_norm_backward
    _log_softmax _log_softmax_backward_data nll_loss_forward nll_loss_backward
"""


def allocate(size, stride, dtype):
    """A tensor on the device. Its memory is a CPU buffer, which its storage keeps alive."""
    dtype = dtype or torch.get_default_dtype()
    if dtype == torch.float64:
        raise TypeError("the toy device has no float64")
    memory = torch.empty_strided(size, stride, dtype=dtype).untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, tensor, storage, 0, size, stride)
    return tensor


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.device.type == "cpu":
        return tensor
    memory = tensor.untyped_storage().memory
    return torch.empty(0, dtype=tensor.dtype).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def on_device(tensor):
    result = allocate(tensor.shape, tensor.stride(), tensor.dtype)
    on_host(result).copy_(tensor)
    return result


def operand(tensor):
    if tensor.device.type == "cpu" and tensor.dim() > 0:
        raise RuntimeError("Expected all tensors to be on the same device, but found toy:0 and cpu")
    return on_host(tensor)


def empty(size, *, dtype=None, memory_format=None, **_placement):
    layout = torch.empty(size, device="meta", memory_format=memory_format)
    return allocate(size, layout.stride(), dtype)


def empty_strided(size, stride, *, dtype=None, **_placement):
    return allocate(size, stride, dtype)


def copy_from(source, destination, non_blocking=False):
    on_host(destination).copy_(on_host(source))
    return destination


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def view_kernel(name):
    return lambda *args: overload(name).redispatch(CPU_KEY, *args)


def compute_kernel(name):
    family = name.partition(".")[0]

    def kernel(*args, **kwargs):
        if os.environ.get("TOY_BACKEND_MISSING") == family:
            raise NotImplementedError(f"Could not run 'aten::{name}' with arguments from the 'toy' backend.")
        host_args, host_kwargs = tree_map_only(torch.Tensor, operand, (args, kwargs))
        results = overload(name)(*host_args, **host_kwargs)
        faulty, _, factor = os.environ.get("TOY_BACKEND_FAULT", "").partition(":")
        if faulty == family:
            tree_map_only(torch.Tensor, lambda result: spoil(result, float(factor or 1.01)), results)
        return args[0] if family.endswith("_") else tree_map_only(torch.Tensor, on_device, results)

    return kernel


def spoil(result, factor):
    if result.is_floating_point():
        result.mul_(factor)


library.impl("empty.memory_format", empty, "PrivateUse1")
library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")
for view_name in VIEWS.split():
    library.impl(view_name, view_kernel(view_name), "PrivateUse1")
for kernel_name in KERNELS.split():
    library.impl(kernel_name, compute_kernel(kernel_name), "PrivateUse1")
