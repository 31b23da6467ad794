"""A step's batch, stored as data and loaded again."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Callable, Collection, Sequence

import numpy as np
import torch

from ..arithmetic.rounding import dtype_for, rounded
from ..base import nest
from ..base.recording import Recording, Writer
from ..base.tensors import as_numbers, dtype_name, is_complex, is_inexact, is_strided, laid_out
from ..models import Batch, Source
from ..models.functions import argument_names, names_by_position
from ..protocol.error_hints import as_setup_error
from ..protocol.errors import SetupError
from ..protocol.keys import ROOT, Key
from ..protocol.schema import Job


def scaled_batch(source: Source, step: int, scale: float) -> Batch:
    batch = source.make_batch(step)
    if scale == 1:
        return batch
    args, kwargs = nest.mapped((batch.args, batch.kwargs), lambda name, t: t * scale if is_inexact(t) else t)
    return replace(batch, args=args, kwargs=kwargs)


def store_batch(batch: Batch, dtypes: Sequence[str], writer: Writer) -> None:
    """Store the batch, rounded so that it is exact in each of the sides' `dtypes`."""
    contents = (batch.args, batch.kwargs, batch.targets)
    for name, tensor in nest.tensors_in(contents):
        stride = tensor.stride() if is_strided(tensor) else None
        values = rounded(tensor, dtype_for(dtype_name(tensor), dtypes))
        writer.add(Key(ROOT, 0, "batch", name), values, layout=stride, given_as=dtype_name(tensor))
    given = nest.tensors_in(nest.packed(batch.args, batch.kwargs))
    writer.note(input_gradients=[name for name, tensor in given if tensor.requires_grad])
    writer.note(batch=_outline(contents), batch_size=batch.size, dtypes=dtypes)


def _outline(value: Any) -> Any:
    """The batch's nesting as JSON, or None if it holds objects that only the model's code can make."""
    if isinstance(value, torch.Tensor):
        return {"tensor": True} if is_strided(value) and not is_complex(value) else None
    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    if type(value) in (tuple, list) or (type(value) is dict and all(isinstance(k, str) for k in value)):
        items = [_outline(item) for item in (value.values() if isinstance(value, dict) else value)]
        labels = list(value) if isinstance(value, dict) else None
        return None if None in items else {"kind": type(value).__name__, "items": items, "labels": labels}
    return None


def _skeleton(outline: dict[str, Any]) -> Any:
    if "items" not in outline:
        return torch.zeros(0) if "tensor" in outline else outline["value"]
    items = [_skeleton(item) for item in outline["items"]]
    if outline["kind"] == "dict":
        return dict(zip(outline["labels"], items))
    return tuple(items) if outline["kind"] == "tuple" else items


def stored_arguments(workload: Recording) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The batch's args and kwargs as they were stored, for a side that has no model to make them."""
    outline = workload.workload_header.batch
    if outline is None:
        raise SetupError(
            "The reference's batch holds objects that only its own code can make. Give it plain tensors."
        )
    args, kwargs, _ = nest.mapped(_skeleton(outline), lambda name, _: workload[Key(ROOT, 0, "batch", name)])
    return args, kwargs


def by_position(source: Source, keywords: Collection[str]) -> Callable[..., Batch]:
    """A `make_batch` for a candidate that takes only these keywords, and has its own names for the others."""

    def make_batch(step: int = 1) -> Batch:
        batch = source.make_batch(step)
        if "**" in keywords or set(batch.kwargs) <= set(keywords):
            return batch
        names = argument_names(source.model)[len(batch.args) :]
        moved = list(itertools.takewhile(batch.kwargs.__contains__, names))
        kept = {name: value for name, value in batch.kwargs.items() if name not in moved}
        return replace(batch, args=(*batch.args, *(batch.kwargs[name] for name in moved)), kwargs=kept)

    return make_batch


def save_batch(source: Source, job: Job, path: str) -> list[str]:
    """Write the first step's inputs as a job would give them, under their arguments' names."""
    batch = scaled_batch(source, 1, job.input_scale)
    named = {**dict(zip(names_by_position(argument_names(source.model)), batch.args)), **batch.kwargs}
    dtypes = [job.dtype, job.reference.dtype]
    arrays = {
        name: as_numbers(rounded(tensor, dtype_for(dtype_name(tensor), dtypes)))
        for name, tensor in nest.tensors_in(named)
    }
    with as_setup_error(f"save_batch={path} cannot be written"), open(path, "xb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    return [f"{name} ({array.dtype} {list(array.shape)})" for name, array in arrays.items()]


def load_batch(workload: Recording, source: Source, as_given: bool) -> Any:
    """(args, kwargs, targets), on the CPU. Its floats are in float64, unless they are wanted `as_given`."""

    def stored(name: str, own: torch.Tensor) -> torch.Tensor:
        key = Key(ROOT, 0, "batch", name)
        values = workload[key]
        if not is_strided(own):
            return values.to_sparse()
        dtype = (
            own.dtype if is_complex(own) else torch.float64 if values.is_floating_point() else values.dtype
        )
        if as_given:
            dtype = getattr(torch, workload.entries[key].get("given_as", dtype_name(values)))
        return laid_out(values, workload.entries[key]["layout"], dtype, torch.device("cpu"))

    if workload.workload_header.batch is not None:
        return nest.mapped(_skeleton(workload.workload_header.batch), stored)
    own = source.make_batch(workload.workload_header.step)
    return nest.mapped((own.args, own.kwargs, own.targets), stored)
