"""The loss, as a module, so that it is observed like any other."""

from __future__ import annotations

import math
import zlib
from typing import Any, Callable

import numpy as np
import torch

from ..base import nest
from ..base.tensors import is_complex, is_strided, random_like
from ..models.from_file import FunctionModule
from ..protocol.errors import SetupError


class Loss(FunctionModule):
    def __init__(self, function: Callable[[Any, Any], torch.Tensor] | None, seed: int) -> None:
        super().__init__(function or self._projections)
        self._seed, self._is_ours = seed, function is None

    def forward(self, output: Any, targets: Any) -> torch.Tensor | None:
        loss = self.function(output, targets)
        if self._is_ours:
            return loss
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise SetupError("The model's loss must be a tensor of one element.")
        return loss

    def _projections(self, output: Any, targets: Any) -> torch.Tensor | None:
        terms = [self._projection(name, t) for name, t in nest.tensors_in(output) if _has_gradient(t)]
        return sum(terms[1:], terms[0]) if terms else None

    def _projection(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """A plain sum would not do: after a normalisation it has no gradient."""
        if is_complex(output):
            output = torch.view_as_real(output)
        generator = np.random.RandomState([self._seed % 2**32, zlib.crc32(name.encode())])
        # Multiples of 1/128 and a power of two are the same numbers in every dtype.
        scale = 2.0 ** -min(10, round(math.log2(max(output.numel(), 1)) / 2))
        weights = (random_like(output, generator) * 128).round() * (scale / 128)
        return (output * weights.to(output.dtype).to(output.device)).sum()


def _has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and is_strided(tensor)
