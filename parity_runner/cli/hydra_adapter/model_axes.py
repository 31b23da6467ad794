"""The axes of a sweep that only a worker can settle: torch's ops, and a model's batch sizes."""

import contextlib
from fnmatch import fnmatchcase

from ...comparison.sides.sides import interpreter_for
from ...config.schema import Job
from ...config.validate import ConfigError, checked
from ...launch.questions import ask_once
from ...launch.workers import WorkerLost
from ...worker.protocol.errors import SetupError
from ...worker.protocol.messages import ListOps, TakesBatchSize
from .grid import Grid
from .overrides import as_typed, quoted

_NAME = "model.name"


def with_ops_named(grid: Grid, first: Job) -> Grid:
    """Each pattern among the names of ops gives way to those that it matches."""
    if first.model.source != "op":
        return grid
    names = [word.partition("=")[2] for word in as_typed(grid.axis(_NAME))] or [first.model.name or ""]
    if not any("*" in name for name in names):
        return grid
    try:
        known = ask_once(interpreter_for(checked(first), first.model), ListOps())
    except (SetupError, WorkerLost) as error:
        raise ConfigError(str(error)) from None
    ops: list[str] = []
    for name in names:
        matching = [op for op in known if fnmatchcase(op, name)] if "*" in name else [name]
        if not matching:
            raise ConfigError(f"{_NAME}={name} matches none of torch's ops, such as nn.functional.gelu.")
        ops += matching
    return grid.with_axis(_NAME, [f"{_NAME}={quoted(op)}" for op in dict.fromkeys(ops)])


def without_unusable_batch_sizes(grid: Grid, first: Job) -> Grid:
    """Among samples that are tried one at a time, those for a model whose inputs have one size."""
    sizes = grid.axis("batch_size")
    if "batch_size" in grid.one_at_a_time and first.batch_size is None and not _takes_batch_size(first):
        return grid.with_axis("batch_size", sizes[:1])
    return grid


def _takes_batch_size(job: Job) -> bool:
    if job.model.source == "file" and job.data.source == "random" and not job.model.input_shape:
        with contextlib.suppress(ConfigError, SetupError, WorkerLost):  # each job will report it
            job = checked(job)
            return ask_once(interpreter_for(job, job.model), TakesBatchSize(str(job.model.path), job.imports))
    return job.model.source != "op"
