"""What changed between two sweeps: jobs are paired by their settings, and each pair is classified."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..verdicts import VERDICTS
from ..wording import module_name, number, one_line
from .run import Row, Run
from .run_summary import culprit_place
from .sweep import Sweep

NEWLY_FAILING = "Newly failing"
FAILING_WORSE = "Failing worse"
ERROR_GROWN = "Error grown"
NEWLY_FIXED = "Newly fixed"
STILL_FAILING = "Still failing"
VERDICT_CHANGED = "Passing, with another verdict"
ONLY_AFTER = "Only in the later sweep"
ONLY_BEFORE = "Only in the earlier sweep"
REGRESSIONS = (NEWLY_FAILING, FAILING_WORSE, ERROR_GROWN)
KINDS = (*REGRESSIONS, NEWLY_FIXED, STILL_FAILING, VERDICT_CHANGED, ONLY_AFTER, ONLY_BEFORE)

_NO_EFFECT_ON_RESULTS = ("save_trace", "keep", "timeout", "max_trace_gb", "export_recorder")
# An error below this share of its allowance is luck, such as an exact sum, and no baseline to grow from.
_LUCKY_SHARE = 0.05


class Change(NamedTuple):
    kind: str
    job: str
    text: str


class Diff(NamedTuple):
    paired: int
    changes: list[Change]
    context: list[str]  # settings and versions that are the same within each sweep, and differ between them

    @property
    def regressions(self) -> int:
        return sum(change.kind in REGRESSIONS for change in self.changes)


def diff_sweeps(before: Sweep, after: Sweep, growth: float) -> Diff:
    """`growth` is the factor by which an error may grow without counting as a regression."""
    earlier_job = _pair(before.runs, after.runs)
    changes = []
    for job, run in enumerate(after.runs):
        if job not in earlier_job:
            changes.append(Change(ONLY_AFTER, after.labels[job], _outcome(run)))
        elif found := _classify(before.runs[earlier_job[job]], run, growth):
            changes.append(Change(found[0], after.labels[job], found[1]))
    for job in sorted(set(range(len(before.runs))) - set(earlier_job.values())):
        changes.append(Change(ONLY_BEFORE, before.labels[job], _outcome(before.runs[job])))
    return Diff(len(earlier_job), changes, _context(before.runs, after.runs))


def _pair(before: Sequence[Run], after: Sequence[Run]) -> dict[int, int]:
    """For each later job that has one, its earlier match.

    Both have the same model, and agree on every key that varies within either sweep. Other keys may differ,
    so that a sweep on one device or release can be held against the same sweep on another.
    """
    settings = [[_settings(run) for run in runs if run.config] for runs in (before, after)]
    known = [{key for job in jobs for key in job} for jobs in settings]  # a later release may have more keys
    varying = {
        key for jobs in settings for key in known[0] & known[1] if len({job.get(key) for job in jobs}) > 1
    }
    columns = [
        column
        for column in ("device", "dtype", "batch_size", "seed")
        if any(len({run.row[column] for run in runs} - {None}) > 1 for runs in (before, after))
    ]
    varying.discard("model.path")  # the model column has the file's name, wherever it was checked out

    def identity(run: Run) -> Hashable:
        return run.row["model"], *map(run.row.get, columns), *map(run.config.get, varying)

    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for job, run in enumerate(before):
        waiting[identity(run)].append(job)
    pairs = {job: matches.popleft() for job, run in enumerate(after) if (matches := waiting[identity(run)])}

    # A job that could not run may not know its model or its settings, but it knows what was typed.
    unpaired = [job for jobs in waiting.values() for job in jobs]
    by_overrides = {frozenset(before[job].overrides.items()): job for job in unpaired}
    for job, run in enumerate(after):
        match = by_overrides.pop(frozenset(run.overrides.items()), None) if job not in pairs else None
        if match is not None and run.overrides and "error" in (run.verdict, before[match].verdict):
            pairs[job] = match
    return pairs


def _settings(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.config.items() if key not in _NO_EFFECT_ON_RESULTS}


def _classify(before: Run, after: Run, growth: float) -> tuple[str, str] | None:
    transition = f"{_outcome(before)} -> {_outcome(after)}"
    if after.status and not before.status:
        return NEWLY_FAILING, f"{transition}: {one_line(after.summary, 240)}"
    if before.status and not after.status:
        return NEWLY_FIXED, transition
    if after.status and VERDICTS.index(after.verdict) < VERDICTS.index(before.verdict):
        return FAILING_WORSE, transition
    if grown := _grown_in_a_layer(before, after, growth) or _grown_end_to_end(before.row, after.row, growth):
        return ERROR_GROWN, grown
    if after.status:
        return STILL_FAILING, _outcome(after) if _outcome(before) == _outcome(after) else transition
    return (VERDICT_CHANGED, transition) if before.verdict != after.verdict else None


def _outcome(run: Run) -> str:
    return f"{run.verdict} at {culprit_place(run)}" if culprit_place(run) else run.verdict


def _grown_in_a_layer(before: Run, after: Run, growth: float) -> str | None:
    def comparable(run: Run) -> dict[Hashable, Row]:
        return {
            (row["module"], row["call"], row["phase"], row["role"], row["name"]): row
            for row in run.tensors()
            if row["error"] is not None
            and not row["exempt"]
            and row["verdict"] != "inconclusive"
            and row["role"] not in ("decision", "end_to_end")
            and row["cause"] != "flipped_decision"
        }

    earlier = comparable(before)
    worst, text = growth, None
    for key, row in comparable(after).items():
        if key in earlier:
            old = earlier[key]
            factor = _factor(_baseline(old, row), row["error"])
            if factor > worst:
                place = one_line(f"{module_name(row['module'])} {row['phase']}")
                worst, text = factor, f"{place}, error {number(old['error'])} -> {number(row['error'])}"
    return text


def _baseline(old: Row, new: Row) -> float:
    """The earlier error, on the scale of the later one."""
    error, allowances = old["error"], (old["allowance"] or 0, new["allowance"] or 0)
    if old["statistic"] != new["statistic"] and all(0 < allowance < math.inf for allowance in allowances):
        error *= allowances[1] / allowances[0]  # a largest element's error is always above a median's
    return max(error, _LUCKY_SHARE * min(allowances))


def _grown_end_to_end(before: Row, after: Row, growth: float) -> str | None:
    measures = {"output_max_abs_diff": "output difference"}
    if not after["flipped_decisions"]:  # one harmless flip moves the gradients by orders of magnitude
        measures["max_abs_diff"] = "overall difference"
    for column, name in measures.items():
        old, new = before[column], after[column]
        if old is not None and new is not None and _factor(old, new) > growth:
            return f"{name} {number(old)} -> {number(new)}"
    return None


def _factor(old: float, new: float) -> float:
    """By how much an error has grown. 1 if the old one is 0 or not finite, and so gives no scale."""
    if not 0 < old < math.inf:
        return 1.0
    return math.inf if math.isnan(new) else new / old


def _context(before: Sequence[Run], after: Sequence[Run]) -> list[str]:
    def constants(runs: Sequence[Run]) -> dict[str, str]:
        values = defaultdict(set)
        for run in runs:
            candidate, reference = run.environments
            described = candidate | {f"reference.{key}": value for key, value in reference.items()}
            for key, value in (_settings(run) | described).items():
                values[key].add(value)
        return {key: seen.pop() for key, seen in values.items() if len(seen) == 1}

    old, new = constants(before), constants(after)
    changed = [key for key in old if key in new and old[key] != new[key]]
    return [one_line(f"{key}: {old[key]} -> {new[key]}") for key in changed]
