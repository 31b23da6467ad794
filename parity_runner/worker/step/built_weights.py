"""A model's weights as it was built, in few enough numbers for the driver and for a trace."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch

from ..arithmetic.rounding import rounded
from ..base.statistics import sampling_step
from ..base.tensors import as_array, dense, digest, dtype_name, is_strided
from ..models import Source
from ..protocol import thresholds
from ..protocol.messages import DescribeWeights
from ..protocol.records import BuiltWeight, BuiltWeights
from . import workload
from .constants import is_statistic, only_value, saved_ids, variable_constants


def describe_weights(source: Source, request: DescribeWeights) -> BuiltWeights:
    """Summarise each parameter and buffer, under the candidate's name for it."""
    model, partners, found = source.model, request.partners, BuiltWeights(request.dtypes)
    state, saved = workload.state_of(model), saved_ids(model)
    for name, parts in partners.grouped(state).items():
        tensor, drawn = workload.joined(name, parts), {source.drawn.get(id(part), False) for part in parts}
        is_parameter = isinstance(parts[0], torch.nn.Parameter)
        dtype = workload.shared_dtype(name, tensor, request)
        found.tensors[name] = BuiltWeight(
            kind="parameter" if is_parameter else "statistic" if is_statistic(name) else "buffer",
            dtype=dtype_name(tensor),
            is_saved=id(parts[0]) in saved,
            is_trained=parts[0].requires_grad,
            is_drawn=drawn.pop() if len(drawn) == 1 else False,
            constant=only_value(tensor),
            **_of_values(_exact(tensor)),
            rounded_digest=digest(_exact(rounded(tensor, dtype))),
        )
    found.variable = [partners.name_of(own) for own in variable_constants(source, state)]
    found.attributes = [
        f"{partners.name_of(path)}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and is_strided(value) and not value.requires_grad
    ]
    return found


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    """The values in float32 if that is exact, else float64, so equal values hash alike in any dtype."""
    values = dense(tensor).cpu()
    narrow = values.float()
    is_held = values.element_size() < 8 or torch.equal(narrow.to(values.dtype), values)
    return narrow if is_held else values.double()


def _of_values(values: torch.Tensor) -> Mapping[str, Any]:
    array = as_array(values)
    bits = array.reshape(-1).view(np.uint32)
    step = sampling_step(array.size, thresholds.SAMPLED_OF_WEIGHT)
    swapped = array.swapaxes(0, 1) if array.ndim > 1 else array
    return {
        "shape": list(array.shape),
        "digest": digest(values),
        "unordered_digest": f"{int(bits.sum(dtype=np.uint64)):x} {int(np.bitwise_xor.reduce(bits)):x}",
        "total": float(array.sum(dtype=np.float64)),
        "sample": array.flat[::step].tolist(),
        "transposed_sample": swapped.flat[::step].tolist(),
    }
