"""An engine's dump: an .npz or .safetensors file, or a folder of .npy files. No code from it runs."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path
from typing import Iterator

import numpy as np
import torch

from ..base.tensors import dtype_name
from ..models.tensor_files import read_tensors, to_tensor
from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from ..protocol.ports import value_key
from .port import Port, is_numeric

MOST_ARRAYS = 100_000


def run(port: Port) -> None:
    path, limit_gb = port.path, port.job.max_trace_gb
    readers = {".npz": _in_archive, ".safetensors": _in_safetensors, ".npy": _in_folder}
    read = _in_folder if path.is_dir() else readers.get(path.suffix.lower())
    if read is None:
        raise SetupError(
            f"model=arrays reads an .npz or .safetensors file, or a folder of .npy files, and not {path}."
        )
    dtypes = set()
    for name, tensor in read(path, limit_gb):
        port.writer.add(value_key(name), tensor)
        dtypes.add(dtype_name(tensor))
    if not dtypes:
        raise SetupError(f"{path} holds no array of numbers.")
    if dtypes & {"int16", "uint16"}:
        port.reply.notes.append(
            "Its 16-bit integers were read as integers. If they are the bits of bfloat16 values, "
            "save them as array.view('V2')."
        )


def _refuse_too_much(path: Path, sizes: list[int], limit_gb: float) -> None:
    """Judged by the sizes in its list of contents, so that nothing has to be unpacked."""
    if len(sizes) > MOST_ARRAYS:
        raise SetupError(f"{path} holds {len(sizes):,} arrays, and the limit is {MOST_ARRAYS:,}.")
    if sum(sizes) > limit_gb * 1e9:
        raise SetupError(
            f"{path} holds {sum(sizes) / 1e9:.3g} GB of arrays, which is over max_trace_gb={limit_gb:g}. "
            "Dump a smaller batch, or raise the limit."
        )


def _in_order(name: str) -> list[tuple[int, str]]:
    """So that `node_10` comes after `node_9`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)]


def _is_hidden(name: str) -> bool:
    """File managers and archivers leave files of their own, such as `._a.npy`."""
    return any(part.startswith(".") for part in name.split("/")[-1:]) or "__MACOSX/" in name


def _numbers_in(file: object, label: str) -> torch.Tensor | None:
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[arg-type]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise SetupError(
            f"{label} holds pickled objects, and loading those could run code. Save arrays of numbers alone."
        ) from None
    return to_tensor(array) if is_numeric(array) else None


def _in_archive(path: Path, limit_gb: float) -> Iterator[tuple[str, torch.Tensor]]:
    with as_setup_error(f"Cannot read {path}, which is damaged or is not an .npz file"):
        archive = zipfile.ZipFile(path)
    with archive:
        members = [
            m for m in archive.infolist() if m.filename.endswith(".npy") and not _is_hidden(m.filename)
        ]
        _refuse_too_much(path, [member.file_size for member in members], limit_gb)
        for member in members:
            name = member.filename[: -len(".npy")]
            with as_setup_error(f"Cannot read {name!r} in {path}, which is damaged"), archive.open(
                member
            ) as file:
                tensor = _numbers_in(file, f"{name!r} in {path}")
            yield from [] if tensor is None else [(name, tensor)]


def _in_folder(path: Path, limit_gb: float) -> Iterator[tuple[str, torch.Tensor]]:
    folder, found = (path, path.rglob("*")) if path.is_dir() else (path.parent, iter([path]))
    files = {
        file.relative_to(folder).as_posix()[: -len(".npy")]: file
        for file in found
        if file.suffix.lower() == ".npy" and not _is_hidden(file.relative_to(folder).as_posix())
    }
    with as_setup_error(f"Cannot read {path}"):
        _refuse_too_much(path, [file.stat().st_size for file in files.values()], limit_gb)
    for name in sorted(files, key=_in_order):
        with as_setup_error(f"Cannot read {files[name]}, which is damaged"), files[name].open("rb") as file:
            tensor = _numbers_in(file, str(files[name]))
        yield from [] if tensor is None else [(name, tensor)]


def _in_safetensors(path: Path, limit_gb: float) -> Iterator[tuple[str, torch.Tensor]]:
    _refuse_too_much(path, [path.stat().st_size], limit_gb)
    tensors = read_tensors(path)
    _refuse_too_much(path, [0] * len(tensors), limit_gb)
    return ((name, tensors[name]) for name in sorted(tensors, key=_in_order))
