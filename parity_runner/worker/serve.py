"""The worker's program: answers requests, or imports torch once and forks a worker for each job.

Run by path, with any interpreter. It loads this package alone, so that nothing else of ours shadows
what that interpreter has installed.
"""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any, Iterator

_PACKAGE = "parity_runner_worker"
# torch imports this when a module's backward pass is first run alone. One job may never need it.
_FOR_LATER_JOBS = ["torch.fx.experimental.symbolic_shapes"]


def _module(name: str) -> Any:
    if _PACKAGE not in sys.modules:
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(folder, "__init__.py"))
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.lru_cache(maxsize=None)
def _import_log() -> Any:
    return _module("base.import_log").ImportLog()


def _exit_with_parent() -> None:
    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)  # with any compilers that it started

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def answer_requests(channel: socket.socket) -> None:
    """The first line says where to work. Each later one is a request, and gets one line in reply."""
    _exit_with_parent()
    stream = channel.makefile("rwb")
    place = json.loads(stream.readline())
    _import_log().write_to(place["import_log"])
    os.chdir(place["cwd"])
    os.environ.clear()
    os.environ.update(place["environment"])
    sys.path.append(place["cwd"])
    log = os.open(place["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    setup_error = _module("protocol.errors").SetupError
    session = None
    for line in stream:
        try:
            session = session or _new_session(place["journal"], setup_error)
            request = _module("protocol.messages").request_from(json.loads(line))
            reply = {"result": _module("requests").answer(session, request)}
        except setup_error as error:
            reply = {"setup_error": str(error)}
        except Exception:
            reply = {"internal_error": traceback.format_exc()}
        reply["is_broken"] = session is not None and session.is_broken
        _import_log().catch_up()
        sys.stdout.flush()
        stream.write(_module("protocol.codec").encoded(reply).encode() + b"\n")
        stream.flush()


def _new_session(journal_path: str, setup_error: Any) -> Any:
    for name in ("torch", "numpy"):
        try:
            importlib.import_module(name)
        except Exception as error:
            raise setup_error(f"The interpreter {sys.executable} cannot import {name}: {error}") from None
    return _module("session").Session(_module("protocol.journal").Journal(journal_path))


def fork_workers(control: socket.socket) -> None:
    """Each message is a command. Nothing of ours starts CUDA or a thread pool here, which a fork would break.

    Where an import has started CUDA, as torchao's does, each worker replaces itself with a new interpreter.
    """
    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    imports = _import_log()
    with contextlib.suppress(Exception):  # each worker will meet the same failure, and report it
        _module("requests")
    workers: set[int] = set()
    stopped = 0
    try:
        while True:
            descriptors = array.array("i")
            message, extras, _, _ = control.recvmsg(1 << 16, socket.CMSG_LEN(descriptors.itemsize))
            if not message:
                return
            command, value = json.loads(message)
            if command == "fork":
                descriptors.frombytes(extras[0][2])
                _preload(value["preloads"] + (_FOR_LATER_JOBS if stopped > 1 else []))
                imports.catch_up()
                reply = _fork(control, descriptors[0], value["uses_accelerator"])
                workers.add(reply)
            elif command == "poll":
                reply = int(os.waitid(os.P_PID, value, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None)
            else:
                workers.discard(value)
                stopped += 1
                reply = _stop(value)
            control.sendall(json.dumps(reply).encode())
    finally:
        for worker in workers:
            _stop(worker)


def _preload(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _fork(control: socket.socket, descriptor: int, uses_accelerator: bool) -> int:
    gc.freeze()  # or a worker's collections would copy every page that it shares with the server
    worker = os.fork()
    if worker == 0:
        with _ending_the_process():
            gc.enable()
            os.setpgid(0, 0)
            control.close()
            if "torch" in sys.modules and _module("base.devices").spoilt_by_fork(uses_accelerator):
                os.set_inheritable(descriptor, True)
                os.execv(sys.executable, [sys.executable, __file__, "answer", str(descriptor)])
            answer_requests(socket.socket(fileno=descriptor))
    os.close(descriptor)
    return worker


@contextlib.contextmanager
def _ending_the_process() -> Iterator[None]:
    """Exit with the status and message that Python would, without waiting for the model's threads."""
    status = 1
    try:
        yield
        status = 0
    except SystemExit as exiting:
        if exiting.code is None or isinstance(exiting.code, int):
            status = exiting.code or 0
        else:
            print(exiting.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stderr.flush()
        os._exit(status)


def _stop(worker: int) -> int:
    """End a worker and any compilers that it started. Returns its status, as `subprocess` gives it."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
    status = os.waitpid(worker, 0)[1]
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


if __name__ == "__main__":
    serve = fork_workers if sys.argv[1] == "fork" else answer_requests
    with _ending_the_process():
        serve(socket.socket(fileno=int(sys.argv[2])))
