"""A recording's tensors as the arrays that pairing reads."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np
import torch

from ..base.recording import Recording
from ..base.tensors import as_numbers
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import Key
from .forms import Arrays


def comparable(tensor: torch.Tensor) -> np.ndarray:
    """The values as floats, with zeros for NaNs and a mask's huge ones, which would drown a distance."""
    array = as_numbers(tensor)
    array = array if array.dtype.name in ("float32", "float64") else array.astype(np.float64)
    if not array.size or -thresholds.HUGE < array.min() <= array.max() < thresholds.HUGE:
        return array
    return np.where(np.abs(array) < thresholds.HUGE, array, 0)


def arrays_in(
    recording: Recording, keys: Sequence[Key], valid: Callable[[Key], np.ndarray | None] = lambda key: None
) -> Arrays:
    @functools.lru_cache(maxsize=2)
    def read(number: int) -> np.ndarray:
        return comparable(recording[keys[number]])

    return Arrays([tuple(recording.entries[key]["shape"]) for key in keys], read, lambda n: valid(keys[n]))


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
