"""A module as one of the loop's calls found it, so that a copy can be made of that later."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from unittest.mock import patch
from weakref import ref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...worker.base import compat
from ...worker.base.tensors import dense, holding, is_strided
from ...worker.step.snapshot import Snapshot

Weights = dict[torch.Tensor, torch.Tensor]  # each one's values, by the parameter


class KeptWeights:
    """Copies of the weights at each call. Calls share a copy for as long as the weight is unchanged.

    One copy for each step would not do: a call or its backward pass may change a weight, as a codebook does.
    """

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def of(self, weights: Iterable[torch.Tensor]) -> Weights:
        return {weight: self.copy(weight) for weight in weights if is_strided(weight)}

    def copy(self, weight: torch.Tensor) -> torch.Tensor:
        kept, values = self._copies[weight]() if weight in self._copies else None, dense(weight)
        is_alike = kept is not None and (kept.dtype, kept.device) == (values.dtype, values.device)
        if kept is None or not (is_alike and torch.equal(kept, values)):
            kept = values.clone()
            self._copies[weight] = ref(kept)
        return kept


class ModuleState:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.snapshots = {each: Snapshot(each) for each in module.modules()}
        self.trained = {
            weight: weight.requires_grad
            for each in self.snapshots
            for _, weight in compat.own_parameters(each)
        }


@contextlib.contextmanager
def as_they_began(
    states: Sequence[ModuleState], weights: Weights, leaves: Iterable[torch.Tensor]
) -> Iterator[None]:
    """For a while, the user's modules have the state that their earliest call found, and no gradients."""
    trained = {w for state in states for w, is_trained in state.trained.items() if is_trained}
    own = {weight for state in states for weight in state.trained}
    leaves = {leaf for leaf in (*own, *leaves) if leaf.is_leaf}
    changed = {weight: old for weight, old in weights.items() if not torch.equal(dense(weight), old)}
    with contextlib.ExitStack() as undo:
        for leaf in leaves:  # put back last, since restoring a snapshot clears its module's gradients
            undo.callback(setattr, leaf, "grad", leaf.grad)
        for weight in own:
            undo.callback(weight.requires_grad_, weight.requires_grad)
        for module in {each for state in states for each in state.module.modules()}:
            undo.callback(Snapshot(module).restore)

        for state in reversed(states):
            for snapshot in state.snapshots.values():
                snapshot.restore()
        for weight in own:
            weight.requires_grad_(weight in trained)
        undo.enter_context(holding({weight: weight for weight in changed}, changed))
        for leaf in leaves:
            leaf.grad = None
            # On a copy, these hooks would step the loop's own optimizer.
            undo.enter_context(patch.dict(compat.accumulation_hooks_of(leaf), clear=True))
        yield
