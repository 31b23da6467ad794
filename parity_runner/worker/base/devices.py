"""What a device needs and offers, asked of its own module, such as `torch.cuda`."""

from __future__ import annotations

import re
from typing import Any

import torch

_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|allocate memory|_ALLOC(ATION)?_FAILED|ErrorMemoryAllocation"
    # cuBLAS and cuDNN say this when there is no room for their handle.
    r"|_NOT_INITIALIZED when calling `\w+Create|CUDNN_STATUS_NOT_INITIALIZED",
    re.IGNORECASE,
)


def backend_of(device: torch.device) -> Any:
    """None for the CPU, and for a device that has no module."""
    return None if device.type == "cpu" else getattr(torch, device.type, None)


def wait_for(device: torch.device) -> None:
    """A GPU reports a kernel's error only when it is waited for."""
    backend = backend_of(device)
    if hasattr(backend, "synchronize"):
        backend.synchronize()


def finish_pending_work(device: torch.device) -> None:
    """A lazy device computes nothing before the end of a step."""
    if device.type == "lazy":
        torch._lazy.mark_step()  # type: ignore[attr-defined]
    wait_for(device)


def is_broken(device: torch.device) -> bool:
    """After an illegal access or a device-side assert, all that the process asks of a GPU fails."""
    try:
        wait_for(device)
    except RuntimeError:
        return True
    return False


def empty_cache(device: torch.device) -> None:
    backend = backend_of(device)
    if hasattr(backend, "empty_cache") and not is_broken(device):
        backend.empty_cache()


def is_out_of_memory(error: Exception, device: torch.device) -> bool:
    """On a broken device, cuBLAS and cuDNN fail in the same words as on a full one."""
    says_so = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
    return bool(says_so) and not is_broken(device)


def cuda_capability(device: torch.device) -> tuple[int, int] | None:
    """A device that reports one is taken to obey CUDA's switches."""
    backend = backend_of(device)
    found = backend.get_device_capability(device.index) if hasattr(backend, "get_device_capability") else None
    return found if isinstance(found, tuple) else None


def random_state(device: torch.device) -> bytes:
    """Of the CPU's generator and the device's."""
    owners = [owner for owner in (torch, backend_of(device)) if hasattr(owner, "get_rng_state")]
    return b"".join(owner.get_rng_state().numpy().tobytes() for owner in owners)


def spoilt_by_fork(even_if_absent: bool) -> bool:
    """In a forked process: whether its parent had started a GPU's driver, which no child can then use."""
    backends = [getattr(torch, name, None) for name in ("cuda", "xpu", "mtia")]
    return any(
        backend._is_in_bad_fork() and (even_if_absent or backend.is_available())
        for backend in backends
        if backend is not None and hasattr(backend, "_is_in_bad_fork")
    )
