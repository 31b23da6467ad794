"""Which of a model's tensors transformers keeps wide when it loads the model in 16 bits."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch

from ..base.tensors import dtype_name

NARROW = ("bfloat16", "float16")


def dtype_keyword(dtype: str) -> dict[str, Any]:
    import transformers

    key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    return {key: getattr(torch, dtype) if dtype in NARROW else dtype}


def wide_tensors(net: torch.nn.Module) -> dict[str, str]:
    """The dtype of each parameter and buffer that is a float of over 16 bits."""
    tensors = [*net.named_parameters(), *net.named_buffers()]
    return {name: dtype_name(t) for name, t in tensors if t.is_floating_point() and t.element_size() > 2}


def wide_if_loaded_in(dtype: str, architecture: Any, config: Any) -> dict[str, str]:
    """What `wide_tensors` would find after `from_pretrained(dtype=...)`, without reading any weights."""
    if dtype not in NARROW:
        return {}
    with torch.device("meta"):  # a constructor asks for float32 itself where it needs it
        net = architecture._from_config(copy.deepcopy(config), **dtype_keyword(dtype))
    # The class lists the others. Its plain list guards against overflow, which bfloat16 does not need.
    patterns = list(getattr(net, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == "float16":
        patterns += net._keep_in_fp32_modules or ()
    listed = [
        name
        for name, tensor in net.state_dict().items()
        if tensor.is_floating_point() and any(re.search(each.replace("*", ".*"), name) for each in patterns)
    ]
    return {**wide_tensors(net), **dict.fromkeys(listed, "float32")}
