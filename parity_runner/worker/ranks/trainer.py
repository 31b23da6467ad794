"""The update on one rank."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base import nest
from ..base.tensors import dense, is_readable, on_cpu
from ..protocol.messages import OptimizerChoice
from ..protocol.ranks import Holding
from ..training.clipping import factor_for
from ..training.optimizers import build_optimizer, parts_of
from ..training.trainer import Trainer
from .collectives import from_each_rank
from .holdings import part_in
from .model import RankModel, as_the_optimizer_gets_it


@dataclass
class RankTrainer(Trainer):
    module: Any = None
    shares: list[tuple[Holding, float]] = field(default_factory=list)  # one over the number of its copies
    are_all_copies: bool = False

    @classmethod
    def on(cls, placed: RankModel, choice: OptimizerChoice) -> RankTrainer:
        module, job = placed.parallel.module, placed.job
        weights = {name: [weight] for name, weight in placed.weights.items()}
        own = [
            each
            for each in placed.header.holdings
            if each.local in weights and weights[each.local][0].requires_grad
        ]
        on_ranks = from_each_rank(list(map(_place_of, own)))
        copies = Counter(place for places in on_ranks for place in places)
        return cls(
            weights,
            *build_optimizer(choice.optimizer, placed.source, choice.is_plain, module),
            clip_grad_norm=job.clip_grad_norm,
            loss_scale=job.loss_scale,
            module=module,
            shares=[(each, 1 / copies[_place_of(each)]) for each in own],
            are_all_copies=set(copies.values()) == {len(on_ranks)},
        )

    def has_overflowed(self, gradients: list[torch.Tensor]) -> bool:
        """All ranks must skip the same steps."""
        return any(from_each_rank(super().has_overflowed(gradients)))

    def clip(self, weights: list[torch.Tensor]) -> None:
        """By the module's own method, or by torch's function where that sees the whole norm."""
        meshes = {getattr(weight, "device_mesh", None) for weight in weights if weight.requires_grad}
        if hasattr(self.module, "clip_grad_norm_"):
            self.module.clip_grad_norm_(self.clip_grad_norm)
        elif self.are_all_copies or (len(meshes) == 1 and None not in meshes and self._spans_all(*meshes)):
            super().clip(weights)
        else:
            self._clip_by_layout()

    def clipping_factor(self) -> float | None:
        """Clip, and return the factor that this rank's gradients got. None if it has none but zeros."""

        def size() -> float:
            gradients = (self.gradient_of(weight) for (weight,) in self.weights.values())
            return math.sqrt(
                sum(float(on_cpu(each).double().norm()) ** 2 for each in gradients if each is not None)
            )

        before = size()
        self.clip([weight for (weight,) in self.weights.values()])
        return size() / before if 0 < before < math.inf else None

    def _spans_all(self, mesh: Any) -> bool:
        return bool(mesh.size() == torch.distributed.get_world_size())

    def _clip_by_layout(self) -> None:
        assert self.clip_grad_norm
        gradients = {name: as_the_optimizer_gets_it(weight) for name, (weight,) in self.weights.items()}
        present = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        squares = sum(
            share * float(part_in(present[each.local], each).double().norm()) ** 2
            for each, share in self.shares
            if each.local in present
        )
        factor = factor_for(math.sqrt(sum(from_each_rank(squares))), self.clip_grad_norm)
        for name, gradient in present.items():
            self.weights[name][0].grad = gradient
            dense(gradient).mul_(factor)

    def gradient_of(self, weight: torch.Tensor) -> torch.Tensor | None:
        return as_the_optimizer_gets_it(weight)

    def state_of(self, name: str) -> dict[str, torch.Tensor]:
        """A sharded optimizer may wrap another, which has the state."""
        states = [part.state.get(self.weights[name][0], {}) for part in parts_of(self.optimizer)]
        return {slot: t for state in states for slot, t in nest.tensors_in(state) if is_readable(t)}


def _place_of(holding: Holding) -> str:
    return repr((holding.weight, holding.shape, holding.box))
