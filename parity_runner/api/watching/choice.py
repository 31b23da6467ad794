"""Which steps are checked: those that the user names, or else the first that show something."""

from typing import Any

import torch

from ...worker.training.optimizers import weights_of

_PATIENCE = 10  # updates in which a critic may train before its generator does


class Choice:
    """By default, it looks for the first update of each optimizer that moves its weights."""

    def __init__(self, model: torch.nn.Module, steps: set[int] | None, has_named_optimizer: bool) -> None:
        self._model, self.steps, self.has_named_optimizer = model, steps or set(), has_named_optimizer
        self.is_default = self.is_searching = steps is None
        self._moved: set[torch.Tensor] = set()  # the weights of the optimizers whose update has been checked
        self._patience = _PATIENCE

    @property
    def has_seen_an_update(self) -> bool:
        return bool(self._moved)

    def includes(self, step: int) -> bool:
        return self.is_searching or step in self.steps

    def would_show_something(self, optimizer: Any) -> bool:
        """Before its update."""
        return _has_a_rate(optimizer) and not self._moved.issuperset(weights_of(optimizer))

    def note_update(self, optimizer: Any, has_shown_something: bool) -> None:
        self._moved.update(weights_of(optimizer) if has_shown_something else ())
        self._patience -= _has_a_rate(optimizer)
        remaining = (w for w in self._model.parameters() if w.requires_grad and w not in self._moved)
        has_all = self._moved and (self.has_named_optimizer or next(remaining, None) is None)
        if has_all or self._patience <= 0:
            self.is_searching = False


def _has_a_rate(optimizer: Any) -> bool:
    """Some optimizers work their rate out for themselves."""
    return any(group.get("lr") is None or float(group["lr"]) != 0 for group in optimizer.param_groups)
