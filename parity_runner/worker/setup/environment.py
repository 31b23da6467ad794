"""Finds the device that a set-up asks for, and describes what a side really ran on."""

from __future__ import annotations

import platform
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base import devices
from ..protocol.error_hints import as_setup_error, did_you_mean, require
from ..protocol.errors import SetupError
from ..protocol.formats import AS_BUILT
from ..protocol.schema import Setup
from .switches import current_values

DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "lazy", "xla")


def import_all(modules: list[str]) -> None:
    for module in modules:
        require(module, f"imports=[{module}]")


def resolve_device(setup: Setup) -> torch.device:
    """The device, ready for use and current. It never falls back to another."""
    import_all(setup.imports)
    device = _parse(setup.device)
    with as_setup_error(f"torch {torch.__version__} cannot start device={device}"):
        devices.of(device).start()
    device = _select(device)
    if setup.dtype != AS_BUILT:
        _check_dtype(setup.dtype, device)
    if setup.autocast:
        _check_autocast(setup.autocast, device)
    return device


def versions() -> dict[str, Any]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    for name in ("torchvision", "timm", "transformers"):
        if name in sys.modules:
            found[name] = str(sys.modules[name].__version__)
    return {**found, "platform": platform.platform()}


def describe(setup: Setup) -> dict[str, Any]:
    """The versions, device and switches, as flat JSON. Call it inside `switches.applied`."""
    device = torch.device(setup.device)
    cpu = getattr(torch.backends, "cpu", None)
    capability = devices.of(device).cuda_capability
    return {
        **versions(),
        "cpu_capability": cpu.get_cpu_capability() if cpu else None,
        "device": setup.device,
        "device_name": _device_name(device),
        "cuda": torch.version.cuda,
        # Asking loads cuDNN and starts CUDA, which a run on another device should not pay for.
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
        "cuda_capability": capability and "{}.{}".format(*capability),
        **current_values(),
    }


def _parse(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except (RuntimeError, TypeError) as error:
        if text.partition(":")[0] in DEVICE_TYPES and re.fullmatch(r"\w+(:\d{1,3})?", text):
            raise SetupError(f"torch {torch.__version__} has no device={text}. Try device=cpu.") from error
        hint = " Did you mean 'cuda'?" if text.startswith("gpu") else did_you_mean(text.lower(), DEVICE_TYPES)
        raise SetupError(
            f"Unknown device {text!r}.{hint} Devices are written like cpu, cuda or cuda:1, "
            "and one from another package needs imports=[that_package]."
        ) from error
    # torch keeps the index in one byte, so that cuda:256 would quietly be cuda:0.
    if ":" in text and str(device.index) != text.partition(":")[2]:
        raise SetupError(f"device={text} does not exist: its index is out of range. Try {device.type}:0.")
    if device.type == "meta":
        raise SetupError("device=meta computes no values, so there is nothing to compare. Try device=cpu.")
    return device


def _select(device: torch.device) -> torch.device:
    """Checks that the device is there, and makes it current."""
    if device.type == "cpu":
        return torch.device("cpu")
    backend = devices.of(device).module
    if hasattr(backend, "is_available") and not backend.is_available():
        cpu_only = device.type == "cuda" and not (torch.version.cuda or getattr(torch.version, "hip", None))
        cause = "was built without CUDA" if cpu_only else f"finds no {device.type} device on this machine"
        raise SetupError(
            f"device={device} is not available: torch {torch.__version__} {cause}. Try device=cpu."
        )
    if device.index is not None and hasattr(backend, "device_count"):
        last = backend.device_count() - 1
        if device.index > last:
            raise SetupError(f"device={device} does not exist: the last one is {device.type}:{last}.")
    with as_setup_error(f"device={device} cannot be used"):
        if device.index is not None and hasattr(backend, "set_device"):
            backend.set_device(device.index)
        # With its index, so that it equals the `.device` of tensors on it.
        return _probe(device, torch.float32).device


def _probe(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.zeros(1, dtype=dtype).to(device)
    except NotImplementedError as error:  # its text goes on to list every dispatch key
        raise RuntimeError(re.split(r"\. |\n", str(error))[0]) from error


def _check_dtype(name: str, device: torch.device) -> None:
    dtype = _dtype(name, "dtype")
    with as_setup_error(f"device={device} cannot hold {name} tensors; try dtype=float32"):
        _probe(device, dtype)


def _check_autocast(name: str, device: torch.device) -> None:
    if not hasattr(torch, "autocast"):
        raise SetupError(
            f"torch {torch.__version__} has no torch.autocast. Use autocast=null, or 1.10 or later."
        )
    dtype = _dtype(name, "autocast")
    # Given a dtype that the device lacks, autocast only warns, and switches itself off.
    with as_setup_error(f"autocast={name} is not available on {device.type}"), warnings.catch_warnings():
        warnings.filterwarnings("error", message="(?s).*Disabling")
        torch.autocast(device.type, dtype=dtype)


def _dtype(name: str, key: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise SetupError(f"torch {torch.__version__} has no {name}, which {key} asks for. Try {key}=float16.")
    return dtype


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
        return name.group(1) if name else platform.processor() or platform.machine()
    backend = devices.of(device).module
    if hasattr(backend, "get_device_name"):
        return str(
            backend.get_device_name(backend.current_device() if device.index is None else device.index)
        )
    return device.type
