"""Building a side's optimizer, and finding its weights and parts."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from ..models import Source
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
