"""Reading a recorded update, and giving its operands to another side's optimizer."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Mapping

import torch

from ..base.recording import Recording
from ..base.tensors import dense, is_all_zero, is_real, on_cpu, overwrite
from ..protocol.formats import narrowest
from ..protocol.keys import Key, Role
from ..step.workload import joined, load_into
from .trainer import Trainer
from .update_record import BEFORE, CLIPPED, GRADIENT, STATE_AFTER, STATE_BEFORE, class_of, update_key

Disturb = Callable[[torch.Tensor], torch.Tensor]


class RecordedUpdate(Recording):
    def __init__(self, folder: str, has_gradient: Mapping[str, bool] | None = None) -> None:
        """`has_gradient` says which weights get a gradient on the side that makes the update again."""
        super().__init__(folder)
        self.keys_by_role: dict[str, list[Key]] = defaultdict(list)
        self.state_after: dict[str, list[Key]] = defaultdict(list)  # by weight
        for key in self.entries:
            self.keys_by_role[key.role].append(key)
            if key.role == STATE_AFTER:
                self.state_after[key.module].append(key)
        weight_dtypes = (self.entries[key]["dtype"] for key in self.keys_by_role[BEFORE])
        self.narrowest_dtype = narrowest("float64", *weight_dtypes)
        self.given = CLIPPED if self.keys_by_role[CLIPPED] else GRADIENT  # what the optimizer got
        # An optimizer skips a weight with no gradient, and decays one with zeros. Each side keeps its form.
        self.lone_zeros = {
            name: not is_ours
            for name, is_ours in (has_gradient or {}).items()
            if update_key(name, BEFORE) in self.entries and self._has_other_form(name, is_ours)
        }

    def _has_other_form(self, weight: str, is_ours: bool) -> bool:
        key = update_key(weight, GRADIENT)
        return not is_ours and is_all_zero(self[key]) if key in self.entries else is_ours

    def shares_state_with(self, trainer: Trainer) -> bool:
        """Whether both optimizers are of one class. Another may mean other things by its state's names."""
        return class_of(trainer.optimizer).name == self.update_header.optimizer.name

    def load(self, trainer: Trainer, gradients: Role, disturb: Disturb = lambda values: values) -> None:
        """Give the trainer the recorded weights, optimizer state, and gradients of that role."""
        shares_state = self.shares_state_with(trainer)
        for name, parts in trainer.weights.items():
            if update_key(name, BEFORE) in self.entries:
                load_into(name, parts, disturb(self[update_key(name, BEFORE)]))
            self._load_gradient(update_key(name, gradients), parts, disturb)
            for slot, own in trainer.state_of(name).items():
                theirs = self.get(update_key(name, STATE_BEFORE, slot)) if shares_state else None
                values = dense(own) if theirs is None or theirs.shape != dense(own).shape else theirs
                overwrite(own, disturb(values) if own.dim() and is_real(values) else values)

    def _load_gradient(self, key: Key, parts: list[torch.Tensor], disturb: Disturb) -> None:
        for part in parts:
            part.grad = torch.zeros_like(part.data) if self.lone_zeros.get(key.module) is False else None
        if key in self.entries and key.module not in self.lone_zeros:
            gradients, sparse_dims = (
                [torch.zeros_like(p.data) for p in parts],
                self.entries[key]["sparse_dims"],
            )
            load_into(key.module, gradients, disturb(self[key]))
            for part, own in zip(parts, gradients):
                part.grad = own.to_sparse(sparse_dims) if sparse_dims else own

    def counterpart(self, trainer: Trainer, key: Key) -> torch.Tensor:
        """A copy in float64 of what the trainer now has for this tensor."""
        parts = trainer.weights[key.module]
        if key.role == STATE_AFTER:
            parts = [trainer.state_of(key.module)[key.name]]
        elif key.role == CLIPPED:
            parts = [part.grad for part in parts if part.grad is not None]
        whole = joined(key.module, [on_cpu(part) for part in parts])
        return whole.double().reshape(self.entries[key]["shape"]).clone()
