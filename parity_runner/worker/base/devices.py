"""What each kind of device needs and offers."""

from __future__ import annotations

import importlib
import os
import re
from typing import Any, Callable

import torch

from . import compat

_FIRST_WITH_TF32 = (8, 0)  # Ampere
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|allocate memory|_ALLOC(ATION)?_FAILED|ErrorMemoryAllocation"
    # cuBLAS and cuDNN say this when there is no room for their handle.
    r"|_NOT_INITIALIZED when calling `\w+Create|CUDNN_STATUS_NOT_INITIALIZED",
    re.IGNORECASE,
)


class Device:
    """Any device. Questions go to its own module, such as `torch.cuda`, where that has the function."""

    defers_work = False  # it computes nothing before `finish_step`

    def __init__(self, place: torch.device) -> None:
        self.place, self.module = place, _module_of(place)

    def start(self) -> None:
        """Called before the first tensor is put on the device."""

    def seed(self, seed: int) -> None:
        """Seed the device's generator, if `torch.manual_seed` does not."""

    def wait(self) -> None:
        """A GPU reports a kernel's error only when it is waited for."""
        if hasattr(self.module, "synchronize"):
            self.module.synchronize()

    def finish_step(self) -> None:
        self.wait()

    def free_memory(self) -> None:
        if hasattr(self.module, "empty_cache") and not self.is_broken:
            self.module.empty_cache()

    @property
    def is_broken(self) -> bool:
        """After an illegal access or a device-side assert, all that the process asks of a GPU fails."""
        try:
            self.wait()
        except RuntimeError:
            return True
        return False

    def ran_out_of_memory(self, error: Exception) -> bool:
        """On a broken device, cuBLAS and cuDNN fail in the same words as on a full one."""
        says_so = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
        return bool(says_so) and not self.is_broken

    @property
    def may_fall_back(self) -> bool:
        """Whether its backend may run an op on the CPU, for want of a kernel."""
        return self.place.type not in ("cpu", "cuda")

    @property
    def cuda_capability(self) -> tuple[int, int] | None:
        """Such as (8, 0). A device that reports a capability is taken to obey CUDA's switches."""
        has_one = hasattr(self.module, "get_device_capability")
        found = self.module.get_device_capability(self.place.index) if has_one else None
        return found if isinstance(found, tuple) else None

    @property
    def has_tf32(self) -> bool:
        """Whether the device can compute float32 products in TF32, if the switches allow it."""
        is_recent = (self.cuda_capability or (0, 0)) >= _FIRST_WITH_TF32
        return is_recent and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    def random_state(self) -> bytes:
        """The states of the CPU's generator and of this device's."""
        owners = [owner for owner in (torch, self.module) if hasattr(owner, "get_rng_state")]
        return b"".join(owner.get_rng_state().numpy().tobytes() for owner in owners)

    def run_noting_draws(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The result of `run`, and whether it drew random numbers."""
        before = self.random_state()
        return run(), self.random_state() != before


class _Lazy(Device):
    defers_work = True

    def start(self) -> None:
        compat.start_lazy_backend()

    def finish_step(self) -> None:
        torch._lazy.mark_step()  # type: ignore[attr-defined]


class _Xla(Device):
    defers_work = True

    def start(self) -> None:
        importlib.import_module("torch_xla")

    def seed(self, seed: int) -> None:
        importlib.import_module("torch_xla").manual_seed(seed)

    def finish_step(self) -> None:
        # Ending a step moves the generator on, and an observed run ends many more than a plain one.
        model = importlib.import_module("torch_xla.core.xla_model")
        state = model.get_rng_state()
        importlib.import_module("torch_xla").sync(wait=True)
        model.set_rng_state(state)


_SPECIAL = {"lazy": _Lazy, "xla": _Xla}


def of(place: torch.device) -> Device:
    return _SPECIAL.get(place.type, Device)(place)


def _module_of(place: torch.device) -> Any:
    """None for the CPU, which needs nothing, and for a device that has no module."""
    if place.type == "cpu" or not hasattr(torch, place.type):
        return None
    return (
        torch.get_device_module(place) if hasattr(torch, "get_device_module") else getattr(torch, place.type)
    )


def spoilt_by_fork(even_if_absent: bool) -> bool:
    """In a forked process: whether its parent had started a GPU's driver, which no child can then use."""
    backends = [getattr(torch, name, None) for name in ("cuda", "xpu", "mtia")]
    return any(
        backend._is_in_bad_fork() and (even_if_absent or backend.is_available())
        for backend in backends
        if backend is not None and hasattr(backend, "_is_in_bad_fork")
    )
