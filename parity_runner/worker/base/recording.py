"""A recording on disk: raw tensors in one file, and a JSON line about each in another.

Both are written unbuffered as the run goes, so all that came before a crash can be read.
"""

from __future__ import annotations

import functools
import json
import mmap
import os
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ..protocol.codec import decoded, encoded
from ..protocol.errors import NotRecorded, SetupError
from ..protocol.keys import CallId, Key
from ..protocol.migrations import migrate_calls
from ..protocol.records import CallRecord, RecordingHeader, UpdateHeader, WorkloadHeader
from ..protocol.trace import CAPTURE, INDEX, TENSORS
from .shorthand import RULES, Shorthand, bits_of
from .tensors import as_array, dtype_name, from_array, is_strided, raw_bytes

Header = TypeVar("Header")

_ALIGNMENT = 64
_MAP_FROM_BYTES = 1 << 18
_STORED_AS = {"bfloat16": "int16"}


class Writer:
    def __init__(self, folder: str, limit_gb: float = float("inf")) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder, self._limit_gb = folder, limit_gb
        self._data = open(os.path.join(folder, TENSORS), "wb", buffering=0)  # noqa: SIM115
        self._index = open(os.path.join(folder, INDEX), "wb", buffering=0)  # noqa: SIM115
        self.size = 0
        self._shorthand = Shorthand(functools.partial(_read, self._data.name))
        self._entries: dict[Key, dict[str, Any]] = {}

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._data.close()
        self._index.close()

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def add(self, key: Key, tensor: torch.Tensor, **details: Any) -> None:
        array = as_array(tensor)
        if self.size + array.nbytes > self._limit_gb * 1e9:
            raise SetupError(
                f"The trace passed max_trace_gb={self._limit_gb:g}. Lower batch_size or raise the limit."
            )
        entry: dict[str, Any] = {
            "dtype": "bfloat16" if dtype_name(tensor) == "bfloat16" else array.dtype.name,
            "shape": list(array.shape),
            "stride": list(tensor.stride()) if is_strided(tensor) else None,
            "offset": self.size,
        }
        is_large = array.nbytes >= _MAP_FROM_BYTES and tensor.is_floating_point()
        made = (
            self._shorthand.for_tensor(array, self.size, self._offset_of(key.differentiated))
            if is_large
            else None
        )
        padding = -array.nbytes % _ALIGNMENT
        self.size += array.nbytes + padding
        if made:  # it leaves a hole in the file, which takes no room
            entry["made"] = made
            self._data.seek(self._data.truncate(self.size))
        else:
            self._write(self._data, raw_bytes(array))
            self._write(self._data, bytes(padding))
        self._entries[key] = entry
        self.note(tensor=key, **entry, **details)

    def _offset_of(self, key: Key) -> int | None:
        return self._entries[key]["offset"] if key in self._entries else None

    def alias(self, key: Key, original: Key, **details: Any) -> None:
        """Give stored values one more name."""
        self._entries[key] = self._entries[original]
        self.note(tensor=key, alias=True, **self._entries[key], **details)

    def holds(self, key: Key | None, tensor: torch.Tensor) -> bool:
        """Whether the very bits of this tensor are stored under that key."""
        entry = self._entries.get(key) if key else None
        if entry is None or entry["dtype"] != dtype_name(tensor) or entry["shape"] != list(tensor.shape):
            return False
        return np.array_equal(bits_of(_values_of(entry, self._data.name)), bits_of(as_array(tensor)))

    def note(self, **line: Any) -> None:
        self._write(self._index, encoded(line).encode() + b"\n")

    def _write(self, file: Any, data: Any) -> None:
        remaining = memoryview(data)
        try:
            while len(remaining):
                remaining = remaining[file.write(remaining) :]
        except OSError as error:
            raise SetupError(f"Cannot write the trace in {self._folder}: {error.strerror}.") from None


class Recording:
    def __init__(self, folder: str) -> None:
        self._data_path = os.path.join(folder, TENSORS)
        self.entries: dict[Key, dict[str, Any]] = {}
        calls: dict[CallId, dict[str, Any]] = {}
        self._notes: dict[str, Any] = {}
        self._later_arrivals: dict[Key, list[int]] | None = None
        with open(os.path.join(folder, INDEX), "rb") as index:
            lines = [json.loads(line) for line in index if line.endswith(b"\n")]
        for line in lines:
            if "tensor" in line:
                self.entries[Key(*line["tensor"])] = line
            elif "failed_op" in line:
                self._notes.setdefault("failed_ops", []).append(line["failed_op"])
            elif "call" in line:
                calls.setdefault(CallId(*line["call"]), {}).update(line)
            else:
                self._notes.update(line)
        migrate_calls(list(calls.values()), self._notes, Path(folder).parent / CAPTURE)
        self.calls = {call: decoded(CallRecord, fields) for call, fields in calls.items()}
        self.header = decoded(RecordingHeader, self._notes)

    def header_as(self, kind: type[Header]) -> Header:
        return decoded(kind, self._notes)

    @property
    def workload_header(self) -> WorkloadHeader:
        """The header to use if this recording is a trace's workload."""
        return self.header_as(WorkloadHeader)

    @property
    def update_header(self) -> UpdateHeader:
        """The header to use if this recording is a trace's update."""
        return self.header_as(UpdateHeader)

    def call(self, call: CallId) -> CallRecord:
        """The call's record, which is blank if the call was not recorded."""
        return self.calls.get(call) or CallRecord(call)

    def arrivals_of(self, share: Key, is_nested: bool) -> list[int]:
        """The numbers under which this share of a gradient is stored, first those from that kind of pass."""
        if self._later_arrivals is None:
            self._later_arrivals = {}
            for first, number in (key.arrival for key in self.entries):
                if number:
                    self._later_arrivals.setdefault(first, []).append(number)
        numbers = [0] * (share in self.entries) + self._later_arrivals.get(share, [])
        return sorted(
            numbers, key=lambda n: self.entries[share.at_arrival(n)].get("is_nested", False) != is_nested
        )

    @property
    def size(self) -> int:
        return os.path.getsize(self._data_path)

    def get(self, key: Key) -> torch.Tensor | None:
        return self[key] if key in self.entries else None

    def __getitem__(self, key: Key) -> torch.Tensor:
        if key not in self.entries:
            raise NotRecorded(key)
        entry = self.entries[key]
        return from_array(_values_of(entry, self._data_path).reshape(entry["shape"]), entry["dtype"])


def _values_of(entry: dict[str, Any], path: str) -> np.ndarray:
    dtype, count = np.dtype(_STORED_AS.get(entry["dtype"], entry["dtype"])), int(np.prod(entry["shape"]))
    rule, *offsets = entry.get("made") or ["copy", entry["offset"]]
    return RULES[rule](*(bits_of(_read(path, offset, dtype, count)) for offset in offsets)).view(dtype)


def _read(path: str, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    size = count * dtype.itemsize
    with open(path, "rb") as file:
        if size < _MAP_FROM_BYTES:
            file.seek(offset)
            return np.fromfile(file, dtype, count)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(file.fileno(), size + lead, access=mmap.ACCESS_COPY, offset=offset - lead)
        return np.frombuffer(pages, dtype, count, lead)
