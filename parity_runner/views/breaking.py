"""For a sweep over a model's inputs: which of them break it, in a sentence."""

from collections import defaultdict

from ..verdicts import FAULTS, PASSES
from ..wording import joined
from .sweep import Sweep

_OF_INPUTS = ("input_scale", "input_layout", "batch_size")
_BROKEN, _UNDECIDED, _BLIND = "it is broken by {}", "{} could not be judged", "{} left nothing to see"


def what_breaks_it(sweep: Sweep) -> str:
    """Empty for any other sweep."""
    keys = [key for key in sweep.keys if key != "dtype"]
    if not set(keys) <= set(_OF_INPUTS) or not set(keys) - {"batch_size"}:
        return ""
    jobs_by_dtype, dtypes_by_clause = defaultdict(list), defaultdict(list)
    for job, run in enumerate(sweep.runs):
        jobs_by_dtype[run.row["dtype"]].append(job)
    for dtype, jobs in jobs_by_dtype.items():
        dtypes_by_clause[_clause(sweep, jobs, keys)].append(dtype)
    sentences = [f"In {joined(dtypes)}, {clause}." for clause, dtypes in dtypes_by_clause.items()]
    if "batch_size" not in keys:
        sentences.append("Only one batch size was tried.")
    return " ".join(sentences)


def _clause(sweep: Sweep, jobs: list[int], keys: list[str]) -> str:
    """The first job has the ordinary inputs."""
    first = sweep.runs[jobs[0]]
    if first.status:
        return f"it {'fails' if first.verdict in FAULTS else 'cannot be judged'} even on ordinary inputs"
    labels = defaultdict(list)
    for job in (job for job in jobs if sweep.runs[job].verdict not in PASSES):
        run = sweep.runs[job]
        changed = [key for key in keys if sweep.values[key][job] != sweep.values[key][jobs[0]]]
        clause = _BROKEN if run.verdict in FAULTS else _UNDECIDED if run.status else _BLIND
        labels[clause].append(sweep.label(job, changed) or "the ordinary inputs")
    clauses = [
        each.format(joined(_simplest(labels[each])))
        for each in (_BROKEN, _UNDECIDED, _BLIND)
        if each in labels
    ]
    return "; ".join(clauses if _BROKEN in labels else ["no input breaks it", *clauses])


def _simplest(labels: list[str]) -> list[str]:
    """Without the combinations that include another."""
    settings = [set(label.split()) for label in labels]
    return [
        label
        for label, own in zip(labels, settings, strict=True)
        if not any(other < own for other in settings)
    ]
