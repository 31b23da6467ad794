"""What a healthy model needs before it runs in another mode, or on another device than the CPU."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterator

import torch

from ..base import compat, nest
from ..base.tensors import is_inexact

_ASKS_FOR_THE_CPU = re.compile(r"\bcpu (\w+ )?tensor|\b(be|reside) on (the )?cpu|\.cpu\(\)", re.IGNORECASE)
_MOST_TRIES = 32


def move_keeping_ties(model: torch.nn.Module, device: torch.device) -> list[str]:
    """`Module.to`, but tied weights stay tied. Returns the names of those that had to be tied again."""
    places = [
        (f"{path}.{name}".lstrip("."), module, name, tensor)
        for path, module in model.named_modules()
        for name, tensor in compat.own_parameters(module) + compat.own_buffers(module)
    ]
    model.to(device)
    moved: dict[int, torch.Tensor] = {}
    untied = []
    for full_name, module, name, original in places:
        own = getattr(module, name)
        if id(original) not in moved and own is not original:
            compat.copy_gradient_hooks(original, own)
        first = moved.setdefault(id(original), own)
        if own is not first:
            setattr(module, name, first)
            untied += [full_name] if isinstance(own, torch.nn.Parameter) else []
    return untied


def leave_gpus_out(model: torch.nn.Module, device: torch.device) -> bool:
    """Have each DataParallel on another kind of device run its module whole, as on a machine without GPUs."""
    wrappers = [m for m in model.modules() if isinstance(m, torch.nn.DataParallel) and m.device_ids]
    elsewhere = [m for m in wrappers if getattr(m, "src_device_obj", device).type != device.type]
    for wrapper in elsewhere:
        wrapper.device_ids = []
    return bool(elsewhere)


def set_mode(model: torch.nn.Module, training: bool) -> bool:
    """Returns whether `train()` worked. An exported program refuses: its mode is part of its graph."""
    try:
        model.train(training)
    except Exception:
        for module in model.modules():
            module.training = training
        return False
    return True


def let_rnns_run_backward(model: torch.nn.Module) -> bool:
    """Put RNNs in training mode without dropout, since cuDNN has no backward pass in eval mode."""
    layers = [m for m in model.modules() if isinstance(m, torch.nn.RNNBase) and not m.training]
    for layer in layers:
        layer.training, layer.dropout = True, 0.0
    return bool(layers)


def inputs_to_try_on_cpu(error: str, batch: Any) -> Iterator[set[str]]:
    """If the error asks for a tensor on the CPU: sets of the batch's integer tensors, the smallest first.

    Lengths have to stay there, and the token ids beside them must not.
    """
    integers = [name for name, tensor in nest.tensors_in(batch) if not is_inexact(tensor)]
    if integers and _ASKS_FOR_THE_CPU.search(error):
        subsets = (set(s) for size in range(1, len(integers)) for s in itertools.combinations(integers, size))
        yield from itertools.islice(subsets, _MOST_TRIES)
        yield set(integers)


def input_label(name: str) -> str:
    """The user's name for a tensor of (args, kwargs, targets): `0.1` becomes `args[1]`."""
    group, _, inner = name.partition(".")
    return {"0": f"args[{inner}]", "1": inner}.get(group, f"targets.{inner}".rstrip("."))
