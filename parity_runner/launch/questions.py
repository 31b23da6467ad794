"""Questions for an interpreter, outside any job."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import ListVersions, Reply, Request
from .server import Interpreter, start_worker
from .workers import ProcessWorker, WorkerLost

_TIMEOUT_S = 600


@functools.cache
def versions_in(interpreter: Interpreter) -> dict[str, Any]:
    """An interpreter's versions, or why it has none."""
    try:
        return ask_once(interpreter, ListVersions())
    except (SetupError, WorkerLost) as error:
        return {"error": str(error)}


def ask_once(interpreter: Interpreter, request: Request[Reply]) -> Reply:
    with tempfile.TemporaryDirectory() as folder:
        process = start_worker(interpreter, (), uses_accelerator=False)
        worker = ProcessWorker("interpreter", process, Path(folder), _TIMEOUT_S, lambda step: None)
        with contextlib.closing(worker):
            return worker.ask(request)
