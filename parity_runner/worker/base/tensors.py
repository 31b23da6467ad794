"""Reading and writing tensors' values. Their own device is asked for nothing but copies."""

from __future__ import annotations

import contextlib
import math
import zlib
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch

from . import compat, devices

_WIDEST_VECTOR = 64  # elements


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).split(".")[-1]


def is_complex(tensor: torch.Tensor) -> bool:
    return dtype_name(tensor).startswith("complex")


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or is_complex(tensor)


def is_strided(tensor: torch.Tensor) -> bool:
    special = getattr(tensor, "is_nested", False) or getattr(tensor, "is_quantized", False)
    special = special or is_wrapper(tensor)
    return tensor.layout == torch.strided and not special and tensor.device.type != "meta"


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, as a quantised weight does."""
    return hasattr(tensor, "__tensor_flatten__") and not getattr(tensor, "is_nested", False)


def is_quantized(tensor: torch.Tensor) -> bool:
    return any(inner.element_size() < tensor.element_size() for inner in compat.inner_tensors(tensor))


def is_real(value: Any) -> bool:
    """Whether it is an ordinary tensor of floating-point numbers."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and is_strided(value)


def is_readable(tensor: torch.Tensor) -> bool:
    return is_strided(compat.shard_of(tensor)) or "sparse" in str(tensor.layout)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values as real numbers in strided memory, shared where they already are."""
    values = compat.shard_of(tensor).detach()
    if compat.has_no_memory(values):
        values = values.clone()
    if values.layout != torch.strided:
        values = values.to_dense()
    if is_complex(values):
        values = torch.view_as_real(values.resolve_conj())
    return values.float() if dtype_name(values).startswith("float8") else values


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    values = compat.shard_of(tensor).detach()
    device = devices.of(values.device)
    if device.defers_work:
        values = values.clone()
        device.finish_step()
    return dense(values.cpu())


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The values in row-major order. bfloat16, which numpy lacks, comes as its bits."""
    values = on_cpu(tensor).contiguous()
    if hasattr(values, "resolve_neg"):
        values = values.resolve_neg()
    return (values.view(torch.int16) if dtype_name(values) == "bfloat16" else values).numpy()


def as_numbers(tensor: torch.Tensor) -> np.ndarray:
    """For a file that users open with numpy. bfloat16 comes as float32."""
    values = on_cpu(tensor)
    return (values.float() if dtype_name(values) == "bfloat16" else values).numpy()


def flat_float64(tensor: torch.Tensor) -> torch.Tensor:
    """The values as a float64 vector on the CPU, which may share the tensor's memory."""
    return on_cpu(tensor).double().reshape(-1)


def has_infinity(tensor: torch.Tensor) -> bool:
    return bool((flat_float64(tensor).abs() == math.inf).any())


def is_all_zero(tensor: torch.Tensor) -> bool:
    return not bool((on_cpu(tensor) != 0).any())


def from_array(array: np.ndarray, dtype: str) -> torch.Tensor:
    if dtype == "bfloat16":
        if compat.RELEASE >= (1, 10):
            return torch.from_numpy(array).view(torch.bfloat16)
        array = np.asarray(array.astype(np.int32) << 16).view(np.float32)
    if dtype == "bool" and not hasattr(torch, "bool"):
        array = array.view(np.uint8)
    return torch.from_numpy(array.reshape(-1)).view(array.shape)


def raw_bytes(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8).data


def digest(tensor: torch.Tensor) -> str:
    """A checksum of the values, to tell runs' results apart. It is no defence against tampering."""
    return f"{zlib.crc32(raw_bytes(as_array(tensor))):08x}"


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Set the values in place, unseen by autograd, so that every alias and saved copy follows."""
    target = dense(compat.shard_of(tensor).data)
    for dim in range(target.dim()):
        if target.size(dim) > 1 and target.stride(dim) == 0:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    if devices.of(values.device).defers_work:
        values = on_cpu(values)  # or both would share one buffer, which XLA gives away when either changes
    with compat.writable(target):
        # MPS cannot move and cast to float64 in one call.
        target.copy_(
            values.cpu() if target.device.type == "cpu" else values.to(target.dtype).to(target.device)
        )


@contextlib.contextmanager
def holding(tensors: Mapping[Any, torch.Tensor], values: Mapping[Any, torch.Tensor]) -> Iterator[None]:
    """Give some of the tensors other values for a while."""
    originals = {name: on_cpu(tensors[name]).clone() for name in values}
    try:
        for name, value in values.items():
            overwrite(tensors[name], value)
        yield
    finally:
        for name, value in originals.items():
            overwrite(tensors[name], value)


def laid_out(
    values: torch.Tensor, stride: Any, dtype: torch.dtype, device: torch.device, offset: int = 0
) -> torch.Tensor:
    """A new tensor of these values with the given strides, since some faults show only with them."""
    if str(dtype).startswith("torch.complex"):
        return torch.view_as_complex(values.contiguous()).to(dtype).to(device).clone()
    shape = tuple(values.shape)
    if (
        stride is None
        or values.numel() == 0
        or not shape
        or (tuple(stride) == values.stride() and not offset)
    ):
        return values.to(dtype).clone().to(device)
    memory = torch.zeros(offset + max(values.numel(), extent_of(shape, stride)), dtype=dtype)
    overwrite(memory.as_strided(shape, tuple(stride), offset), values)
    return memory.to(device).as_strided(shape, tuple(stride), offset).detach()


def extent_of(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage a tensor spans, gaps included."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride))


def offset_of(tensor: torch.Tensor) -> int:
    """The tensor's offset into its storage, as far as that bears on alignment."""
    return int(tensor.storage_offset()) % _WIDEST_VECTOR if is_strided(tensor) else 0


def copy_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A copy on `device`, with the same strides and alignment."""
    return laid_out(on_cpu(tensor), tensor.stride(), tensor.dtype, device, offset_of(tensor))


def copy_in_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Its dense values, contiguous and on its device."""
    values = dense(tensor)
    return values.new_empty(values.shape, dtype=torch.float64).copy_(values)


def random_like(tensor: torch.Tensor, generator: np.random.RandomState) -> torch.Tensor:
    """Uniform in [-1, 1), float32, on the CPU. Drawn by numpy, so the same in every release."""
    count = tensor.numel()
    draws = np.frombuffer(generator.bytes(2 * count), "<i2") if count else np.zeros(0)
    return torch.from_numpy(np.multiply(draws, 2.0**-15, dtype=np.float32)).view(tensor.shape)
