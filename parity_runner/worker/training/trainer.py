"""What follows a backward pass: unscaling and clipping the gradients, and the optimizer's step."""

from __future__ import annotations

import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base import nest
from ..base.tensors import dense, dtype_name, is_strided
from ..protocol.messages import OptimizerChoice
from ..step.placed_model import PlacedModel
from .casts import following_casts
from .epsilons import Epsilons, narrowed_copy
from .optimizers import build_optimizer, weights_of


@dataclass
class Trainer:
    weights: dict[str, list[torch.Tensor]]  # by the candidate's names, as `Partners.grouped` gives them
    optimizer: Any
    scheduler: Any = None
    clip_grad_norm: float | None = None
    loss_scale: float | None = None
    is_plain: bool = False
    epsilons: Epsilons = field(default_factory=Epsilons)

    @classmethod
    def of(cls, placed: PlacedModel, choice: OptimizerChoice) -> Trainer:
        own: dict[str, torch.Tensor] = {n: p for n, p in placed.model.named_parameters() if is_strided(p)}
        weights = placed.partners.grouped(own)
        dtypes = {name: placed.shared_dtype(name) for name in weights}
        stands_for = dtypes.values() if placed.setup.dtype == "float64" else ()
        build = functools.partial(build_optimizer, choice.optimizer, placed.source, choice.is_plain)

        def in_candidates_dtypes() -> tuple[Any, Any]:
            return build(narrowed_copy(placed.model, weights, dtypes))

        def step_in_candidates_dtypes() -> None:
            for each in filter(None, in_candidates_dtypes()):
                each.step()

        with Epsilons(stands_for, in_candidates_dtypes).given():
            optimizer, scheduler = build()
        return cls(
            weights,
            optimizer,
            scheduler,
            clip_grad_norm=placed.job.clip_grad_norm,
            loss_scale=placed.job.loss_scale,
            is_plain=choice.is_plain,
            epsilons=Epsilons(stands_for, step_in_candidates_dtypes),
        )

    @property
    def updated(self) -> dict[str, list[torch.Tensor]]:
        """The weights that an update may change. An optimizer that is given a frozen one could decay it."""
        given = set(map(id, weights_of(self.optimizer)))
        return {n: ws for n, ws in self.weights.items() if any(w.requires_grad or id(w) in given for w in ws)}

    @property
    def dtype(self) -> str:
        return dtype_name(dense(weights_of(self.optimizer)[0]))

    @property
    def changes_gradients(self) -> bool:
        return bool(self.clip_grad_norm or self.loss_scale)

    def prepare_gradients(self) -> bool:
        """Unscale and clip. Returns False to skip the step, as GradScaler does after an overflow."""
        weights = [part for parts in self.weights.values() for part in parts]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if self.loss_scale:
            if self.has_overflowed(gradients):
                return False
            for gradient in gradients:
                gradient.data.div_(self.loss_scale)
        if self.clip_grad_norm:
            self.clip(weights)
        return True

    def has_overflowed(self, gradients: list[torch.Tensor]) -> bool:
        return not all(bool((dense(gradient).abs() < math.inf).all()) for gradient in gradients)

    def clip(self, weights: list[torch.Tensor]) -> None:
        clip: Any = torch.nn.utils.clip_grad_norm_
        is_choice = self.is_plain and "foreach" in inspect.signature(clip).parameters
        clip(weights, self.clip_grad_norm, **({"foreach": False} if is_choice else {}))

    def gradient_of(self, weight: torch.Tensor) -> torch.Tensor | None:
        return weight.grad

    def step_as_reference(self) -> None:
        with self.epsilons.given(), following_casts(self.epsilons.dtypes):
            self.optimizer.step()

    def advance_schedule(self) -> None:
        if self.scheduler is not None:
            with self.epsilons.given():
                self.scheduler.step()

    def state_of(self, name: str) -> dict[str, torch.Tensor]:
        """The optimizer's tensors for one weight. Empty if this side holds the weight in several parts."""
        weight, *others = self.weights[name]
        found = [] if others else nest.tensors_in(self.optimizer.state.get(weight, {}))
        return {slot: tensor for slot, tensor in found if is_strided(tensor)}
