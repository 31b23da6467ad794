"""A sweep's jobs, laid out in two dimensions over any number of swept keys."""

from collections import defaultdict
from typing import NamedTuple

from .sweep import Sweep

_MOST_COLUMNS = 12

Setting = tuple[str, ...]


class SweepLayout(NamedTuple):
    row_keys: list[str]
    column_keys: list[str]
    rows: list[Setting]
    columns: list[Setting]
    jobs: dict[tuple[Setting, Setting], list[int]]  # none where a job is missing, several if it was repeated


def verdict_grid(sweep: Sweep) -> SweepLayout:
    def settings(keys: list[str]) -> list[Setting]:
        return list(dict.fromkeys(sweep.settings(job, keys) for job in range(len(sweep.runs))))

    # Models have long names, so they go down the side; failing that, the key with the most values does.
    side = max(sweep.keys, key=lambda key: (key.startswith("model"), len(settings([key]))), default=None)
    across: list[str] = []
    for key in reversed(sweep.keys):
        if key != side and len(settings([key, *across])) <= _MOST_COLUMNS:
            across.insert(0, key)
    down = [key for key in sweep.keys if key not in across]
    jobs = defaultdict(list)
    for job in range(len(sweep.runs)):
        jobs[sweep.settings(job, down), sweep.settings(job, across)].append(job)
    return SweepLayout(down, across, settings(down), settings(across), dict(jobs))
