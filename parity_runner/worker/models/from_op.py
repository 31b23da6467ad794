"""An op of torch's own test table, by name."""

from __future__ import annotations

import re
from typing import Any

import torch

from ..protocol.error_hints import as_setup_error, require, unknown_choice
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS
from ..protocol.messages import OP_TABLE
from ..protocol.schema import Model
from . import op_samples
from .source import Batch, JobAtStep, Source, copied_source

# These read memory beyond their inputs' values, need a GPU, take sparse tensors, or depend on the dtype.
_LEFT_OUT = re.compile("empty|resize|partial_views|jiterator|sparse|nextafter|^(c?half|bfloat16|c?float)$")
_RECIPE = """{definitions}

from {table} import op_db

model = OpSamples(next(info for info in op_db if info.full_name == {name!r}), {dtype})"""


def checkable_ops() -> dict[str, Any]:
    """The ops of torch's table for which float64 on the CPU can stand as the truth."""
    require("expecttest", "model=op", "expecttest")
    table = require(OP_TABLE, "model=op").op_db
    return {info.full_name: info for info in table if _is_checkable(info)}


def _is_checkable(info: Any) -> bool:
    return info.supports_dtype(torch.float64, "cpu") and not _LEFT_OUT.search(info.full_name)


def load(model: Model, job: JobAtStep) -> Source:
    ops, name = checkable_ops(), model.name
    if name not in ops:
        raise unknown_choice("op with a float64 form on the CPU: model.name", name, ops)
    if job.data.source != "random" or job.batch_size or model.args:
        raise SetupError("model=op runs torch's own samples, so it takes no data, batch_size or model.args.")
    dtype = getattr(torch, job.dtype if job.dtype in FORMATS else "float32")
    # Where the CPU lacks the op in that dtype, it often cannot make the samples in it either.
    dtype = dtype if ops[name].supports_dtype(dtype, "cpu") else torch.float32
    with as_setup_error(f"torch cannot make samples of {name} in {job.dtype}"):
        module = op_samples.OpSamples(ops[name], dtype)
    samples: dict[str, Any] = dict(module.named_children())
    if not samples:
        raise SetupError(f"torch has no sample of {name} that gives values to compare in {job.dtype}.")
    batch = Batch(({label: sample.tensors for label, sample in samples.items()},))
    recipe = _RECIPE.format(definitions=copied_source(op_samples), table=OP_TABLE, name=name, dtype=dtype)
    has_backward = any(any(sample.differentiable) for sample in samples.values())
    return Source(module, lambda: batch, recipe=recipe, has_backward=has_backward)
