"""A benchmark's results as lines in a file, so that it can be stopped, and shared between processes."""

import fcntl
import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Case = dict[str, Any]


def finished(path: Path) -> list[Case]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_once(path: Path, cases: Iterable[Case], run: Callable[[Case], Case]) -> None:
    """Each case that has no line yet, and that no other process has taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as results, path.with_suffix(".lock").open("w") as claims:
        for case in cases:
            try:
                fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(json.dumps(case).encode()))
            except OSError:
                continue
            if all(result["case"] != case for result in finished(path)):
                result = {"case": case, **run(case)}
                print(json.dumps(result), file=results, flush=True)
                print(*case.values(), result.get("verdict", ""), flush=True)
