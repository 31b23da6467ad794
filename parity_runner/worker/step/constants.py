"""Varying the constants of a new model. Zeros, ones and tiny scales hide the faults behind them."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from ..base import compat, nest
from ..base.tensors import is_strided, overwrite, random_like
from ..models import Batch, Source
from ..protocol import thresholds
from .placement import set_mode
from .snapshot import Snapshot

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# A buffer that one of these takes is a flag, a count, a mask or a cache, and other values may be invalid.
_TESTS = ("eq", "ne", "gt", "ge", "lt", "le", "any", "all", "nonzero", "logical_not", "_local_scalar_dense")
_PARTIAL_WRITES = ("index_put", "_index_put_impl", "index_copy", "scatter")


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in _STATISTICS


def only_value(tensor: torch.Tensor) -> float | None:
    if not (tensor.is_floating_point() and tensor.numel() and is_strided(tensor)):
        return None
    values = tensor.detach().reshape(-1)
    if float(values[0]) != float(values[-1]) or bool((values != values[0]).any()):
        return None
    value = float(values[0])
    is_round = abs(value) < thresholds.TINY_CONSTANT or (value * thresholds.ROUND_PARTS).is_integer()
    return value if len(values) > 1 or is_round else None


def saved_ids(model: torch.nn.Module) -> set[int]:
    """The ids of the tensors that a checkpoint would hold."""
    return {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}


def variable_constants(source: Source, state: Mapping[str, torch.Tensor]) -> list[str]:
    """The constants that may be varied: parameters and saved buffers. Other buffers are the formula's."""
    saved = saved_ids(source.model) if state else set()
    found, uncertain = [], {}
    for name, tensor in state.items():
        value = only_value(tensor)
        if value is None or not math.isfinite(value):
            continue
        if isinstance(tensor, torch.nn.Parameter):
            found.append(name)
        elif id(tensor) in saved and (
            value in (0, 1) or (abs(value) < thresholds.TINY_CONSTANT and tensor.numel() > 1)
        ):
            found.append(name)
            uncertain.update({} if is_statistic(name) else {name: tensor})
    discrete = _used_as_discrete(source, uncertain) if uncertain and compat.CAN_WATCH_OPS else uncertain
    return [name for name in found if name not in discrete]


def _used_as_discrete(source: Source, buffers: Mapping[str, torch.Tensor]) -> set[str]:
    names, found = {compat.storage_key(tensor): name for name, tensor in buffers.items()}, set()

    def on_op(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        family = compat.op_family(op)
        is_test = family in _TESTS or not kwargs.get("dtype", torch.float32).is_floating_point
        for operand in args[: 2 if is_test else 1]:
            name = names.get(compat.storage_key(operand))
            if name is not None:
                is_slice = family == "copy" and operand.numel() < buffers[name].numel()
                found.update([name] if is_test or is_slice or family in _PARTIAL_WRITES else [])
        return proceed(op, args, kwargs)

    snapshots, batch = [Snapshot(module) for module in source.model.modules()], source.make_batch(1)
    with contextlib.suppress(Exception), compat.compiling(False), compat.handling_ops([on_op]):
        _run(source.model, batch, next(iter(buffers.values())))  # the comparison will report what it raises
    for snapshot in snapshots:
        snapshot.restore()
    return found


def vary_alike(constants: Mapping[str, torch.Tensor], seed: int) -> None:
    """Give random values to constants that both sides will then load."""
    generator = np.random.RandomState(seed % 2**32)
    for name, tensor in constants.items():
        value = only_value(tensor)
        if value is not None:
            overwrite(tensor, _varied(name, tensor, value, random_like(tensor, generator)))


def _varied(name: str, tensor: torch.Tensor, value: float, noise: torch.Tensor) -> torch.Tensor:
    is_parameter, is_zero = isinstance(tensor, torch.nn.Parameter), abs(value) < thresholds.TINY_CONSTANT
    may_block = (is_parameter or value) and "bias" not in name.rpartition(".")[2]
    if is_zero and may_block:  # behind it, every gradient is next to nothing
        return noise / tensor[0].numel() ** 0.5 if tensor.dim() > 1 and not value else 0.5 + noise / 4
    if is_parameter and tensor.numel() > 1 and (is_zero or abs(value) >= 1):
        return noise * thresholds.SMALL_BIAS if is_zero else value * (1 + noise / 4)
    # It may be a variance, a rate or a share, so it stays positive, and no larger than 1 if it was not.
    return (1 + noise / 2) * thresholds.SMALL_BIAS if is_zero else value * (0.75 + noise / 8)


def vary_alone(tensor: torch.Tensor, seed: int) -> None:
    """Vary a constant that only this side has. Its size seeds the change, so a renamed one gets the same."""
    value = only_value(tensor)
    if value is not None:
        noise = random_like(tensor, np.random.RandomState([seed % 2**32, tensor.numel() % 2**32]))
        overwrite(tensor, value + (1 + noise / 2) * (max(1.0, abs(value)) / 8))


def calibrate_batch_norm(
    model: torch.nn.Module, changeable: Iterable[torch.Tensor], batch: Batch
) -> list[str]:
    """Set fresh BatchNorm statistics from the batch, or a deep net's values would vanish or explode."""
    layers: list[Any] = [m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    allowed = set(map(id, changeable))
    layers = [m for m in layers if {id(m.running_mean), id(m.running_var)} <= allowed]
    if not layers or any(
        bool((m.running_var != 1).any()) or bool((m.running_mean != 0).any()) for m in layers
    ):
        return []
    momenta = [layer.momentum for layer in layers]
    set_mode(model, training=False)
    for layer in layers:
        layer.training, layer.momentum = True, 1.0
    try:
        _run(model, batch, layers[0].running_var)
    except Exception:  # the comparison itself will meet and report it, if it is more than too small a batch
        return ["BatchNorm's statistics could not all be calibrated on this batch."]
    finally:
        for layer, momentum in zip(layers, momenta):
            layer.training, layer.momentum = False, momentum
    return ["BatchNorm's statistics were at their initial values, and were calibrated on the batch."]


def _run(model: torch.nn.Module, batch: Batch, like: torch.Tensor) -> None:
    args, kwargs = nest.mapped(
        (batch.args, batch.kwargs),
        lambda name, t: t.to(like.device, like.dtype if t.is_floating_point() else t.dtype).clone(),
    )
    with torch.no_grad():
        model(*args, **kwargs)
