"""The files of code that this process loads. Each is logged before it runs, since it may end the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import struct
import sys
import time
from importlib.machinery import ExtensionFileLoader, FileFinder, SourceFileLoader, SourcelessFileLoader
from typing import Any, Callable, Iterator

from ..protocol.stamps import NO_MODULE, UNKNOWN, is_installed, stamp_of


class ImportLog:
    """Make one for the life of a process. A fork inherits it, with the stamps of what it inherits."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}  # by path, each a JSON list: the path, its stamp, whether it is new
        self._modules: set[str] = set()
        self._file: str | None = None
        self._began = time.time()
        # Loaders see more than `sys.modules` does: a file that is imported by its path, or that raises.
        _wrap(SourceFileLoader, "get_code", self._reading)
        _wrap(SourcelessFileLoader, "get_code", self._reading)
        _wrap(ExtensionFileLoader, "create_module", self._loading_extension)
        _wrap(ctypes.CDLL, "__init__", self._loading_library)
        _wrap(FileFinder, "find_spec", self._searching)

    def write_to(self, file: str | None) -> None:
        """Write all that was loaded so far to `file`, and from now on each file as it is loaded."""
        self.catch_up()
        self._file, self._began = file, time.time()
        self._write("".join(self._lines.values()), os.O_CREAT)

    def catch_up(self) -> None:
        """Log what the wrapped loaders missed: files from a custom loader, an archive or the linker."""
        names = set(sys.modules) - self._modules
        self._modules |= names
        for path in filter(None, map(_origin_of, names)):
            self._note(path, is_late=True)
        if names:
            self._note_libraries()

    def _reading(self, read: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._note(loader.path)
        return read(loader, *args, **kwargs)

    def _loading_extension(self, load: Callable[..., Any], loader: Any, spec: Any) -> Any:
        with self._linking(loader.path):
            return load(loader, spec)

    def _loading_library(
        self, load: Callable[..., Any], library: Any, name: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._linking(os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else ""):
            return load(library, name, *args, **kwargs)

    def _searching(self, find: Callable[..., Any], finder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Log where a module was looked for in vain: a file added there later would change the import."""
        spec = find(finder, name, *args, **kwargs)
        if (spec is None or spec.loader is None) and not is_installed(finder.path):
            self._add(os.path.abspath(os.path.join(finder.path, name.rpartition(".")[2])), NO_MODULE, False)
        return spec

    @contextlib.contextmanager
    def _linking(self, path: str) -> Iterator[None]:
        if os.sep in path:  # or the linker searches for it
            self._note(path)
            folder = os.path.dirname(os.path.abspath(path))
            for source in _built_from(folder):
                self._note(source, is_late=not source.startswith(folder + os.sep))
        yield
        if not is_installed(path):
            self._note_libraries()

    def _note_libraries(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            for fields in [line.rstrip(b"\n").split(None, 5) for line in maps if b" r-xp " in line]:
                path = os.fsdecode(fields[-1])
                replaced = path.rpartition(" (deleted)")[0]
                if path.startswith(os.sep) and os.path.isfile(replaced or path):
                    self._note(replaced or path, is_late=bool(replaced))

    def _note(self, path: str, is_late: bool = False) -> None:
        """`is_late` says that the file was read a while ago, so a recent edit may have come after that."""
        path = os.path.abspath(path)
        if path not in self._lines:
            stamp, is_new = stamp_of(path), False
            with contextlib.suppress(OSError):
                is_new = os.path.getmtime(path) > self._began
            self._add(path, UNKNOWN if is_late and is_new else stamp, is_new)

    def _add(self, path: str, stamp: str, is_new: bool) -> None:
        if path not in self._lines:
            self._lines[path] = json.dumps([path, stamp, is_new]) + "\n"
            self._write(self._lines[path])

    def _write(self, text: str, flags: int = 0) -> None:
        if self._file is None:
            return
        try:
            with open(os.open(self._file, os.O_WRONLY | os.O_APPEND | flags, 0o600), "wb") as file:
                file.write(text.encode())
        except OSError:  # a log with a gap would pass for a whole one
            with contextlib.suppress(OSError):
                os.remove(self._file)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _origin_of(name: str) -> str | None:
    try:
        # Asking a lazy module for any attribute would load it.
        spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
        return os.fspath(getattr(spec.loader, "archive", spec.origin)) if spec.has_location else None
    except Exception:  # anything may stand in for a module
        return None


def _built_from(folder: str) -> Iterator[str]:
    """The sources and headers in ninja's log. `cpp_extension.load` rebuilds only once a job runs again."""
    try:
        with open(os.path.join(folder, ".ninja_deps"), "rb") as file:
            log = file.read()
    except OSError:
        return
    at = len(b"# ninjadeps\n") + 4  # the version
    while at + 4 <= len(log):
        is_edges, size = divmod(struct.unpack_from("=I", log, at)[0], 1 << 31)
        if not is_edges:  # a padded path, and a checksum
            yield os.path.join(folder, os.fsdecode(log[at + 4 : at + size].rstrip(b"\0")))
        at += 4 + size
