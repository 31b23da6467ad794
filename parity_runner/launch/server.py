"""Worker processes: forked from a warm server for each interpreter, or spawned where forking is unsafe."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..worker.protocol.errors import SetupError

_PROGRAM = Path(__file__).parent.parent / "worker" / "serve.py"
# Large tensors come and go all the time, and faulting their pages in costs as much as the arithmetic.
_MALLOC = {
    "hugetlb": 1,
    # One heap that keeps its pages, until a worker gives them back.
    "arena_max": 1,
    "mmap_max": 0,
    "trim_threshold": 1 << 40,
    # Cached scraps between aligned blocks would keep those from merging, and the heap would only grow.
    "tcache_count": 0,
    "mxfast": 0,
}
_TUNING = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    "THP_MEM_ALLOC_ENABLE": "1",  # for a glibc without hugetlb, before 2.35
    # OpenMP's threads wait by spinning, which makes a job many times slower when it shares its cores.
    "GOMP_SPINCOUNT": "2000",
}


class Process(NamedTuple):
    channel: socket.socket
    stop: Callable[[], int | None]  # ends it, and returns its exit status


def _start(python: str | None, mode: str, channel: socket.socket) -> subprocess.Popen[bytes]:
    environment = {**_TUNING, **os.environ}
    if python is not None:
        environment.pop("PYTHONHOME", None)
    try:
        with channel:
            return subprocess.Popen(
                [python or sys.executable, str(_PROGRAM), mode, str(channel.fileno())],
                pass_fds=[channel.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which then ends its workers
            )
    except OSError as error:
        raise SetupError(f"Cannot run the interpreter {python}: {error.strerror}.") from None


class _Server:
    def __init__(self, python: str | None) -> None:
        self._python = python
        self._control, theirs = socket.socketpair()
        self._process = _start(python, "fork", theirs)
        self._lock = threading.Lock()
        self._owner = os.getpid()
        atexit.register(self.close)

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def _ask(self, command: str, value: Any, descriptors: Sequence[int] = ()) -> int | None:
        with self._lock:
            try:
                socket.send_fds(self._control, [json.dumps([command, value]).encode()], descriptors)
                return int(json.loads(self._control.recv(64)))
            except (OSError, ValueError):
                return None
            except BaseException:  # interrupted: a late reply would be taken for the next one's
                self.close()
                raise

    def fork(self, preloads: Sequence[str], uses_accelerator: bool) -> Process:
        ours, theirs = socket.socketpair()
        with theirs:
            order = {"preloads": list(preloads), "uses_accelerator": uses_accelerator}
            worker = self._ask("fork", order, [theirs.fileno()])
        if worker is None:
            ours.close()
            name = self._python or sys.executable
            raise SetupError(f"{name} did not start as a worker. It must be Python 3.7 or later, with torch.")
        return Process(ours, lambda: self._ask("stop", worker))

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        self._control.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:  # still importing
            self._process.kill()
            self._process.wait()


_servers: dict[str | None, _Server] = {}


def _forks() -> bool:
    return sys.platform == "linux"  # macOS's system libraries do not survive a fork


def warm_up(python: str | None = None) -> None:
    """Have an interpreter start importing torch, and return at once."""
    if _forks() and not (python in _servers and _servers[python].is_usable):
        _servers[python] = _Server(python)


def start_worker(python: str | None, preloads: Sequence[str], uses_accelerator: bool) -> Process:
    """`preloads` are slow imports that later jobs should not pay for again."""
    if _forks():
        warm_up(python)
        return _servers[python].fork(preloads, uses_accelerator)
    return spawn_worker(python)


def spawn_worker(python: str | None) -> Process:
    ours, theirs = socket.socketpair()
    process = _start(python, "answer", theirs)

    def stop() -> int:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    return Process(ours, stop)
