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
    return nest.merged(outputs, functools.partial(_joined, sizes))


def _part_of(samples: int, start: int, size: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An input of another length, such as a mask that all samples share, goes to each part whole."""
    return tensor.narrow(0, start, size) if tensor.dim() and tensor.size(0) == samples else tensor


def _joined(sizes: Sequence[int], parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, (torch.Tensor, np.ndarray)) and len(first.shape):
        dim = _batch_dimension(sizes, [tuple(part.shape) for part in parts])
        return torch.cat(list(parts), dim) if isinstance(first, torch.Tensor) else np.concatenate(parts, dim)
    if isinstance(first, (float, np.floating)) or (torch.is_tensor(first) and first.is_floating_point()):
        terms = [part * (size / sum(sizes)) for part, size in zip(parts, sizes)]
        return sum(terms[1:], terms[0])
    return first


def _batch_dimension(sizes: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> int:
    """The first, unless that cannot hold whole samples and a later one does, as in an RNN's state."""
    lengths = list(zip(*shapes))
    holds_samples = all(length % size == 0 for length, size in zip(lengths[0], sizes))
    dim = lengths.index(tuple(sizes)) if tuple(sizes) in lengths and not holds_samples else 0
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
        listed = ", ".join(map(str, dict.fromkeys(shapes)))
        raise SetupError(f"micro_batches cannot join outputs of the shapes {listed}.")
    return dim
