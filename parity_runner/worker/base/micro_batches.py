"""Running a model on its batch a few samples at a time."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np
import torch

from ..protocol.errors import SetupError
from . import nest


def in_micro_batches(model: Callable[..., Any], count: int) -> Callable[..., Any]:
    """One backward pass from its outputs adds the parts' gradients up, as accumulating them does."""
    return model if count == 1 else functools.partial(_run_in_parts, model, count)


def _run_in_parts(*given: Any, **kwargs: Any) -> Any:
    model, count, *args = given  # the model may have keywords of these names
    arguments = nest.packed(tuple(args), kwargs)
    samples = next((tensor.size(0) for _, tensor in nest.tensors_in(arguments) if tensor.dim()), 0)
    if samples < count:
        raise SetupError(
            f"micro_batches={count} needs as many samples, and the first input has {samples} along its "
            "first dimension."
        )
    sizes = [samples // count + (index < samples % count) for index in range(count)]
    outputs = []
    for index, size in enumerate(sizes):
        part = nest.mapped(arguments, functools.partial(_part_of, samples, sum(sizes[:index]), size))
        part_args, part_kwargs = nest.unpacked(part)
        outputs.append(model(*part_args, **part_kwargs))
    return nest.merged(outputs, functools.partial(_joined, [size / samples for size in sizes]))


def _part_of(samples: int, start: int, size: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An input of another length, such as a mask that all samples share, goes to each part whole."""
    return tensor.narrow(0, start, size) if tensor.dim() and tensor.size(0) == samples else tensor


def _joined(shares: Sequence[float], parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, (torch.Tensor, np.ndarray)) and len(first.shape):
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            shapes = ", ".join(dict.fromkeys(str(tuple(part.shape)) for part in parts))
            raise SetupError(f"micro_batches cannot join outputs along their first dimension: {shapes}.")
        return torch.cat(list(parts)) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    if isinstance(first, (float, np.floating)) or (torch.is_tensor(first) and first.is_floating_point()):
        terms = [part * share for part, share in zip(parts, shares)]
        return sum(terms[1:], terms[0])
    return first
