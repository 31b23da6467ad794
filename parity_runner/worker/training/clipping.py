"""What unscaling and clipping may do to the gradients by round-off."""

from __future__ import annotations

import math
from typing import Callable, Iterable, Iterator

import numpy as np
import torch

from ..base.tensors import dtype_name
from ..protocol import thresholds
from ..protocol.formats import Precision, narrowest
from ..protocol.keys import Key
from .allowance import Change, Roundings
from .recorded_update import RecordedUpdate
from .trainer import Trainer
from .update_record import CLIPPED, GRADIENT

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def factor_for(norm: float, largest: float) -> float:
    return min(1.0, largest / (norm + _EPSILON))


def clipped_gradients(recorded: RecordedUpdate, trainer: Trainer) -> Iterator[tuple[Key, Change]]:
    """Compare the candidate's clipped gradients with the trainer's, after its `prepare_gradients`."""
    in_norm = (recorded[key] for key in recorded.keys_by_role[GRADIENT]) if trainer.clip_grad_norm else ()
    roundings = roundings_of_clipping(in_norm, trainer.loss_scale or 1, trainer.dtype)
    clipped = (key for key in recorded.keys_by_role[CLIPPED] if key.module not in recorded.lone_zeros)
    for key in (key for key in clipped if 0 not in recorded.entries[key]["shape"]):
        stored = recorded[key]
        yield key, Change(stored, recorded.counterpart(trainer, key), None, roundings(dtype_name(stored)))


def roundings_of_clipping(
    in_norm: Iterable[torch.Tensor], scale: float = 1, own_dtype: str = "float64"
) -> Callable[[str], Roundings]:
    """A function from a gradient's dtype to the roundings that clipping is allowed.

    `in_norm` are the gradients whose norm was taken, and `own_dtype` is the reference's.
    """
    of_norm = _error_of_plainest_norm(in_norm, scale, own_dtype)

    def roundings(dtype: str) -> Roundings:
        precision = Precision.of(narrowest(dtype, own_dtype))
        return Roundings(
            precision, 2, thresholds.CLIPPING_ROUNDINGS * precision.unit + thresholds.NORM_MARGIN * of_norm
        )

    return roundings


def _error_of_plainest_norm(gradients: Iterable[torch.Tensor], scale: float, own_dtype: str) -> float:
    """The norm's relative error if its squares are added one by one, as torch's CPU kernels nearly do."""
    lost = total = 0.0
    for stored in gradients:
        squares = (stored.double() / scale).reshape(-1).numpy() ** 2
        accumulator = "float64" if dtype_name(stored) == own_dtype == "float64" else "float32"
        with np.errstate(all="ignore"):
            plain = float(np.cumsum(squares, dtype=accumulator)[-1:].sum())
            lost, total = lost + abs(plain - squares.sum()), total + squares.sum()
    return float(lost / total / 2) if 0 < total < math.inf and lost < math.inf else 0.0
