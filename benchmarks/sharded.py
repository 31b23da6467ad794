"""Models on several ranks: transformers' own, bugs from public issues, and the cost. Needs Linux.

python benchmarks/sharded.py [models] [bugs] [speed]
"""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Job, Model, Optimizer

HERE = Path(__file__).parent
DROPPED = {"fsdp": "reduce_scatter", "tp": "all_reduce"}  # the collective that each scheme can lose
ROUNDS = 3
TIMED = {
    "resnet18, ddp": "model=resnet18 mode=eval batch_size=8 parallel=ddp",
    "a small Llama, tp": f"model.path={HERE / 'sharded_models.py'} parallel=tp",
}


def run(file: str, args: dict[str, Any], **keys: Any) -> dict[str, Any]:
    keys["optimizer"] = Optimizer(keys.get("optimizer", "none"))
    job = checked(Job(model=Model("file", path=str(HERE / file), args=args), **keys))
    return run_job(job, None).runs.to_pylist()[0]


def place_of(row: dict[str, Any]) -> str:
    if row["culprit_module"] is None:
        return row["verdict"]
    return f"{row['verdict']} ({row['cause']}) at `{row['culprit_module']}`, {row['culprit_phase']}"


def models() -> None:
    ways, dtypes = ("llama", "mixtral"), ("float32", "bfloat16")
    for way, parallel, ranks, dtype in itertools.product(ways, DROPPED, (2, 4), dtypes):
        found = [
            run("sharded_models.py", {"way": way, "slip": slip}, ranks=ranks, parallel=parallel, dtype=dtype)
            for slip in (None, DROPPED[parallel])
        ]
        print(
            f"{way:8} {parallel:5} {ranks} {dtype:9} {'; dropped: '.join(map(place_of, found))}", flush=True
        )


def bugs() -> None:
    from sharded_bugs import BUGS

    for name, bug in BUGS.items():
        fixed, buggy = (run("sharded_bugs.py", {"bug": name, "fixed": f}, **bug.keys) for f in (True, False))
        print(f"{name} ({bug.source}), expected at {bug.modules}, {bug.phase}")
        print(f"  fixed: {place_of(fixed)}\n  buggy: {place_of(buggy)}. {buggy['summary']}", flush=True)


def reference_bytes(driver: psutil.Process) -> int:
    """The anonymous memory of the reference's process, which is known by its log."""
    for child in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if Path(f"/proc/{child.pid}/fd/1").readlink().name == "reference.log":
                memory = child.memory_info()
                return memory.rss - memory.shared
    return 0


def measure(words: str) -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory() as folder:
        started, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "parity_runner", *words.split(), f"hydra.run.dir={folder}"]
        driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, reference_bytes(driver))
            time.sleep(0.1)
        return time.monotonic() - started, peak / 1e9, driver.returncode


def speed() -> None:
    for name, words in TIMED.items():
        counts = [count for _ in range(ROUNDS) for count in (1, 2)] + [4]
        found = [measure(f"{words} ranks={count}") for count in counts]
        for count in (1, 2, 4):
            seconds, memory, statuses = zip(
                *(f for c, f in zip(counts, found, strict=True) if c == count), strict=True
            )
            figures = (
                f"{statistics.median(seconds):6.1f} s, the reference {statistics.median(memory):5.2f} GB"
            )
            print(f"{name:18} ranks={count} {figures}, exit {max(statuses)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, bugs, speed)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
