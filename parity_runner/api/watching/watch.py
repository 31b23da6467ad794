"""`watch`, which refuses bad arguments before the loop begins."""

import numbers
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ...config.validate import ConfigError
from ...worker.protocol.errors import SetupError
from ...worker.step.subclasses import refuse_sharded
from ...worker.training.optimizers import weights_of
from ..options import job_from
from .choice import Choice
from .loop import Watch
from .steps import Steps

_KEYS = ("tolerance", "reference", "repeats", "derivatives", "derivatives_exempt", "keep", "max_trace_gb")


def watch(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    at_steps: Iterable[int] | None = None,
    non_finite: bool = False,
    output_dir: str | PathLike[str] | None = None,
    **keys: Any,
) -> Watch:
    """A context in which some steps of your own training loop are checked. Its `reports` has one for each.

    `at_steps` are counted from 1 within the block. By default, each optimizer's first step that moves its
    weights is checked. `non_finite` also checks the first step with a NaN or an infinity.
    The optimizer is found when it first steps, so name it only to leave others out.
    `keys` are those of the config that say how to judge, such as `tolerance`.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"watch needs a torch.nn.Module, not {type(model).__name__}.")
    try:
        refuse_sharded(model)
    except SetupError as error:
        raise ConfigError(str(error)) from None
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules()):
        raise ConfigError(
            "SyncBatchNorm cannot be watched: each rank checks for itself, and it needs them all."
        )
    own = set(map(id, model.parameters()))
    if optimizer is not None and not (
        hasattr(optimizer, "param_groups") and own & set(map(id, weights_of(optimizer)))
    ):
        raise ConfigError(
            "The optimizer must be a torch.optim.Optimizer that holds some of the model's parameters."
        )
    if unknown := sorted(set(keys) - set(_KEYS)):
        raise ConfigError(
            f"watch has no argument {unknown[0]}. Of the config's keys it takes {', '.join(_KEYS)}."
        )
    job_from(keys, "", has_reference_model=False)  # a bad value is refused now, and not hours into the loop
    choice = Choice(model, _steps_from(at_steps, non_finite), has_named_optimizer=optimizer is not None)
    folder = None if output_dir is None else _made(output_dir)
    return Watch(Steps(model, choice, non_finite, folder, keys), optimizer)


def _made(output_dir: str | PathLike[str]) -> Path:
    try:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make output_dir {output_dir}: {error.strerror}.") from None
    return Path(output_dir).absolute()


def _steps_from(at_steps: Any, non_finite: bool) -> set[int] | None:
    if at_steps is None:
        return set() if non_finite else None
    steps = list(at_steps) if isinstance(at_steps, Iterable) else [at_steps]
    if not all(isinstance(step, numbers.Integral) and int(step) >= 1 for step in steps):
        raise ConfigError(f"at_steps={at_steps!r} is not valid: it must list whole numbers, counted from 1.")
    return set(steps)
