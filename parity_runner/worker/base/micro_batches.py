"""Running a model on its batch a few samples at a time, by a layout that was found beforehand."""

from __future__ import annotations

import functools
import numbers
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch

from ..protocol.batch_layout import ALONG, MEAN, SUM, BatchLayout, Join
from ..protocol.errors import SetupError
from . import compat, nest
from .tensors import is_inexact, is_strided, on_cpu, overwrite

ARRAYS = (torch.Tensor, np.ndarray)
VALUES = (*ARRAYS, numbers.Number, np.generic)


def in_micro_batches(model: Callable[..., Any], count: int, layout: BatchLayout | None) -> Callable[..., Any]:
    """The model, run on `count` parts of its batch. A backward pass adds the parts' gradients up."""
    if count == 1:
        return model
    assert layout is not None
    return functools.partial(_run_in_parts, model, count, layout)


def _run_in_parts(*given: Any, **kwargs: Any) -> Any:
    model, count, layout, *args = given  # the model may have keywords of these names
    arguments = nest.packed(tuple(args), kwargs)
    sizes, outputs = sizes_in(arguments, layout, count, "micro_batches"), []
    for index in range(count):
        own, copies = arguments_of_part(arguments, layout, sizes, index)
        versions = [compat.version(copy) for copy, _ in copies]
        part_args, part_kwargs = nest.unpacked(own)
        outputs.append(model(*part_args, **part_kwargs))
        for (copy, view), version in zip(copies, versions):
            if compat.version(copy) != version:  # the model wrote to its input
                view.copy_(copy)
    return joined_outputs(outputs, layout, sizes)


def sizes_in(arguments: dict[Any, Any], layout: BatchLayout, count: int, key: str) -> list[int]:
    """How many samples each part gets. `key` is the job's key that asks for the parts."""
    items = dict(nest.items_in(arguments))
    for name, dim in layout.inputs.items():
        if len(shape_of(items.get(name))) <= dim:
            raise SetupError(f"{key} splits the input `{name}` of the first batch, and this one lacks it.")
    samples = shape_of(items[layout.lead])[layout.inputs[layout.lead]]
    if samples < count:
        raise SetupError(too_few_samples(key, count, samples))
    return sizes_of(samples, count)


def arguments_of_part(
    arguments: dict[Any, Any], layout: BatchLayout, sizes: Sequence[int], index: int
) -> tuple[dict[Any, Any], list[tuple[torch.Tensor, torch.Tensor]]]:
    """One part's arguments. Also each tensor among them that had to be copied, with its view of the batch."""
    items = dict(nest.items_in(arguments))
    views = shares_of(items, layout.inputs, sizes, index)
    shares = {name: laid_out_like(items[name], view) for name, view in views.items()}
    copies = [(share, views[name]) for name, share in shares.items() if share is not views[name]]
    return nest.replaced(arguments, shares), copies


def joined_outputs(outputs: Sequence[Any], layout: BatchLayout, sizes: Sequence[int]) -> Any:
    return nest.merged(outputs, functools.partial(_joined_by, layout, sizes), layout.outputs)


def too_few_samples(key: str, count: int, samples: int) -> str:
    return f"{key}={count} needs as many samples, and the batch has {samples}."


def shape_of(value: Any) -> tuple[int, ...]:
    """A list has one dimension, and what cannot be split has none."""
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and is_strided(value)):
        return tuple(value.shape)
    return (len(value),) if type(value) in (list, tuple) else ()


