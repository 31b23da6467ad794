"""Asking an interpreter which releases it has."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import ListVersions
from .server import start_worker
from .workers import ProcessWorker, WorkerLost

_TIMEOUT_S = 600


@functools.cache
def versions_in(python: str | None) -> dict[str, Any]:
    """An interpreter's versions, or why it has none."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            process = start_worker(python, (), uses_accelerator=False)
            worker = ProcessWorker("interpreter", process, Path(folder), _TIMEOUT_S, lambda step: None)
            with contextlib.closing(worker):
                return worker.ask(ListVersions())
    except (SetupError, WorkerLost) as error:
        return {"error": str(error)}
