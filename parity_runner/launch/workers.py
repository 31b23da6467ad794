"""The driver's handle on one side: a worker process, or a session in this process."""

import json
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ..worker.protocol.codec import decoded, encoded
from ..worker.protocol.errors import SetupError
from ..worker.protocol.journal import read_journal
from ..worker.protocol.messages import Reply, Request
from ..worker.protocol.records import Failure
from .server import Process

Progress = Callable[[str], None]

_POLL_S = 0.25
_LOG_TAIL_BYTES = 1500


class WorkerLost(Exception):
    """A worker died or hung. `failure` says how, and where it was."""

    def __init__(self, role: str, failure: Failure) -> None:
        super().__init__(f"The {role}'s worker was lost while {failure.activity}. {failure.error}")
        self.failure = failure


class WorkerBug(Exception):
    """Our own code raised in a worker."""


class Worker(Protocol):
    @property
    def is_alive(self) -> bool: ...

    def send(self, request: Request[Reply]) -> Callable[[], Reply]:
        """Returns at once. Call what it returns, before the next request, to wait for the reply."""

    def wait_for(self, entry: str) -> Any:
        """An entry in the worker's journal, as soon as it is there. None if the reply comes first."""
        return None

    def close(self) -> None: ...

    def ask(self, request: Request[Reply]) -> Reply:
        return self.send(request)()


class ProcessWorker(Worker):
    def __init__(
        self,
        role: str,
        process: Process,
        folder: Path,
        timeout: float,
        progress: Progress,
    ) -> None:
        self._role, self._timeout, self._progress = role, timeout, progress
        self._journal, self._log = folder / f"{role}.journal", folder / f"{role}.log"
        self._process = process
        self._open = True
        self._write(
            {
                "cwd": os.getcwd(),
                "environment": {**os.environ, **process.env},
                "journal": str(self._journal),
                "log": str(self._log),
            }
        )

    @property
    def is_alive(self) -> bool:
        return self._open

    def _write(self, message: Any) -> None:
        try:
            self._process.channel.sendall(encoded(message).encode() + b"\n")
        except OSError:
            raise self._lost("died") from None

    def send(self, request: Request[Reply]) -> Callable[[], Reply]:
        self._write(request.message)
        return lambda: request.reply_from(self._receive())

    def _positions(self) -> Iterator[dict[str, Any]]:
        """Where the worker is, from time to time, until it has something to say."""
        last_step, moved_at = -1, time.monotonic()
        while not select.select([self._process.channel], [], [], _POLL_S)[0]:
            step, position = read_journal(str(self._journal))
            if step != last_step:
                last_step, moved_at = step, time.monotonic()
                where = f", {position['call'][0]} {position.get('phase', '')}" if position.get("call") else ""
                self._progress(f"{self._role}: {position.get('activity', 'starting')}{where}")
            elif time.monotonic() - moved_at > self._patience(position):
                raise self._lost("hung")
            yield position

    def _patience(self, position: dict[str, Any]) -> float:
        """The timeout is meant for kernels. Loading a model takes no steps, nor does an unobserved pass."""
        return max(self._timeout, 2 * position.get("pass_s", 0), 0 if "call" in position else 600)

    def wait_for(self, entry: str) -> Any:
        return next((position[entry] for position in self._positions() if entry in position), None)

    def _receive(self) -> Any:
        blocks: list[bytes] = []
        while not blocks or not blocks[-1].endswith(b"\n"):
            for _ in self._positions():
                pass
            try:
                blocks.append(self._process.channel.recv(1 << 20))
            except OSError:
                blocks.append(b"")
            if not blocks[-1]:
                raise self._lost("died")
        reply = json.loads(b"".join(blocks))
        if reply["is_broken"]:
            self._stop()
        if "setup_error" in reply:
            raise SetupError(reply["setup_error"])
        if "internal_error" in reply:
            raise WorkerBug(reply["internal_error"])
        return reply["result"]

    def _lost(self, cause: str) -> WorkerLost:
        status, position = self._stop(), read_journal(str(self._journal))[1]
        if cause == "hung":
            error = f"It made no progress for {self._patience(position):.4g} s (the `timeout` key)."
        elif status is not None and status < 0:
            error = f"Its process was ended by {signal.Signals(-status).name}."
            error += " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        else:
            error = f"Its process exited with status {status}."
        output = (
            self._log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace") if self._log.exists() else ""
        )
        failure = {**position, "cause": cause, "error": f"{error}\n{output}".strip()}
        return WorkerLost(self._role, decoded(Failure, failure))

    def _stop(self) -> int | None:
        was_open, self._open = self._open, False
        status = self._process.stop() if was_open else None
        self._process.channel.close()
        return status

    def close(self) -> None:
        self._stop()
