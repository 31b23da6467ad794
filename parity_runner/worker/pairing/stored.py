"""A recording's tensors as the arrays that pairing reads."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from ..base.recording import Recording
from ..base.tensors import as_numbers
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import Key
from .forms import Arrays, Shape

_MASK = "attention_mask"  # other masks have no fixed meaning: in some, true marks the padding


def comparable(tensor: torch.Tensor) -> np.ndarray:
    """The values as floats, with zeros for NaNs and a mask's huge ones, which would drown a distance."""
    array = as_numbers(tensor)
    array = array if array.dtype.name in ("float32", "float64") else array.astype(np.float64)
    if not array.size or -thresholds.HUGE < array.min() <= array.max() < thresholds.HUGE:
        return array
    return np.where(np.abs(array) < thresholds.HUGE, array, 0)


class Padding:
    """Where a batch of sequences is padded. What a model computes there means nothing."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        mask = arguments.get(_MASK)
        # With a decoder's inputs, a tensor of the mask's shape may belong to other tokens.
        is_usable = isinstance(mask, torch.Tensor) and mask.dim() == 2
        is_usable = is_usable and not any(name.startswith("decoder_") for name in arguments)
        values = as_numbers(mask) if is_usable and mask is not None else np.ones((1, 1))
        is_padded = set(np.unique(values).tolist()) == {0, 1}
        self._valid = values != 0 if is_padded else None

    @classmethod
    def of(cls, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Padding:
        return cls({**dict(zip(names, args)), **kwargs})

    def valid_in(self, shape: Shape) -> np.ndarray | None:
        """False at the padding in a tensor of this shape, or None if it has none."""
        valid = self._valid
        if valid is None or len(shape) < 2:
            return None
        for start in (valid.shape, (valid.size,)):
            if tuple(shape[: len(start)]) == start and len(shape) > len(start):
                return np.broadcast_to(valid.reshape(start + (1,) * (len(shape) - len(start))), shape)
        return valid if tuple(shape) == valid.shape else None


def arrays_in(recording: Recording, keys: Sequence[Key], padding: Padding | None = None) -> Arrays:
    shapes = [tuple(recording.entries[key]["shape"]) for key in keys]

    @functools.lru_cache(maxsize=2)
    def read(number: int) -> np.ndarray:
        return comparable(recording[keys[number]])

    return Arrays(shapes, read, lambda number: padding.valid_in(shapes[number]) if padding else None)


def is_float(recording: Recording, key: Key) -> bool:
    return recording.entries[key]["dtype"] in FORMATS


def label_of(key: Key) -> str:
    """A tensor's name for the table of pairs, such as `layers.0.mlp (input)`."""
    if key.is_result or key.role == "state":
        return key.name
    if not key.name:
        return key.module
    call = f"{key.module or '(root)'}{f' #{key.number + 1}' if key.number else ''}"
    return f"{call} ({key.role}{'' if key.name == '0' else f' {key.name}'})"
