"""Which steps are checked: those in `at_steps`, or else the first ones that move the weights."""

from typing import Any

import torch

from ...worker.protocol import thresholds
from ...worker.training.optimizers import weights_of


class Choice:
    """Without `at_steps`, it is *searching* until it has seen each optimizer move its weights once."""

    def __init__(self, model: torch.nn.Module, steps: set[int] | None, has_named_optimizer: bool) -> None:
        self._model, self.steps, self.has_named_optimizer = model, steps or set(), has_named_optimizer
        self.is_default = self.is_searching = steps is None
        self._moved: set[torch.Tensor] = set()  # the weights of the optimizers whose update has been checked
        self._patience = thresholds.SEARCHED_UPDATES
        self._trained_names: set[str] = set()
        self._awaits_thaw = False
        self.trained_weights()

    def trained_weights(self) -> list[torch.Tensor]:
        """Also those that are frozen only for now, as a GAN's generator is while its critic trains."""
        weights = dict(self._model.named_parameters())
        self._trained_names.update(name for name, weight in weights.items() if weight.requires_grad)
        return [weight for name, weight in weights.items() if name in self._trained_names]

    @property
    def has_seen_an_update(self) -> bool:
        return bool(self._moved)

    def includes(self, step: int) -> bool:
        return self.is_searching or step in self.steps

    def would_show_something(self, optimizer: Any) -> bool:
        """Whether the coming update has a learning rate, and weights whose update is still unchecked."""
        return _has_a_rate(optimizer) and not self._moved.issuperset(weights_of(optimizer))

    def note_update(self, optimizer: Any, has_shown_something: bool) -> None:
        self._moved.update(weights_of(optimizer) if has_shown_something else ())
        self._patience -= _has_a_rate(optimizer)
        has_all = self._moved and (self.has_named_optimizer or self._moved.issuperset(self.trained_weights()))
        if has_all or self._patience <= 0:
            self.is_searching, self._awaits_thaw = False, True

    def note_step(self) -> None:
        """Take the search up again if weights that were frozen from the start now train."""
        if self.is_searching:
            self.trained_weights()
        if self.is_searching or not (self._awaits_thaw and self._patience > 0):
            return
        weights = self._model.named_parameters()
        thawed = {n: w for n, w in weights if w.requires_grad and n not in self._trained_names}
        self._trained_names.update(thawed)
        self._moved.difference_update(thawed.values())
        self.is_searching, self._awaits_thaw = bool(thawed), not thawed
        self._patience -= not thawed

    def note_update_by_hand(self, has_moved: bool) -> None:
        self._patience -= 1
        self.is_searching &= not has_moved and self._patience > 0


def _has_a_rate(optimizer: Any) -> bool:
    """Whether some learning rate is not 0. None counts, as some optimizers work theirs out themselves."""
    return any(group.get("lr") is None or float(group["lr"]) != 0 for group in optimizer.param_groups)
