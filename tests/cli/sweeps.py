"""A sweep as a whole process, and a model that fails or waits on request."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

from parity_runner.tables.store import read_tables

PATIENCE_S = 300  # only so that a broken test ends

NET = """
import os, pathlib, signal, time
import torch

HERE = pathlib.Path(__file__).parent
relu = torch.relu


class Net(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        if self.fault == "dies" and x.dtype == torch.float32:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "stalls" and x.dtype == torch.float32:
            wait()
        return torch.relu(self.linear(x))


def wait():
    while (HERE / "hold").exists():
        (HERE / "reached").touch()
        time.sleep(0.05)


def build(fault="none"):
    if fault == "broken":
        raise RuntimeError("no such layer")
    if fault == "patches":
        torch.relu = lambda x: relu(x) * (1.5 if x.dtype == torch.float32 else 1)
    if fault == "waits":
        wait()
    return Net(fault)


def inputs(batch_size):
    return (torch.randn(batch_size, 8),)
"""


class Sweep:
    """A driver in a session of its own, as a terminal would start it."""

    def __init__(self, home, *words, out="out", wrapper=(), env=None):
        if not (home / "net.py").exists():
            (home / "net.py").write_text(NET)
        self.home, self.folder, self.log = home, home / out, home / f"{out}.log"
        command = [sys.executable, "-m", "parity_runner", "-m", "model.path=net.py", f"hydra.sweep.dir={out}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *command, "threads=1", "reference.threads=1", *words],
                cwd=home,
                env={**os.environ, **(env or {})},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell's background jobs ignore Ctrl-C, and so would their children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finished(self):
        self.status = self.process.wait(PATIENCE_S)
        self.output = self.log.read_text()
        return self

    def held(self):
        """Waits until a job is held up, and returns every process of the sweep."""
        wait_until(lambda: (self.home / "reached").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return psutil.Process(self.process.pid).children(recursive=True)

    def column(self, name, job=""):
        return read_tables(self.folder / str(job)).runs[name].to_pylist()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
