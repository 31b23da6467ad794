"""For a sweep over a model's inputs: which of them break it, in a sentence."""

from collections import defaultdict

from ..verdicts import FAULTS, PASSES
from ..wording import joined
from .run import Run
from .sweep import Sweep

_OF_INPUTS = ("input_scale", "input_layout", "gradient_layout", "batch_size", "check_overwrites")
_BROKEN, _UNDECIDED, _BLIND = "it is broken by {}", "{} could not be judged", "{} left nothing to see"
_REFUSED = "both sides refuse {}"
# By cause, since "broken by check_overwrites=true" would not say what was overwritten.
_OVERWRITES = {
    "overwritten_gradient": "it overwrites its incoming gradient",
    "overwritten_result": "it overwrites an earlier result",
    "overwritten_saved": "a second call overwrites what the first kept for its backward pass",
}
_MAKES_NANS = "it makes NaNs from finite values with {}"


def what_breaks_it(sweep: Sweep) -> str:
    """For example `In float16, it is broken by input_scale=100.` Empty unless the inputs were swept."""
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
    """What breaks the model among the jobs of one dtype, the first of which has the ordinary inputs."""
    first = sweep.runs[jobs[0]]
    if first.row["cause"] in _OVERWRITES:
        return "; ".join(_overwrites(first))
    if first.status:
        state = "fails" if first.verdict in FAULTS else "cannot be judged"
        return f"it {'makes NaNs' if first.row['cause'] == 'made_nan' else state} even on ordinary inputs"
    labels, overwrites = defaultdict(list), []
    for job in (job for job in jobs if sweep.runs[job].verdict not in PASSES):
        run = sweep.runs[job]
        changed = [key for key in keys if sweep.values[key][job] != sweep.values[key][jobs[0]]]
        if run.row["cause"] in _OVERWRITES:
            overwrites += _overwrites(run)
        else:
            labels[_kind(run)].append(sweep.label(job, changed) or "the ordinary inputs")

    def clauses(*kinds: str) -> list[str]:
        return [kind.format(joined(_simplest(labels[kind]))) for kind in kinds if kind in labels]

    faults = [*clauses(_BROKEN, _MAKES_NANS), *dict.fromkeys(overwrites)]
    return "; ".join([*(faults or ["no input breaks it"]), *clauses(_UNDECIDED, _REFUSED, _BLIND)])


def _kind(run: Run) -> str:
    if run.verdict in FAULTS:
        return _MAKES_NANS if run.row["cause"] == "made_nan" else _BROKEN
    return _UNDECIDED if run.status else _REFUSED if run.row["cause"] == "refused" else _BLIND


def _overwrites(run: Run) -> list[str]:
    causes = {run.row["cause"], *(row["cause"] for row in run.tensors())}
    return [clause for cause, clause in _OVERWRITES.items() if cause in causes]


def _simplest(labels: list[str]) -> list[str]:
    """Drop the labels that add nothing to another one.

    `a=1 b=2` goes if `a=1` is there. So does a layout of all inputs, if that of one input (`@name`) is there.
    """
    of_one = {label.partition("@")[0] for label in labels if "@" in label}
    labels = [label for label in labels if label not in of_one]
    settings = [set(label.split()) for label in labels]
    return [
        label
        for label, own in zip(labels, settings, strict=True)
        if not any(other < own for other in settings)
    ]
