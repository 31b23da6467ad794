"""`watch`, which refuses bad arguments before the loop begins."""

import numbers
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ...config.validate import ConfigError
from ...worker.step.subclasses import is_sharded
from ...worker.training.optimizers import weights_of
from ..options import job_from
from .across_ranks.loop import RanksWatch
from .choice import Choice
from .loop import Watch
from .step_check import is_distributed
from .steps import Steps

_KEYS = ("tolerance", "reference", "repeats", "derivatives", "derivatives_exempt", "keep", "max_trace_gb")


def watch(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    reference_model: torch.nn.Module | None = None,
    at_steps: Iterable[int] | None = None,
    non_finite: bool = False,
    output_dir: str | PathLike[str] | None = None,
    **keys: Any,
) -> Watch | RanksWatch:
    """A context in which some steps of your own training loop are checked. Its `reports` has one for each.

    `at_steps` are counted from 1 within the block. By default, each optimizer's first step that moves its
    weights is checked. `non_finite` also checks the first step with a NaN or an infinity.
    The optimizer is found when it first steps, so name it only to leave others out.
    In a job with several ranks, `reference_model` is the plain model, and the step is held against that on
    one device. A model under FSDP2 or DTensor is always checked so. Every rank must then enter the context.
    `keys` are those of the config that say how to judge, such as `tolerance`.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"watch needs a torch.nn.Module, not {type(model).__name__}.")
    is_across_ranks = reference_model is not None or is_sharded(model)
    _refuse_what_needs_other_means(model, reference_model, is_across_ranks, non_finite)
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
    if is_across_ranks:
        return RanksWatch(model, reference_model, optimizer, choice, folder, keys)
    return Watch(Steps(model, choice, non_finite, folder, keys), optimizer)


def _refuse_what_needs_other_means(
    model: torch.nn.Module, plain: Any, is_across_ranks: bool, non_finite: bool
) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ConfigError(
            "watch takes FSDP2, and not FullyShardedDataParallel. Check that with a model file and `ranks`."
        )
    if plain is not None and (not isinstance(plain, torch.nn.Module) or is_sharded(plain) or plain is model):
        raise ConfigError("reference_model must be a torch.nn.Module of its own, with whole weights.")
    if is_across_ranks and not (is_distributed() and torch.distributed.get_world_size() > 1):
        raise ConfigError(
            "reference_model and sharded models need a job with several ranks. In one process, use compare."
        )
    if is_across_ranks and non_finite:
        raise ConfigError(
            "non_finite cannot go with a sharded model or reference_model. Name the step in at_steps."
        )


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
