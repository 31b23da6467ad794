"""The ways to spread a model over the ranks: the values of the key `parallel`."""

from __future__ import annotations

import importlib
from typing import Any, Callable, NamedTuple

import torch

from ..base import compat
from ..models import Source
from ..protocol.errors import SetupError


class Parallel(NamedTuple):
    module: torch.nn.Module
    step: Callable[..., Any] | None = None  # the model file's own


def _ddp(source: Source, device: torch.device) -> Parallel:
    model = source.model
    if not any(weight.requires_grad for weight in model.parameters()):  # DDP refuses such a model
        return Parallel(model)
    return Parallel(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))


def _fsdp(source: Source, device: torch.device) -> Parallel:
    """Each block that the model names is a unit. Any other module might not run on every rank."""
    fully_shard = getattr(importlib.import_module("torch.distributed.fsdp"), "fully_shard", None)
    if fully_shard is None:
        raise SetupError(f"parallel=fsdp needs torch 2.6 or later, and this is {torch.__version__}.")
    model, mesh = source.model, _mesh(device)
    kinds = getattr(model, "_no_split_modules", None) or ()
    holders = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for block in reversed(list(model.modules())[1:]):
        # FSDP needs all users of a tied weight in one unit.
        if type(block).__name__ in kinds and all(holders.count(id(w)) <= 1 for w in block.parameters()):
            fully_shard(block, mesh=mesh)
    return Parallel(fully_shard(model, mesh=mesh))


def _mesh(device: torch.device) -> Any:
    meshes = importlib.import_module("torch.distributed.device_mesh")
    return meshes.init_device_mesh(device.type, (torch.distributed.get_world_size(),))


def _tp(source: Source, device: torch.device) -> Parallel:
    """As `from_pretrained` does it, on the model that is already loaded."""
    model: Any = source.model
    if not getattr(model, "tp_plan", None):
        raise SetupError(
            f"parallel=tp uses a transformers model's own tp_plan, and {type(model).__name__} has none. "
            "Give a model file with a parallelize(model) of your own."
        )
    if not hasattr(model, "maybe_distribute_model"):
        raise SetupError("parallel=tp needs a newer transformers, which can shard a model that is loaded.")
    with compat.accelerator_being(device):
        config, _, meshes = model.prepare_distribute_model({"tp_size": torch.distributed.get_world_size()})
    for module in model.modules():  # it expects each layer to have its own weights, and ties them afterwards
        for name, weight in compat.own_parameters(module):
            setattr(module, name, torch.nn.Parameter(weight.data, weight.requires_grad))
    model = model.maybe_distribute_model(model, config, meshes)
    model.tie_weights()
    return Parallel(model)


def _from_file(source: Source, device: torch.device) -> Parallel:
    assert source.parallelize
    made = source.parallelize(source.model)
    parts = made if isinstance(made, (tuple, list)) else (made,)
    if not (len(parts) in (1, 2) and isinstance(parts[0], torch.nn.Module) and callable(parts[-1])):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise SetupError(f"parallelize() must return a module, or (module, step), and not {kinds}.")
    return Parallel(*parts)


SPREAD_BY = {"ddp": _ddp, "fsdp": _fsdp, "tp": _tp, "file": _from_file}
