"""Reads .safetensors in the interpreter of an old release, for which the library is not built."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from ..protocol.error_hints import unknown_choice

_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """bfloat16 is widened to float32."""
    content = np.memmap(str(path), np.uint8, mode="c")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    if start > len(content):
        raise ValueError("it is truncated, or is not a safetensors file")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise unknown_choice(
                f"dtype in {path}, without the safetensors package:", entry["dtype"], _DTYPES
            )
        first, end = (start + offset for offset in entry["data_offsets"])
        if end > len(content):
            raise ValueError(f"it is truncated inside {name!r}")
        array = np.frombuffer(content[first:end].copy(), _DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        arrays[name] = array.reshape(entry["shape"])
    return arrays
