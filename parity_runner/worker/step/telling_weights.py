"""Changing the weights of a new model that would hide a fault."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy as np
import torch

from ..base import nest
from ..base.tensors import (
    is_strided,
    overwrite,
    random_like,
)
from .placement import set_mode

_SMALL_BIAS = 1 / 16  # large enough to miss in bfloat16, and too small to switch a unit off


def vary_uniform_weights(parameters: Mapping[str, torch.Tensor], seed: int) -> list[str]:
    """Behind zeros every gradient is zero. Ones, or a bias of zeros, hide a kernel that ignores them."""
    generator = np.random.RandomState(seed % 2**32)
    varied = []
    for name, parameter in parameters.items():
        value = _only_value(parameter)
        blocks = value == 0 and "bias" not in name.rsplit(".", 1)[-1]
        if value is None or not (blocks or (parameter.requires_grad and parameter.numel() > 1)):
            continue
        noise = random_like(parameter, generator)
        if blocks:
            values = noise / parameter[0].numel() ** 0.5 if parameter.dim() > 1 else 0.5 + noise / 4
        else:
            values = value * (1 + noise / 4) if value else noise * _SMALL_BIAS
        overwrite(parameter, values)
        varied.append(name)
    if not varied:
        return []
    others = f" and {len(varied) - 1} more" if len(varied) > 1 else ""
    return [f"Weights that are all equal hide faults, so `{varied[0]}`{others} got random values."]


def _only_value(tensor: torch.Tensor) -> float | None:
    if not (tensor.is_floating_point() and tensor.numel() and is_strided(tensor)):
        return None
    values = tensor.detach().reshape(-1)
    is_uniform = float(values[0]) == float(values[-1]) and not bool((values != values[0]).any())
    return float(values[0]) if is_uniform else None


def calibrate_batch_norm(
    model: torch.nn.Module, changeable: Iterable[torch.Tensor], args: Any, kwargs: dict[str, Any]
) -> list[str]:
    """With its initial statistics BatchNorm does nothing, and a deep net's values vanish or explode."""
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
    own = layers[0].running_var
    args, kwargs = nest.mapped(
        (args, kwargs),
        lambda name, t: t.to(own.device, own.dtype if t.is_floating_point() else t.dtype).clone(),
    )
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    except Exception:  # the comparison itself will meet and report it, if it is more than too small a batch
        return ["BatchNorm's statistics could not all be calibrated on this batch."]
    finally:
        for layer, momentum in zip(layers, momenta):
            layer.training, layer.momentum = False, momentum
    return ["BatchNorm's statistics were at their initial values, and were calibrated on the batch."]
