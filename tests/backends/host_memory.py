"""Tensors of a PrivateUse1 device whose memory is really the CPU's, with real storages, strides and views."""

import functools

import torch

aten = torch.ops.aten
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


class _Placeholder(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)


def _storage_on(device, memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.memory = memory
    return storage


def _empty_on(device, dtype):
    if device.index == 0:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    # torch gives a backend in Python one device. A wrapper may claim another, which has no thread.
    torch._C._set_multithreading_enabled(False)
    with torch._C._DisableTorchDispatch():
        placeholder = torch.Tensor._make_wrapper_subclass(_Placeholder, (0,), dtype=dtype, device=device)
        return torch.Tensor._make_subclass(torch.Tensor, placeholder)


def on_device(tensor, index=0):
    """A device tensor over the same memory, which its storage keeps alive."""
    device = torch.device(torch._C._get_privateuse1_backend_name(), index)
    result, storage = _empty_on(device, tensor.dtype), _storage_on(device, tensor.untyped_storage())
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, result, storage, *layout)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.is_cpu:
        return tensor
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().memory, *layout)


def register_memory_ops(
    library, views, on_allocation=lambda tensor: None, on_copy=lambda *ends: None, index_of=lambda device: 0
):
    """Allocation, copies, and the `views`, for which the CPU's kernels touch only sizes and strides."""

    def allocated(tensor, device):
        on_allocation(tensor)
        return on_device(tensor, index_of(device))

    def empty(size, *, dtype=None, memory_format=None, device=None, **_placement):
        return allocated(torch.empty(size, dtype=dtype, memory_format=memory_format), device)

    def empty_strided(size, stride, *, dtype=None, device=None, **_placement):
        return allocated(torch.empty_strided(size, stride, dtype=dtype), device)

    def clone_storage(storage, clone=torch.UntypedStorage.clone):
        """`copy.deepcopy` calls this, and torch's own would ask for an allocator that there is not."""
        if not hasattr(storage, "memory"):
            return clone(storage)
        return _storage_on(storage.device, clone(storage.memory))

    def copy_from(source, destination, non_blocking=False):
        on_copy(source, destination)
        on_host(destination).copy_(on_host(source))
        return destination

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    torch.UntypedStorage.clone = clone_storage
    for name in views:
        library.impl(name, functools.partial(overload(name).redispatch, CPU_KEY), "PrivateUse1")
