"""Ways to compute, on the CPU, ops that only a GPU has kernels for."""

from __future__ import annotations

import math
import re
from typing import Any, Sequence

import torch

from ..arithmetic.float64_ops import FORMULAS, exact_form_of
from ..base import compat
from ..step.rnn_cells import CELLS


def run_on_cpu(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The op's leading results. Raises NotImplementedError if there is no way."""
    family, given = compat.op_family(op), compat.op_arguments(op, args, kwargs)
    attention = re.fullmatch(r"_scaled_dot_product_\w+_attention(_backward)?", family)
    if attention:
        return _attention(given, backward=bool(attention[1]))
    formula = {**FORMULAS, **CELLS}.get(compat.op_name(op)) or exact_form_of(op, torch.device("cpu"))
    if formula:
        return compat.op_results(formula(*args, **kwargs))
    if family == "cudnn_grid_sampler":
        return [torch.ops.aten.grid_sampler_2d(*args, 0, 0, True)]
    if family == "cudnn_grid_sampler_backward":
        return list(torch.ops.aten.grid_sampler_2d_backward(args[2], *args[:2], 0, 0, True, [True, True]))
    try:
        return compat.op_results(op(*args, **kwargs))
    except NotImplementedError:
        decomposition = compat.decomposition_of(op)
        if decomposition is None:
            raise
        return compat.op_results(decomposition(*args, **kwargs))


def _attention(given: dict[str, Any], backward: bool) -> list[torch.Tensor]:
    if given.get("dropout_p"):
        raise NotImplementedError("its mask is known only to the kernel")
    query, scale = given["query"], given.get("scale") or given["query"].size(-1) ** -0.5
    group = query.size(-3) // given["key"].size(-3)  # of query heads that share a key head
    key, value = (given[name].repeat_interleave(group, -3) for name in ("key", "value"))
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
    weights = scores.softmax(-1).nan_to_num(0)
    if not backward:
        return [weights @ value]
    gradient = given.get("grad_out", given.get("grad_out_"))
    of_scores = weights * (gradient @ value.mT - (gradient * given["out"]).sum(-1, True)) * scale
    of_key, of_value = (
        each.unflatten(-3, (-1, group)).sum(-3) for each in (of_scores.mT @ query, weights.mT @ gradient)
    )
    return [of_scores @ key, of_key, of_value]
