"""Building a side's optimizer, and copying one."""

from __future__ import annotations

import copy
from collections import defaultdict
from types import FunctionType
from typing import Any, Mapping

import torch

from ..base import nest
from ..models import Source
from ..models.closure import Reach
from ..models.from_target import locate
from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from ..protocol.messages import OPTIMIZER_FORMS
from ..protocol.schema import Optimizer

_TARGETS = {"sgd": "torch.optim.SGD", "adam": "torch.optim.Adam", "adamw": "torch.optim.AdamW"}
_DEFAULTS = {"sgd": {"lr": 1e-3}}  # old releases have none


def build_optimizer(
    config: Optimizer, source: Source, is_plain: bool, spread: torch.nn.Module | None = None
) -> tuple[Any, Any]:
    """The optimizer, and its scheduler or None. `spread` is a module to train in the source's place."""
    args = {name: tuple(v) if isinstance(v, list) else v for name, v in config.args.items()}
    if config.name == "file":
        optimizer, scheduler = _from_file(source, spread, args)
    else:
        target = config._target_ or _TARGETS[config.name or ""]
        args = {name: value for name, value in args.items() if not (is_plain and name in OPTIMIZER_FORMS)}
        constructor, scheduler = locate(target, [], "optimizer"), None
        with as_setup_error(f"Cannot build {target} in torch {torch.__version__}"):
            module = source.model if spread is None else spread
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            if spread is not None and not trained:  # a frozen stage of a pipeline
                trained = [torch.nn.Parameter(torch.zeros(1))]
            optimizer = constructor(trained, **{**_DEFAULTS.get(config.name or "", {}), **args})
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SetupError(f"The optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if is_plain:
        make_plain(optimizer)
    return optimizer, scheduler


def _from_file(source: Source, spread: torch.nn.Module | None, args: Mapping[str, Any]) -> tuple[Any, Any]:
    assert source.make_optimizer
    made = source.make_optimizer(spread, args)
    return tuple(made) if isinstance(made, (tuple, list)) and len(made) == 2 else (made, None)


def make_plain(optimizer: Any) -> None:
    """Switch fused and foreach kernels off, or the reference would share the candidate's faults."""
    for group in optimizer.param_groups:
        group.update({name: False for name in OPTIMIZER_FORMS if name in group})


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizer, and all optimizers that it wraps."""
    parts = [optimizer]
    for part in parts:
        parts += {v for v in vars(part).values() if isinstance(v, torch.optim.Optimizer) and v not in parts}
    return parts


def copy_of(optimizer: Any, replacements: Mapping[int, Any], shares_attributes: bool = False) -> Any:
    """Copy an optimizer with its groups and state. `replacements` stand in for objects in it, by id.

    `copy.deepcopy` would drop a subclass's attributes.
    """
    parts = parts_of(optimizer)
    memo = {**replacements, **{id(part): object.__new__(type(part)) for part in parts}}
    for part in parts:
        for name, value in vars(part).items():
            if name.endswith("_hooks"):
                value = type(value)()
            elif callable(value) and hasattr(type(part), name):
                continue  # a scheduler's `step` calls the original
            elif isinstance(value, FunctionType) or (shares_attributes and callable(value)):
                # One that reaches the optimizer would change the original whenever its copy steps.
                value = Reach(value, also_up_to=(torch.optim.Optimizer,)).rebound(memo)
            elif shares_attributes and name not in ("param_groups", "state"):
                value = memo.get(id(value), value)
            else:
                with as_setup_error(f"Cannot copy the optimizer's `{name}`"):
                    value = _deep_copy(value, memo)
            vars(memo[id(part)])[name] = value
    return memo[id(optimizer)]


def _deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, which is too slow for every step of a loop, on an optimizer's usual containers."""
    if type(value) in nest.PLAIN or id(value) in memo:
        return memo.get(id(value), value)
    if type(value) is list:
        memo[id(value)] = items = []
        items += [_deep_copy(item, memo) for item in value]
    elif type(value) in (dict, defaultdict):
        entries: Any = {} if type(value) is dict else defaultdict(value.default_factory)
        memo[id(value)] = entries
        entries.update({_deep_copy(key, memo): _deep_copy(item, memo) for key, item in value.items()})
    return memo[id(value)] if id(value) in memo else copy.deepcopy(value, memo)
