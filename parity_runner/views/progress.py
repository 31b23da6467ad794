"""Telling the user that a long run is still going."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.text import Text

from ..wording import one_line

_SECONDS_BETWEEN_LOG_LINES = 15.0


@contextmanager
def progress(log_every_s: float = _SECONDS_BETWEEN_LOG_LINES) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what is happening now, on stderr.

    A terminal gets one line that is redrawn, and erased at the end. A pipe gets a plain line at most every
    `log_every_s` seconds, so a short run prints none. No thread is started, as the driver may yet fork.
    """
    console = Console(stderr=True)
    live = sys.stderr.isatty() and not console.is_dumb_terminal
    started = logged = time.monotonic()

    def show(message: str) -> None:
        nonlocal logged
        now = time.monotonic()
        line = Text(f"[{now - started:.0f} s] {one_line(message)}")
        if live:
            line.truncate(console.width - 1, overflow="crop")  # a wrapped line could not be erased
            _write(f"\r\x1b[K{line.plain}")
        elif now - logged >= log_every_s:
            logged = now
            _write(f"{line.plain}\n")

    try:
        yield show
    finally:
        if live:
            _write("\r\x1b[K")


def _write(text: str) -> None:
    with suppress(OSError):  # a closed or full log is no reason to lose the run
        sys.stderr.write(text)
        sys.stderr.flush()
