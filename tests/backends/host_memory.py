"""Tensors of a PrivateUse1 device whose memory is really the CPU's, with real storages, strides and views."""

import functools

import torch

aten = torch.ops.aten
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def on_device(tensor):
    """A device tensor over the same memory, which its storage keeps alive."""
    memory, device = tensor.untyped_storage(), torch.device(torch._C._get_privateuse1_backend_name(), 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.memory = memory
    result = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, result, storage, *layout)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().memory, *layout)


def register_memory_ops(library, views, on_allocation=lambda tensor: None, on_copy=lambda: None):
    """Allocation, copies, and the `views`, for which the CPU's kernels touch only sizes and strides."""

    def allocated(tensor):
        on_allocation(tensor)
        return on_device(tensor)

    def empty(size, *, dtype=None, memory_format=None, **_placement):
        return allocated(torch.empty(size, dtype=dtype, memory_format=memory_format))

    def empty_strided(size, stride, *, dtype=None, **_placement):
        return allocated(torch.empty_strided(size, stride, dtype=dtype))

    def copy_from(source, destination, non_blocking=False):
        on_copy()
        on_host(destination).copy_(on_host(source))
        return destination

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    for name in views:
        library.impl(name, functools.partial(overload(name).redispatch, CPU_KEY), "PrivateUse1")
