"""The ranks' update, written as if one device had made it."""

from __future__ import annotations

from typing import Mapping

import torch

from ..base.recording import Recording, Writer
from ..protocol.keys import ANY_NAME, Key
from ..protocol.ranks import RanksAtFault
from ..step.workload import state_key
from ..training.update_record import AFTER, BEFORE, CLIPPED, GRADIENT, STATE_AFTER, STATE_BEFORE, update_key
from .recordings import Held, RankRecordings


def write_update(
    ranks: RankRecordings, workload: Recording, own_buffers: Mapping[str, torch.Tensor], folder: str
) -> list[RanksAtFault]:
    """Returns the tensors whose copies the update left unequal, though it had equal gradients for them.

    One device goes on from its `own_buffers`, so that the next step shows whether the ranks' matter.
    """
    parted: list[RanksAtFault] = []
    with Writer(folder) as writer:
        writer.note(**vars(ranks.recordings[0].update_header))
        for name, held in ranks.held.items():
            start, entry = workload[state_key(name)], workload.entries[state_key(name)]
            active = [each for each in held if not ranks.is_idle(each) or _is_trained(ranks, each)]
            weight = _Weight(ranks, name, active, start)
            if not weight.held:
                continue
            left = (
                own_buffers[name].to(start.dtype)
                if name in own_buffers
                else weight.whole(state_key(ANY_NAME), start)
            )
            writer.add(state_key(name), left, is_parameter=entry["is_parameter"])
            if weight.holders(update_key(ANY_NAME, BEFORE)):
                weight.write(writer)
                parted += weight.parted()
    return parted


def _is_trained(ranks: RankRecordings, held: Held) -> bool:
    return ranks.has(held, update_key(ANY_NAME, GRADIENT))


class _Weight:
    def __init__(self, ranks: RankRecordings, name: str, held: list[Held], start: torch.Tensor) -> None:
        self._ranks, self._name, self.held, self._start = ranks, name, held, start

    def holders(self, key: Key) -> list[Held]:
        """A sharded optimizer keeps a weight's state on some ranks only."""
        return [each for each in self.held if self._ranks.has(each, key)]

    def whole(self, key: Key, elsewhere: torch.Tensor | None = None) -> torch.Tensor:
        return self._ranks.whole(
            self.held, key, torch.zeros_like(self._start) if elsewhere is None else elsewhere
        )

    def write(self, writer: Writer) -> None:
        for role in (GRADIENT, CLIPPED):
            if self.holders(update_key(ANY_NAME, role)):
                writer.add(
                    update_key(self._name, role), self.whole(update_key(ANY_NAME, role)), sparse_dims=0
                )
        before = update_key(ANY_NAME, BEFORE)
        entries = [self._entry(each, before) for each in self.holders(before)]
        details = {name: max((entry[name] for entry in entries), key=len) for name in ("settings", "numbers")}
        writer.add(update_key(self._name, BEFORE), self.whole(before, self._start), **details)
        writer.alias(update_key(self._name, AFTER), state_key(self._name))
        for key in self._state_keys():
            rank, holding = first = self.holders(key)[0]
            if not self._entry(first, key)["shape"]:  # such as the count of steps
                writer.add(
                    key.filled_with(self._name), self._ranks.recordings[rank][key.filled_with(holding.local)]
                )
            elif self._lies_as_the_weight(key):
                writer.add(key.filled_with(self._name), self.whole(key))

    def _entry(self, held: Held, key: Key) -> dict[str, list[int]]:
        return self._ranks.recordings[held.rank].entries[key.filled_with(held.holding.local)]

    def _state_keys(self) -> list[Key]:
        keys = (
            key._replace(module=ANY_NAME)
            for rank, holding in self.held
            for key in self._ranks.recordings[rank].entries
            if key.module == holding.local and key.role in (STATE_BEFORE, STATE_AFTER)
        )
        return list(dict.fromkeys(keys))

    def _lies_as_the_weight(self, key: Key) -> bool:
        """Other state, such as Adafactor's, is left out. The reference then keeps its own."""
        before = update_key(ANY_NAME, BEFORE)
        return all(self._entry(h, key)["shape"] == self._entry(h, before)["shape"] for h in self.holders(key))

    def parted(self) -> list[RanksAtFault]:
        gradients, before, after = (
            self._ranks.unequal_copies(self.held, update_key(ANY_NAME, role))
            for role in (GRADIENT, BEFORE, AFTER)
        )
        # Copies that were unequal already have each been judged by the step's own checks.
        return (
            [RanksAtFault(update_key(self._name, AFTER), after)]
            if after and not (gradients or before)
            else []
        )
