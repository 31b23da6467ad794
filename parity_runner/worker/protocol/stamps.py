"""Fingerprints of the files that a worker imported, to tell later whether any has changed."""

from __future__ import annotations

import hashlib
import os
from importlib.machinery import all_suffixes

NO_MODULE = "no module"  # for `folder/name`, where an import looked in vain
UNKNOWN = "unknown"  # for a file that may have been edited since it was read; it never matches

_GONE = "gone"
_DIGEST = "sha256 "
_LARGEST_READ = 1 << 22
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(path: str) -> bool:
    return "-packages" + os.sep in path + os.sep or (path + os.sep).startswith(_STANDARD_LIBRARY)


def stamp_of(path: str) -> str:
    """A content hash, which survives a git checkout. Installed or large files get their size and time."""
    try:
        return _size_and_time(path) if is_installed(path) or _is_large(path) else _digest(path)
    except OSError:
        return _GONE


def still_holds(path: str, stamp: str) -> bool:
    if stamp == NO_MODULE:
        return not _is_module(path)
    try:
        return stamp == (_digest(path) if stamp.startswith(_DIGEST) else _size_and_time(path))
    except OSError:
        return stamp == _GONE


def _is_large(path: str) -> bool:
    return os.path.getsize(path) > _LARGEST_READ


def _size_and_time(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return _DIGEST + hashlib.sha256(file.read()).hexdigest()[:24]


def _is_module(stem: str) -> bool:
    endings = [*all_suffixes(), os.sep + "__init__.py"]
    return any(os.path.isfile(stem + ending) for ending in endings)
