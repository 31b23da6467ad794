"""Reads tensors from safetensors, numpy and torch files, without running code from them."""

from __future__ import annotations

import json
import os
import pickle
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base import compat
from ..base.tensors import from_array
from ..protocol.builds import DRIVERS_PYTHON
from ..protocol.error_hints import as_setup_error, did_you_mean
from ..protocol.errors import SetupError
from . import plain_safetensors

_FIRST_SAFE_RELEASE = (2, 6)  # before it, `weights_only=True` can run code too (CVE-2025-32434)
_COPY = """import sys, torch
contents = torch.load(sys.argv[1], map_location="cpu", weights_only=True)
torch.save(contents, sys.argv[2], _use_new_zipfile_serialization=False)"""
_SHARDS = ".index.json"  # the ending of a list of shards, as Hugging Face writes it


def existing_path(text: str | None, key: str) -> Path:
    assert text is not None
    path = Path(text).expanduser().absolute()
    if path.exists():
        return path
    siblings = [entry.name for entry in path.parent.glob(f"*{path.suffix}")]
    raise SetupError(f"{key}: {path} does not exist.{did_you_mean(path.name, siblings)}")


def read_tensors(path: Path) -> Any:
    """A dict of tensors, or whatever nest of tensors and plain values the file holds."""
    readers = {".safetensors": _read_safetensors, ".npz": _read_npz, ".npy": _read_npy, ".json": _read_shards}
    with as_setup_error(f"Cannot read {path}"):
        if path.is_dir():
            return read_tensors(_checkpoint_in(path))
        return readers.get(path.suffix.lower(), _read_torch_file)(path)


def _checkpoint_in(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    for ending in (f".safetensors{_SHARDS}", _SHARDS, ".safetensors"):
        found = [file for file in files if file.name.lower().endswith(ending)]
        if len(found) == 1:
            return _without_leftovers(found[0]) if ending.endswith(_SHARDS) else found[0]
    raise SetupError(f"{folder} is a folder, with no single *{_SHARDS} or .safetensors file. Name the file.")


def _without_leftovers(index: Path) -> Path:
    """Saving into one folder twice, whole and in shards, leaves the older whole file or list behind."""
    whole = index.with_name(index.name[: -len(_SHARDS)])
    if whole.exists():
        raise SetupError(f"{index.parent} holds both {whole.name} and {index.name}. Delete the older one.")
    return index


def _read_shards(index: Path) -> dict[str, torch.Tensor]:
    shard_of = json.loads(index.read_bytes()).get("weight_map")
    if not shard_of:
        raise ValueError("it has no weight_map, so it is not a list of shards")
    tensors: dict[str, torch.Tensor] = {}
    for name in sorted(set(shard_of.values())):
        tensors.update(read_tensors(existing_path(str(index.parent / name), f"A shard of {index.name}")))
    return tensors


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        from safetensors.torch import load_file
    except (ImportError, AttributeError):  # another interpreter, which needs only torch and numpy
        return {name: to_tensor(array) for name, array in plain_safetensors.read_arrays(path).items()}
    with as_setup_error(f"Cannot read {path}, which is truncated or is not a safetensors file"):
        return load_file(str(path))


def _read_npz(path: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    with np.load(str(path), allow_pickle=False) as archive:
        for name in archive.files:
            with as_setup_error(f"Cannot read {name!r} in {path}"):
                tensors[name] = to_tensor(archive[name])
    return tensors


def _read_npy(path: Path) -> torch.Tensor:
    return to_tensor(np.load(str(path), allow_pickle=False))


def _read_torch_file(path: Path) -> Any:
    if compat.RELEASE < _FIRST_SAFE_RELEASE:
        return _read_by_the_drivers_torch(path)
    try:
        return torch.load(str(path), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _refusal(path, str(error)) from error


def _read_by_the_drivers_torch(path: Path) -> Any:
    """Have the driver's newer torch read the file safely and save it again. Only that copy is unpickled."""
    python = os.environ.get(DRIVERS_PYTHON)
    if not python:
        raise SetupError(
            f"torch {torch.__version__} cannot read {path} without running code from it. "
            "Save the tensors as .safetensors or .npz."
        )
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "copy.pt")
        done = subprocess.run([python, "-E", "-c", _COPY, str(path), copy], capture_output=True, text=True)
        if done.returncode:
            raise _refusal(path, done.stderr)
        return torch.load(copy, map_location="cpu")


def _refusal(path: Path, error: str) -> SetupError:
    refused = re.search(r"GLOBAL (\S+)", error)
    what = f"holds an object of {refused.group(1)}" if refused else "is not a file of plain tensors"
    return SetupError(
        f"{path} {what}, and loading anything but tensors and plain values could run code. "
        "Save model.state_dict() or a dict of tensors, or use .safetensors or .npz."
    )


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V" and array.dtype.itemsize == 2:  # numpy stores bfloat16 as two bare bytes
        return from_array(np.array(array, order="C").view(np.int16), "bfloat16")
    if array.dtype.kind == "V":  # float8 and the like, which ml_dtypes can convert
        array = array.astype(np.float32)
    if array.dtype == np.bool_ and not hasattr(torch, "bool"):
        array = array.astype(np.uint8)
    if array.dtype.kind == "u" and array.dtype.itemsize > 1 and not hasattr(torch, "uint16"):
        array = array.astype(np.int64)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
