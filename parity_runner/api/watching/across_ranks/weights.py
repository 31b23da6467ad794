"""The weights of a live model on one rank, and where they lie in those of one device."""

import copy
from dataclasses import replace
from typing import Any

import torch

from ....config.validate import ConfigError
from ....wording import some_names
from ....worker.base import compat
from ....worker.protocol.keys import PART, ROOT
from ....worker.protocol.ranks import Holding
from ....worker.ranks.holdings import holdings_of
from ....worker.ranks.names import named_tensors, names_in, unwrapped

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SPREADING = ("torch.distributed", "transformers.distributed")  # the packages whose hooks only move shards


class LiveWeights:
    """Made as the block begins, while FSDP has its weights sharded and they equal the plain model's."""

    def __init__(self, model: torch.nn.Module, plain: torch.nn.Module | None) -> None:
        self.model, self.root = model, unwrapped(model)
        self._paths = names_in(model, {})
        self.names = {each: PART if name == ROOT else name for each, name in self._paths.items()}
        self.weights = named_tensors(model, self._paths, compat.own_parameters)
        self.is_derived = plain is None
        self.plain = _on_one_device(self.root) if plain is None else plain
        whole = dict(self.plain.named_parameters())
        if lone := sorted(whole.keys() ^ self.weights.keys()):
            raise ConfigError(
                f"Only one of the model and reference_model has {some_names(lone)}. watch needs a part of "
                "each weight on each rank, under its name. Check other layouts with a model file and `ranks`."
            )
        self.holdings = [
            each for name, weight in self.weights.items() for each in _holdings_of(name, weight, whole[name])
        ]
        for name, buffer in self.plain.named_buffers():
            if name in self.buffers and self.buffers[name].shape == buffer.shape:
                self.holdings += _holdings_of(name, self.buffers[name], buffer)

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        return named_tensors(self.model, self._paths, compat.own_buffers)

    @property
    def modes(self) -> dict[str, bool]:
        return {
            self._paths[id(each)]: each.training for each in self.model.modules() if id(each) in self._paths
        }

    @property
    def splits_layers(self) -> bool:
        """Whether several ranks work on the same samples, as under tensor parallelism."""
        is_fsdp = any(map(compat.is_fsdp_unit, self.model.modules()))
        whole = dict(self.plain.named_parameters())
        weights: dict[str, Any] = self.weights
        return any(
            sum(not each.is_replicate() for each in weight.placements) > is_fsdp
            if hasattr(weight, "placements")
            else weight.shape != whole[name].shape
            for name, weight in weights.items()
        )


def _holdings_of(name: str, own: torch.Tensor, whole: torch.Tensor) -> list[Holding]:
    """Only a shard that was cut by hand has to be found by its values."""
    rank = torch.distributed.get_rank()
    if own.shape == whole.shape:
        whole = torch.arange(whole.numel(), dtype=torch.float64).view(whole.shape)
        own = compat.sharded_like(own, whole)
    found = holdings_of(name, own, {name: whole.detach().cpu()}, rank)
    if not found and compat.shard_of(own).numel():
        raise ConfigError(
            f"This rank's `{name}` is no part of reference_model's. Give that the model's present weights."
        )
    return [replace(each, local=name) for each in found]


def _on_one_device(spread: torch.nn.Module) -> torch.nn.Module:
    """The model without FSDP and DTensor. Its weights have no values until a step gives them theirs."""
    made: dict[int, Any] = {}

    def plain(module: Any) -> Any:
        module = unwrapped(module)
        if id(module) not in made:
            kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith(_SPREADING))
            own: Any = object.__new__(next(kinds))
            made[id(module)] = own
            state = {name: value for name, value in vars(module).items() if not _only_spreads(name, value)}
            vars(own).update({name: copy.copy(v) if isinstance(v, dict) else v for name, v in state.items()})
            for hooks in (vars(own)[name] for name in _HOOKS):
                for number in [number for number, hook in hooks.items() if _only_spreads("", hook)]:
                    del hooks[number]
            own._modules.update({name: child and plain(child) for name, child in module._modules.items()})
            for name, weight in compat.own_parameters(module):
                empty = torch.nn.Parameter(
                    torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad
                )
                compat.set_parameter(own, name, made.setdefault(id(weight), empty))
        return made[id(module)]

    return plain(spread)


def _only_spreads(name: str, value: Any) -> bool:
    function = getattr(value, "func", value)  # of a partial
    home = getattr(function, "__module__", None) or type(function).__module__
    return name.startswith("__composable_api") or str(home).startswith(_SPREADING)
