"""The driver's handle on one side: a worker process, or a session in this process."""

import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ..worker.protocol.builds import DRIVERS_PYTHON
from ..worker.protocol.codec import decoded, encoded
from ..worker.protocol.errors import SetupError
from ..worker.protocol.journal import read_journal
from ..worker.protocol.messages import Reply, Request
from ..worker.protocol.records import Failure
from .imported import gatherer
from .server import Process, signal_name

Progress = Callable[[str], None]
# Takes the count of calls and ops in a pass that is past its timeout. Returns why the pass will never end,
# or None if it may.
LoopCheck = Callable[[int], str | None]

POLL_S = 0.25
_LOG_TAIL_BYTES = 1500
_LEAST_PATIENCE_OUTSIDE_A_PASS_S = 600


class WorkerLost(Exception):
    """A worker died or hung. `failure` says how, and where it was."""

    def __init__(self, role: str, failure: Failure) -> None:
        super().__init__(f"The {role}'s worker stopped while it was {failure.activity}. {failure.error}")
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

    def check_loops_with(self, check: LoopCheck | None) -> None:
        """Set the test for endless loops. A side in this process cannot be stopped, and ignores it."""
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
        self._imported, self._import_log = gatherer(), folder / f"{role}.imports"
        if self._imported:
            self._imported.expect(self._import_log)
        self._process = process
        self._open = True
        self._loop_check: LoopCheck | None = None
        self._pass, self._pass_checked_at = None, 0.0
        self._write(
            {
                "cwd": os.getcwd(),
                "environment": {**os.environ, **process.env, DRIVERS_PYTHON: sys.executable},
                "journal": str(self._journal),
                "log": str(self._log),
                "import_log": str(self._import_log) if self._imported else None,
            }
        )

    @property
    def is_alive(self) -> bool:
        return self._open

    @property
    def channel(self) -> socket.socket:
        return self._process.channel

    @property
    def is_ready(self) -> bool:
        """Whether waiting for its reply would end at once."""
        return bool(select.select([self.channel], [], [], 0)[0]) or self._process.has_ended()

    def journal(self) -> tuple[int, dict[str, Any]]:
        """The number of moves that it has made, and its last position."""
        return read_journal(str(self._journal))

    def _write(self, message: Any) -> None:
        try:
            self._process.channel.sendall(encoded(message).encode() + b"\n")
        except OSError:
            raise self._died() from None

    def send(self, request: Request[Reply]) -> Callable[[], Reply]:
        self._write(request.message)
        return lambda: request.reply_from(self._receive())

    def check_loops_with(self, check: LoopCheck | None) -> None:
        self._loop_check = check

    def _positions(self) -> Iterator[dict[str, Any]]:
        """Yield the worker's journal at intervals until its reply arrives. Raise if it dies or hangs."""
        last_move, moved_at = -1, time.monotonic()
        while not select.select([self._process.channel], [], [], POLL_S)[0]:
            if self._process.has_ended():
                raise self._died()
            move, position = self.journal()
            if move != last_move:
                self._check_for_a_loop(move, position)
                last_move, moved_at = move, time.monotonic()
                where = f", {position['call'][0]} {position.get('phase', '')}" if position.get("call") else ""
                self._progress(f"{self._role}: {position.get('activity', 'starting')}{where}")
            elif time.monotonic() - moved_at > (patience := self.patience(position)):
                raise self._hung(f"It made no progress for {patience:.4g} s (the `timeout` key).")
            yield position

    def _check_for_a_loop(self, move: int, position: dict[str, Any]) -> None:
        """Run the loop check each time that one pass has lasted for another `timeout` seconds."""
        if self._loop_check is None or "pass_began" not in position:
            return
        if position["pass_began"] != self._pass:
            self._pass, self._pass_checked_at = position["pass_began"], time.monotonic()
        elif time.monotonic() - self._pass_checked_at > self._timeout:
            if reason := self._loop_check(move - position["pass_began"]):
                raise self._hung(
                    f"Its pass was not over after {self._timeout:.4g} s (the `timeout` key). {reason}"
                )
            self._pass_checked_at = time.monotonic()

    def patience(self, position: dict[str, Any]) -> float:
        """How many seconds the journal may stand still.

        `timeout` is meant for one kernel. Loading a model or an unobserved pass writes nothing for longer.
        """
        least = 0 if "call" in position else _LEAST_PATIENCE_OUTSIDE_A_PASS_S
        return max(self._timeout, 2 * position.get("pass_s", 0), least)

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
                raise self._died()
        reply = json.loads(b"".join(blocks))
        if reply["is_broken"]:
            self._stop()
        if "setup_error" in reply:
            raise SetupError(reply["setup_error"])
        if "internal_error" in reply:
            raise WorkerBug(reply["internal_error"])
        return reply["result"]

    def _hung(self, how: str) -> WorkerLost:
        self._stop()
        return self._lost("hung", how)

    def _died(self) -> WorkerLost | SetupError:
        was_open, status = self._open, self._stop()
        if status is None and was_open:  # no model's code runs in the server, so no model is to blame
            return SetupError(
                f"The process that started the {self._role}'s worker was ended from outside, "
                "as by a scheduler or for want of memory. Run the job again."
            )
        if status is None or status >= 0:
            return self._lost("died", f"Its process exited with status {status}.")
        hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        return self._lost("died", f"Its process was ended by {signal_name(-status)}.{hint}")

    def _lost(self, cause: str, how: str) -> WorkerLost:
        position = self.journal()[1]
        failure = {**position, "cause": cause, "error": f"{how}\n{self._last_output()}".strip()}
        return WorkerLost(self._role, decoded(Failure, failure))

    def _last_output(self) -> str:
        if not self._log.exists():
            return ""
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
            return log.read(_LOG_TAIL_BYTES).decode(errors="replace")

    def _stop(self) -> int | None:
        was_open, self._open = self._open, False
        status = self._process.stop() if was_open else None
        self._process.channel.close()
        if was_open and self._imported:
            self._imported.read(self._import_log)
        return status

    def close(self) -> None:
        self._stop()
