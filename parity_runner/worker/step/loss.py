"""The loss, as a module, so that it is observed like any other."""

from __future__ import annotations

import math
import zlib
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np
import torch

from ..base import compat, nest
from ..base.tensors import dtype_name, is_complex, is_strided, on_cpu, random_like
from ..models.functions import FunctionModule
from ..models.losses import BUILT_IN
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS
from ..protocol.layout_names import EXPANDED, UNIFORM
from .layouts import with_gradients_laid_out

_UNIFORM_WEIGHT = -0.75  # not 1, which a kernel may take for granted


class Loss(FunctionModule):
    def __init__(
        self, function: Callable[[Any, Any], torch.Tensor] | None, seed: int, scale: float | None, layout: str
    ) -> None:
        """`layout` is the job's `gradient_layout`."""
        is_uniform = layout in (EXPANDED, UNIFORM)
        function = None if is_uniform else function  # only a sum has such a gradient
        super().__init__(function or _Projections(seed, bool(scale), is_uniform).total)
        self.is_projection, self._is_ours = function is None, function is None or function in BUILT_IN
        self._scale, self._layout = scale, layout
        self.in_float32 = True  # as in `WorkloadHeader`

    def forward(self, output: Any, targets: Any) -> torch.Tensor | None:
        output = with_gradients_laid_out(output, self._layout)
        if self.is_projection:  # the user's own containers may be hard to rebuild
            output = dict(nest.tensors_in(output))
        # The user did not choose our loss, so it must lose no digits. In bfloat16, a log-probability of -40
        # is rounded by up to 1/8, and its gradient is then off by 13%.
        if self._is_ours and self.in_float32:
            output = nest.mapped(output, _at_least_float32)
        loss = self.function(output, targets)
        if self.is_projection:
            return loss
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise SetupError("The model's loss must be a tensor of one element.")
        return loss

    def gradient_of(self, loss: torch.Tensor) -> torch.Tensor | None:
        """The gradient that the backward pass starts from: `loss_scale`, or None for the usual 1."""
        if not self._scale:
            return None
        if self._scale > FORMATS[dtype_name(loss)].largest:
            raise SetupError(
                f"loss_scale={self._scale:g} is too large for a loss in {dtype_name(loss)}. "
                "Lower it, or compute the loss from `output.float()`."
            )
        return torch.full(loss.shape, self._scale, dtype=loss.dtype).to(loss.device)


class _Projections(NamedTuple):
    """The loss of a model that has none."""

    seed: int
    is_scaled: bool
    is_uniform: bool

    def total(self, output: Any, targets: Any) -> torch.Tensor | None:
        terms = [self._projection(name, t) for name, t in nest.tensors_in(output) if _has_gradient(t)]
        return sum(terms[1:], terms[0]) if terms else None

    def _projection(self, name: str, output: torch.Tensor) -> torch.Tensor:
        """The output's sum under random weights. A plain sum has no gradient after a normalisation."""
        if is_complex(output):
            output = torch.view_as_real(output.resolve_conj())
        if self.is_scaled and output.dtype == torch.float16:  # even without `in_float32`
            output = output.float()
        generator = np.random.RandomState([self.seed % 2**32, zlib.crc32(name.encode())])
        # Multiples of 1/128 and a power of two are the same numbers in every dtype.
        scale = 2.0 ** -min(10, round(math.log2(max(output.numel(), 1)) / 2))
        with compat.unobserved():  # a jitter would break the ties of this rounding
            weights = (random_like(output, generator) * 128).round() * (scale / 128)
            if self.is_uniform:
                weights.fill_(_UNIFORM_WEIGHT * scale)
        return (output * weights.to(output.dtype).to(output.device)).sum()


def seeded_loss(seeds: Mapping[str, torch.Tensor]) -> Callable[[Any, Any], torch.Tensor]:
    """A stand-in for a loss that cannot be run again. It gives each output the gradient that it got then."""

    def loss(output: Any, targets: Any) -> torch.Tensor:
        seeded = [(name, t) for name, t in nest.tensors_in(output) if name in seeds and _has_gradient(t)]
        return _Seeded.apply([seeds[name] for name, _ in seeded], *(tensor for _, tensor in seeded))

    return loss


class _Seeded(torch.autograd.Function):
    """The sum of each output times its gradient. No op of the device's computes it, or could round it."""

    @staticmethod
    def forward(ctx: Any, seeds: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        with compat.unobserved():
            ctx.seeds = [seed.to(output.device).to(output.dtype) for seed, output in zip(seeds, outputs)]
            total = torch.zeros((), dtype=torch.float64)
            for seed, output in zip(map(on_cpu, seeds), map(on_cpu, outputs)):
                total += (seed.double() * output.double())[seed != 0].sum()  # a masked logit may be infinite
            return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        with compat.unobserved():
            return (None, *(seed.clone() for seed in ctx.seeds))


def _at_least_float32(name: str, tensor: torch.Tensor) -> torch.Tensor:
    is_narrow = _has_gradient(tensor) and dtype_name(tensor) in ("bfloat16", "float16")
    return tensor.float() if is_narrow else tensor


def _has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and is_strided(tensor)
