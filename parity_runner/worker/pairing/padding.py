"""Where a batch of sequences is padded. What a model computes there means nothing."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch

from ..base import nest
from ..base.tensors import as_numbers
from ..models.functions import names_by_position
from ..protocol.ports import PADDING_MASK
from .forms import Shape

_OTHER_SEQUENCE = "decoder_"  # in the names of inputs that have a mask of their own


class Padding:
    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """`names` are those of the model's arguments."""
        self._mask = {**dict(zip(names_by_position(names), args)), **kwargs}.get(PADDING_MASK)
        mask = self._mask
        values = as_numbers(mask) if isinstance(mask, torch.Tensor) and mask.dim() == 2 else np.ones((1, 1))
        self._valid = values != 0 if set(np.unique(values).tolist()) == {0, 1} else None

    def __bool__(self) -> bool:
        return self._valid is not None

    def valid_in(self, shape: Shape) -> np.ndarray | None:
        """False at the padding, if a tensor of this shape could have one row for each token."""
        valid = self._valid
        if valid is None or len(shape) < 2:
            return None
        for start in (valid.shape, (valid.size,)):
            if tuple(shape[: len(start)]) == start:
                return np.broadcast_to(valid.reshape(start + (1,) * (len(shape) - len(start))), shape)
        return None

    def refilled(self, batch: Any) -> Any:
        """The batch with other values in its padding. Integers stay within those that it has."""

        def changed(name: str, tensor: torch.Tensor) -> torch.Tensor:
            valid = self.valid_in(tuple(tensor.shape))
            if valid is None or tensor is self._mask or _OTHER_SEQUENCE in name:
                return tensor
            other = (
                tensor + 1
                if tensor.is_floating_point()
                else torch.where(tensor == tensor.max(), tensor.min(), tensor.max())
            )
            return torch.where(torch.from_numpy(valid.copy()), tensor, other)

        return (*nest.mapped(batch[:2], changed), batch[2])
