"""Working out `reference.model.rename` for two live models, either of which may be a function."""

from typing import Any

import torch

from ..config.validate import ConfigError
from ..worker.base import compat
from ..worker.models.closure import Reach, with_weights_of
from ..worker.models.functions import FunctionModule


def names_between(
    ours: torch.nn.Module, theirs: torch.nn.Module, loss: Any, given: dict[str, Any]
) -> dict[str, Any]:
    """The job's `rename`: the one that the caller gave or else a guess, adjusted for a loss with weights."""
    _refuse_one_sided_loss(loss, ours, theirs)
    rename = given or _names_of_partners(ours, theirs)
    return rename if with_weights_of(loss, ours)[0] is ours else _under_model(rename)


def _names_of_partners(ours: torch.nn.Module, theirs: torch.nn.Module) -> dict[str, Any]:
    """If a function closes over just one module, pair that with the other side's, whatever its name.

    For `lambda x: fast(x)` against `lambda x: slow(x)`, this gives `{"fast": "slow"}`.
    """
    own, other = map(_name_of_only_module, (ours, theirs))
    if own is None or other is None or own == other:
        return {}
    inside = ours.get_submodule(own)
    parts = [*inside.named_children(), *compat.own_parameters(inside), *compat.own_buffers(inside)]
    names = {f"{own}.{name}".lstrip("."): f"{other}.{name}".lstrip(".") for name, _ in parts}
    return {own: other} if own and other else names


def _name_of_only_module(model: torch.nn.Module) -> str | None:
    if not isinstance(model, FunctionModule):
        return ""
    names = [name for name, _ in model.named_children()]
    return names[0] if len(names) == 1 else None


def _under_model(rename: dict[str, Any]) -> dict[str, Any]:
    """When the loss has weights of its own, the model is wrapped, and its names begin with `model.`."""
    return {
        f"model.{own}": f"model.{other}" if isinstance(other, str) else [f"model.{part}" for part in other]
        for own, other in rename.items()
    }


def _refuse_one_sided_loss(loss: Any, ours: torch.nn.Module, theirs: torch.nn.Module) -> None:
    one_sided = set(map(id, ours.parameters())) ^ set(map(id, theirs.parameters()))
    for name, each in Reach(loss).found:
        if one_sided & set(map(id, each.parameters() if isinstance(each, torch.nn.Module) else [each])):
            raise ConfigError(
                f"The loss uses `{name}`, whose weights only one of the two models has. "
                "Have each model return that term, and add it in the loss."
            )
