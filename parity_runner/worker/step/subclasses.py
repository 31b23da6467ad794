"""Weights that are tensor subclasses. Quantised ones are checked, and sharded ones are refused."""

from __future__ import annotations

from typing import Any, Iterator

import torch

from ..base import compat, nest
from ..base.statistics import factor_in
from ..base.tensors import is_wrapper
from ..protocol import thresholds
from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError

_SHARDED = {"DTensor", "ShardedTensor", "FullyShardedDataParallel", "FSDPModule"}


def is_sharded(model: torch.nn.Module) -> bool:
    return _first_sharded(model, None) is not None


def refuse_sharded(model: torch.nn.Module, inputs: Any = None) -> None:
    found = _first_sharded(model, inputs)
    if found:
        raise SetupError(
            f"The model must start whole, and {found}. Shard it in a model file's parallelize(), and set "
            "`ranks`. In a loop of your own, use watch."
        )


def _first_sharded(model: torch.nn.Module, inputs: Any) -> str | None:
    parts = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
    for name, part in [*parts, *(("an input", tensor) for _, tensor in nest.tensors_in(inputs))]:
        kinds = sorted(_SHARDED & {cls.__name__ for cls in type(part).__mro__})
        if kinds:
            return f"{name or 'it'} is a {kinds[0]}"
    return None


def _wrapped_in(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    for path, module in model.named_modules():
        for name, tensor in compat.own_parameters(module):
            if is_wrapper(tensor):
                yield f"{path}.{name}".lstrip("."), module, name, tensor


def wrapped_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {full_name: tensor for full_name, _, _, tensor in _wrapped_in(model)}


def convert_wrapped(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast wrapper weights, such as quantised ones. For float64 they become plain, dequantised tensors."""
    converted: dict[int, torch.Tensor] = {}
    for full_name, module, name, tensor in list(_wrapped_in(model)):
        if tensor.dtype != dtype and id(tensor) not in converted:
            values = (_plain(full_name, tensor) if dtype == torch.float64 else tensor).to(dtype)
            converted[id(tensor)] = torch.nn.Parameter(values, tensor.requires_grad)
        compat.set_parameter(module, name, converted.get(id(tensor), tensor))


def distance_from(name: str, tensor: torch.Tensor, stored: torch.Tensor, may_differ: bool) -> float:
    """The error of a wrapper weight against the reference's. It cannot be loaded, so it must be near.

    One that `may_differ`, and is far, has no known error: it may have been rescaled before it was quantised.
    """
    ours, theirs = _plain(name, tensor).cpu().double(), stored.double()
    distance = float((ours - theirs).norm() / (theirs.norm() + 1e-300)) if ours.shape == theirs.shape else 1.0
    if distance > thresholds.BEYOND_QUANTIZATION and may_differ:
        return 0.0
    if distance > thresholds.BEYOND_QUANTIZATION:
        raise SetupError(
            f"`{name}` is a {type(tensor).__name__}, which cannot be given the reference's values, and "
            "its own are not near them. Make both models from the same weights, or set "
            "tolerance=budget if it was rescaled on purpose."
        )
    return distance


def factor_on(name: str, tensor: torch.Tensor, stored: torch.Tensor, distance: float) -> float | None:
    """The factor on the reference's weight that makes most of `distance`. Rounding alone makes none."""
    ours, theirs = _plain(name, tensor).cpu().double(), stored.double()
    excess = factor_in(ours - theirs, theirs) if theirs.numel() > thresholds.MANY else 0.0
    return 1 + excess if abs(excess) > thresholds.MOSTLY_BIAS * distance else None


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    with as_setup_error(f"The values of `{name}`, a {type(tensor).__name__}, cannot be read"):
        values = tensor.detach().dequantize()
        if is_wrapper(values):
            values = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return values