def sizes_of(samples: int, count: int) -> list[int]:
    return [samples // count + (index < samples % count) for index in range(count)]


def shares_of(
    items: Mapping[str, Any], dims: Mapping[str, int], sizes: Sequence[int], index: int
) -> dict[str, Any]:
    """One part's share of each input that is split. A sample may have several rows, as flat labels do."""
    shares = {}
    for name, dim in dims.items():
        value = items[name]
        rows = shape_of(value)[dim] // sum(sizes)
        start, length = rows * sum(sizes[:index]), rows * sizes[index]
        if isinstance(value, torch.Tensor):
            shares[name] = value.narrow(dim, start, length)
        else:
            span = slice(start, start + length)
            shares[name] = value[(*[slice(None)] * dim, span)] if dim else value[span]
    return shares


def laid_out_like(whole: Any, share: Any) -> Any:
    """A slice along a later dimension has gaps, which a model that calls `view` would refuse."""
    return share.contiguous() if isinstance(whole, torch.Tensor) and whole.is_contiguous() else share


def _joined_by(layout: BatchLayout, sizes: Sequence[int], name: str, parts: Sequence[Any]) -> Any:
    join = layout.outputs.get(name)
    if join is None and _are_equal(parts):
        return parts[0]
    if join is None or not can_join(join, parts):
        shapes = ", ".join(map(str, dict.fromkeys(map(shape_of, parts))))
        raise SetupError(
            f"micro_batches cannot join the output `{name or 0}` as it did where the batch was looked for. "
            f"Its parts have the shapes {shapes}."
        )
    return joined(join, sizes, parts)


def can_join(join: Join, parts: Sequence[Any]) -> bool:
    shapes = [shape_of(part) for part in parts]
    if join.how != ALONG:
        return len(set(shapes)) == 1
    others = {shape[: join.dim] + shape[join.dim + 1 :] for shape in shapes}
    return len(others) == 1 and all(len(shape) > join.dim for shape in shapes)


def joined(join: Join, sizes: Sequence[int], parts: Sequence[Any]) -> Any:
    if join.how == ALONG:
        return _concatenated(join, sizes, parts)
    if join.how == SUM:
        return sum(parts[1:], parts[0])
    if join.how == MEAN:
        return _mean(sizes, parts)
    return _shared(sizes, parts)


def _concatenated(join: Join, sizes: Sequence[int], parts: Sequence[Any]) -> Any:
    first, dim = parts[0], join.dim
    if not isinstance(first, ARRAYS):
        return type(first)(item for part in parts for item in part)
    concatenate: Any = torch.cat if isinstance(first, torch.Tensor) else np.concatenate
    if not join.turn:
        return concatenate(list(parts), dim)
    before, after = tuple(first.shape[:dim]), tuple(first.shape[dim + 1 :])
    turns = [part.reshape((*before, -1, size * join.turn, *after)) for part, size in zip(parts, sizes)]
    return concatenate(turns, dim + 1).reshape((*before, -1, *after))


def _mean(sizes: Sequence[int], parts: Sequence[Any]) -> Any:
    terms = [part * (size / sum(sizes)) for part, size in zip(parts, sizes)]
    return sum(terms[1:], terms[0])


def _shared(sizes: Sequence[int], parts: Sequence[Any]) -> Any:
    """Join an output that should be equal in all parts. A part that differs shows in value and gradient."""
    first, are_equal = parts[0], _are_equal(parts)
    if isinstance(first, torch.Tensor) and is_strided(first) and is_inexact(first):
        mean = _mean(sizes, parts)
        if are_equal:  # averaging would round it
            with compat.unobserved():
                overwrite(mean, on_cpu(first))
        return mean
    if are_equal:
        return first
    is_float = isinstance(first, (float, np.floating, np.ndarray)) and np.asarray(first).dtype.kind == "f"
    return _mean(sizes, parts) if is_float else list(parts)


def _are_equal(parts: Sequence[Any]) -> bool:
    """An object that cannot be read counts as equal. It is reported as unread later."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        with compat.unobserved():
            return not is_strided(first) or all(torch.equal(on_cpu(first), on_cpu(p)) for p in parts[1:])
    if isinstance(first, (*VALUES, str, bytes)):
        return all(np.array_equal(parts[0], part) for part in parts[1:])
    if isinstance(first, Mapping):
        return all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts)
    return len({(type(part), shape_of(part)) for part in parts}) == 1
