"""The axes of a sweep that only a worker can settle: torch's ops, and a model's batch sizes and inputs."""

import contextlib
import json
from dataclasses import asdict
from fnmatch import fnmatchcase

from ...config.validate import ConfigError, checked
from ...launch.questions import ask_once
from ...launch.workers import WorkerLost
from ...sides.sides import interpreter_for
from ...worker.protocol.errors import SetupError
from ...worker.protocol.layout_names import for_each, is_for_each
from ...worker.protocol.messages import ListInputs, ListOps, TakesBatchSize
from ...worker.protocol.schema import Job
from .compose import Composer, rehearse
from .grid import Grid
from .overrides import as_typed, key_of, quoted

_NAME, _LAYOUT = "model.name", "input_layout"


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


def with_each_input(jobs: list[list[str]], composer: Composer) -> list[list[str]]:
    """A job with a layout such as sliced@* gives way to one for each input of its own model."""
    known: dict[str, dict[str, int]] = {}

    def apart(overrides: list[str]) -> list[list[str]]:
        layouts = [word.partition("=")[2] for word in as_typed(overrides) if key_of(word) == _LAYOUT]
        if not (layouts and is_for_each(layouts[-1])):
            return [overrides]
        job = rehearse(composer.compose(overrides))
        inputs = json.dumps([asdict(job.model), asdict(job.data)])
        if inputs not in known:
            known[inputs] = _ranks_of_inputs(job)
        alone = (
            [f"{_LAYOUT}={quoted(layout)}" if key_of(word) == _LAYOUT else word for word in overrides]
            for layout in for_each(layouts[-1], known[inputs])
        )
        return [each for each in alone if each not in jobs]

    return [each for job in jobs for each in apart(job)]


def _ranks_of_inputs(job: Job) -> dict[str, int]:
    if job.model.source != "op":  # whose inputs are those of many calls
        with contextlib.suppress(ConfigError, SetupError, WorkerLost):  # each job will report it
            job = checked(job)
            return ask_once(interpreter_for(job, job.model), ListInputs(job))
    return {}


def without_unusable_samples(grid: Grid, first: Job) -> Grid:
    """Among those that are tried one at a time: sizes that the model does not take, and idle gradients."""
    if "gradient_layout" in grid.one_at_a_time and not first.backward and len(grid.axis("backward")) < 2:
        grid = grid.with_axis("gradient_layout", grid.axis("gradient_layout")[:1])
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
