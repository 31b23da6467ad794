"""Reads named tensors from .safetensors, .npz and torch files, without running code from them."""

from __future__ import annotations

import inspect
import json
import mmap
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.tensors import from_array
from ..protocol.error_hints import as_setup_error, did_you_mean, unknown_choice
from ..protocol.errors import SetupError

SAFETENSORS_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<i2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def existing_path(text: str, key: str) -> Path:
    path = Path(text).expanduser().absolute()
    if path.exists():
        return path
    siblings = [entry.name for entry in path.parent.glob(f"*{path.suffix}")]
    raise SetupError(f"{key}: {path} does not exist.{did_you_mean(path.name, siblings)}")


def read_tensors(path: Path) -> Any:
    """A dict of tensors, or whatever nest of tensors and plain values a torch file holds."""
    readers = {".safetensors": _read_safetensors, ".npz": _read_npz}
    with as_setup_error(f"Cannot read {path}"):
        return readers.get(path.suffix, _read_torch_file)(path)


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    # The format is a JSON header and raw bytes. Old interpreters do not have its library.
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size + 8 > path.stat().st_size:
            raise ValueError("it is truncated, or is not a safetensors file")
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[8 + header_size :]
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in SAFETENSORS_DTYPES:
                raise unknown_choice(f"dtype in {path}:", entry["dtype"], SAFETENSORS_DTYPES)
            start, end = entry["data_offsets"]
            if len(data) < end:
                raise ValueError(f"it is truncated inside {name!r}")
            array = np.frombuffer(data[start:end], SAFETENSORS_DTYPES[entry["dtype"]])
            array = np.require(array, requirements="A").reshape(entry["shape"])
            tensors[name] = from_array(array, "bfloat16") if entry["dtype"] == "BF16" else _to_tensor(array)
        return tensors


def _read_npz(path: Path) -> dict[str, torch.Tensor]:
    with np.load(str(path), allow_pickle=False) as archive:
        return {name: _to_tensor(archive[name]) for name in archive.files}


def _read_torch_file(path: Path) -> Any:
    if "weights_only" not in inspect.signature(torch.load).parameters:
        raise SetupError(
            f"torch {torch.__version__} cannot read {path} without running code from it. "
            "Save the tensors as .safetensors or .npz."
        )
    try:
        return torch.load(str(path), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(
            f"{path} is not a file of plain tensors, and loading anything else could run code. "
            "Save model.state_dict() or a dict of tensors, or use .safetensors or .npz."
        ) from error


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == np.bool_ and not hasattr(torch, "bool"):
        array = array.astype(np.uint8)
    return torch.from_numpy(array)
