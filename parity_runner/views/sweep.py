"""What sets a sweep's runs apart, and the table of them that several views print."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from ..verdicts import FAULTS, VERDICTS
from ..wording import counted, in_a_column, joined, one_line
from .run import Run
from .run_summary import culprit_error, culprit_with_error

_FIXED_KEYS = ("model", "device", "dtype", "batch_size", "seed")
_NAMED_MODELS = 3  # in a title
_UNSET = "default"


class FailedJobs(NamedTuple):
    verdict: str
    reason: str
    jobs: list[int]


class Sweep:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.keys = _swept_keys(runs)
        # For each key, each run's value.
        self.values = {key: _shortened([_value(run, key) for run in runs]) for key in self.keys}

    def settings(self, job: int, keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.values[key][job] for key in keys)

    def label(self, job: int, keys: Sequence[str]) -> str:
        return " ".join(f"{key}={self.values[key][job]}" for key in keys)

    @cached_property
    def labels(self) -> list[str]:
        """A name for each run that no other has, and that stays the same from night to night."""
        seen: Counter[str] = Counter()
        labels = []
        for job, run in enumerate(self.runs):
            label = self.label(job, self.keys) or one_line(f"model={_value(run, 'model')}")
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
        return labels

    def title(self) -> str:
        """For example `Sweep of resnet18 over batch_size, seed`."""
        models = list(dict.fromkeys(filter(None, (run.row["model"] for run in self.runs))))
        of = f" of {joined(models)}" if 0 < len(models) <= _NAMED_MODELS else ""
        over = f" over {', '.join(self.keys)}" if self.keys else ""
        return one_line(f"Sweep{of}{over}")

    def figure(self, job: int) -> str:
        """The number in a job's cell: a fault's relative error, or else the end-to-end difference."""
        run = self.runs[job]
        return culprit_error(run) if run.verdict in FAULTS else in_a_column(run.row["max_abs_diff"])

    def verdict_counts(self) -> dict[str, int]:
        counts = Counter(run.verdict for run in self.runs)
        return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}

    def tally(self) -> str:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.verdict_counts().items())
        return counted(len(self.runs), "job") + (f": {counts}" if counts else "")

    def failures(self) -> list[FailedJobs]:
        """Worst first, and each reason once: a missing device fails a hundred jobs with the same words."""
        jobs = defaultdict(list)
        for job, run in enumerate(self.runs):
            if run.status:
                jobs[run.verdict, one_line(run.summary, 400)].append(job)
        failures = [FailedJobs(verdict, reason, failed) for (verdict, reason), failed in jobs.items()]
        return sorted(failures, key=lambda failure: VERDICTS.index(failure.verdict))

    def table(self) -> tuple[list[str], list[list[str]]]:
        """A header, and a row per run."""
        columns = dict(self.values) or {"model": [one_line(_value(run, "model")) for run in self.runs]}
        columns["verdict"] = [run.verdict for run in self.runs]
        columns["output abs diff"] = [in_a_column(run.row["output_max_abs_diff"]) for run in self.runs]
        columns["overall abs diff"] = [in_a_column(run.row["max_abs_diff"]) for run in self.runs]
        distinct = [run.row["distinct_values"] for run in self.runs]
        if "batch_size" in self.keys or any(count and count > 1 for count in distinct):
            columns["distinct values"] = [str(count or "-") for count in distinct]
        culprits = [culprit_with_error(run) for run in self.runs]
        if any(culprits):
            columns["culprit"] = culprits
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def _swept_keys(runs: Sequence[Run]) -> list[str]:
    """The overridden keys that vary, then any other key that tells more runs apart."""
    overridden = dict.fromkeys(key for run in runs for key in run.overrides)
    keys = [key for key in overridden if len({_value(run, key) for run in runs}) > 1]

    def groups(by: list[str]) -> int:
        return len({tuple(_value(run, key) for key in by) for run in runs})

    told_apart = groups(keys)
    for key in dict.fromkeys([*_FIXED_KEYS, *(key for run in runs for key in run.config)]):
        if told_apart == len(runs):
            break
        if (more := groups([*keys, key])) > told_apart:
            keys.append(key)
            told_apart = more
    return keys


def _value(run: Run, key: str) -> str:
    if key in run.overrides:
        return run.overrides[key]
    if key in _FIXED_KEYS and run.row[key] is not None:
        return str(run.row[key])
    return run.config.get(key, _UNSET)


def _shortened(values: list[str]) -> list[str]:
    """Drop the folder that several paths share: `/a/x.py` and `/a/y.py` become `x.py` and `y.py`."""
    paths = {value for value in values if "/" in value}
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if len(paths) > 1 and shared != "/":
        values = [value.removeprefix(shared) or value for value in values]
    return [one_line(value) for value in values]
