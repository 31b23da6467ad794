"""Reading all that a model returns: tensors, arrays, numbers and text, in any container."""

from __future__ import annotations

import enum
import numbers
import types
from collections import abc, deque
from typing import Any, Iterator

import numpy as np
import torch

from ..base.nest import child_name
from ..base.tensors import is_readable

_HOLD_NO_RESULT = (type(None), type, types.ModuleType, enum.Enum, torch.nn.Module, torch.dtype, torch.device)
_VALUES = (torch.Tensor, np.ndarray)
_SCALARS = (numbers.Number, np.generic, str, bytes)
_FEW_NUMBERS = 16  # up to this many in a list are judged one by one, and more as one array


def leaves_of(output: Any) -> list[tuple[str, Any]]:
    """All values in a model's output, named as `nest` names them. An opaque object counts as one."""
    return [(name or "0", leaf) for name, leaf in _leaves(output, "", 0, frozenset())]


def _leaves(value: Any, name: str, depth: int, enclosing: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """`depth` counts the plain objects around `value`. Deep in those, only arrays count as results."""
    if isinstance(value, _HOLD_NO_RESULT) or id(value) in enclosing:
        return
    if isinstance(value, torch.Tensor) and getattr(value, "is_nested", False):
        value = value.unbind()
    children = None if isinstance(value, _VALUES + _SCALARS) or _is_long_list(value) else _items(value)
    if children is None and not isinstance(value, _VALUES + _SCALARS + (list, tuple)):
        children = _attributes(value)
        depth += children is not None and not hasattr(value, "__dataclass_fields__")
    if children is None:
        is_public_number = depth == 1 and isinstance(value, numbers.Number) and "._" not in f".{name}"
        if isinstance(value, _VALUES) or not depth or is_public_number:
            yield name, value
        return
    for position, (label, child) in enumerate(children):
        yield from _leaves(child, child_name(name, label, position), depth, enclosing | {id(value)})


def _is_long_list(value: Any) -> bool:
    is_long = isinstance(value, (list, tuple)) and len(value) > _FEW_NUMBERS
    return is_long and all(isinstance(item, numbers.Number) for item in value)


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, abc.Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple, deque, range)):
        return list(enumerate(value))
    if isinstance(value, abc.Set) and all(isinstance(item, numbers.Real) for item in value):
        return list(enumerate(sorted(value)))
    return None


def _attributes(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, (types.FunctionType, types.MethodType)):
        return None
    members = [(n, m) for cls in type(value).__mro__ for n, m in vars(cls).items()]
    slots = [n for n, m in members if isinstance(m, types.MemberDescriptorType) and hasattr(value, n)]
    if hasattr(value, "__array__") or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return None
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name)) for name in slots)]


def as_tensor(leaf: Any) -> torch.Tensor | None:
    """A leaf of an output as a tensor, or None if it cannot be read. Text comes as its bytes."""
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.dequantize() if getattr(leaf, "is_quantized", False) else leaf
        leaf = leaf.to_dense() if getattr(leaf, "is_mkldnn", False) else leaf
        return leaf.detach() if is_readable(leaf) else None
    if isinstance(leaf, (str, bytes)):
        leaf = np.frombuffer(leaf if isinstance(leaf, bytes) else leaf.encode(errors="replace"), np.uint8)
    array = np.array(leaf)
    if array.dtype.kind not in "biufc":
        return None
    # Each platform and library has its own default width for integers.
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype.name))
