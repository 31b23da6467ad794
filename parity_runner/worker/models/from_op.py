"""An op of torch's own test table, by name."""

from __future__ import annotations

from typing import Any

import torch

from ..protocol.error_hints import as_setup_error, require, unknown_choice
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS
from ..protocol.messages import OP_TABLE
from . import op_samples
from .source import Batch, Source, copied_source

_RECIPE = """{definitions}

from {table} import op_db

model = OpSamples(next(info for info in op_db if info.full_name == {name!r}), {dtype})"""


def checkable_ops() -> dict[str, Any]:
    """Those that float64 on the CPU can stand as the truth for."""
    require("expecttest", "model=op", "expecttest")
    table = require(OP_TABLE, "model=op").op_db
    return {info.full_name: info for info in table if _is_checkable(info)}


def _is_checkable(info: Any) -> bool:
    # These give whatever the memory held, need a GPU, or take sparse tensors.
    is_special = any(word in info.full_name for word in ("empty", "resize", "jiterator", "sparse"))
    return info.supports_dtype(torch.float64, "cpu") and not is_special


def load(model: dict[str, Any], job: dict[str, Any]) -> Source:
    ops, name = checkable_ops(), model["name"]
    if name not in ops:
        raise unknown_choice("op with a float64 form on the CPU: model.name", name, ops)
    if job["data"]["source"] != "random" or job["batch_size"] or model["args"]:
        raise SetupError("model=op runs torch's own samples, so it takes no data, batch_size or model.args.")
    dtype = getattr(torch, job["dtype"] if job["dtype"] in FORMATS else "float32")
    with as_setup_error(f"torch cannot make samples of {name} in {job['dtype']}"):
        module = op_samples.OpSamples(ops[name], dtype)
    if not list(module.children()):
        raise SetupError(f"torch has no sample of {name} with values to compare in {job['dtype']}.")

    def make_batch() -> Batch:
        samples = op_samples.chosen_samples(ops[name], dtype, module.has_backward)
        inputs = {f"sample{n}": [t.detach() for t in op_samples.tensors_of(s)] for n, s in samples.items()}
        return Batch((inputs,))

    recipe = _RECIPE.format(definitions=copied_source(op_samples), table=OP_TABLE, name=name, dtype=dtype)
    return Source(module, make_batch, recipe=recipe, has_backward=module.has_backward)
