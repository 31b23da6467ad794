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
_MOST_SERVERS = 6  # each holds a copy of torch. One job needs four at most.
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
    has_ended: Callable[[], bool]  # the channel cannot tell, since a child of the worker keeps it open
    stop: Callable[[], int | None]  # ends it, and returns its exit status. None if its server is gone.
    env: dict[str, str]  # its own variables, on top of the driver's


class Interpreter(NamedTuple):
    """What the workers that are forked from one server have in common."""

    python: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    # Slow imports that change torch's behaviour, and so must reach no other job's workers.
    imports: tuple[str, ...] = ()


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def _start(interpreter: Interpreter, mode: str, channel: socket.socket) -> subprocess.Popen[bytes]:
    python, environment = interpreter.python, {**_TUNING, **os.environ, **dict(interpreter.env)}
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
    def __init__(self, interpreter: Interpreter) -> None:
        self._python, self._env = interpreter.python, dict(interpreter.env)
        self._control, theirs = socket.socketpair()
        self._process = _start(interpreter, "fork", theirs)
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
            with contextlib.suppress(subprocess.TimeoutExpired):
                if (status := self._process.wait(5)) < 0:
                    raise SetupError(f"The process that imports torch was ended by {signal_name(-status)}.")
            name = self._python or sys.executable
            raise SetupError(f"{name} did not start as a worker. It must be Python 3.7 or later, with torch.")
        return Process(
            ours, lambda: self._ask("poll", worker) != 0, lambda: self._ask("stop", worker), self._env
        )

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        self._control.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:  # still importing
            self._process.kill()
            self._process.wait()


_servers: dict[Interpreter, _Server] = {}  # the one that was last asked for comes last


def _forks() -> bool:
    return sys.platform == "linux"  # macOS's system libraries do not survive a fork


def warm_up(interpreter: Interpreter) -> None:
    """Start the interpreter's server, which imports torch in the background."""
    if not _forks():
        return
    server = _servers.pop(interpreter, None)
    _servers[interpreter] = server if server and server.is_usable else _Server(interpreter)
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers))).close()


def start_worker(interpreter: Interpreter, preloads: Sequence[str], uses_accelerator: bool) -> Process:
    """`preloads` are slow imports that later jobs should not pay for again."""
    if _forks():
        warm_up(interpreter)
        return _servers[interpreter].fork([*interpreter.imports, *preloads], uses_accelerator)
    return spawn_worker(interpreter)


def spawn_worker(interpreter: Interpreter) -> Process:
    ours, theirs = socket.socketpair()
    process = _start(interpreter, "answer", theirs)

    def stop() -> int:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    return Process(ours, lambda: process.poll() is not None, stop, dict(interpreter.env))
