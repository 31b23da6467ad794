"""Saving and restoring every source of random numbers that the user's code may draw from."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomState:
    """The present state of torch's generators, of `generators`, and of Python's and numpy's global ones."""

    def __init__(
        self, device: torch.device, generators: Iterable[torch.Generator] = (), only_torch: bool = False
    ) -> None:
        self._kind, self._of_cpu = device.type, torch.get_rng_state()
        # A call may draw on any device of that type, such as on cuda:1 with inputs on cuda:0.
        count = self._backend.device_count() if self._backend else 0
        self._of_devices = [self._backend.get_rng_state(index) for index in range(count)]
        # A deep copy of this object holds a copy of each generator, but its `set_state` stays bound to the
        # original. Both are restored, since a copied model may draw from either.
        self._generators = [(each, each.set_state, each.get_state()) for each in generators]
        self._of_others = None if only_torch else (random.getstate(), np.random.get_state())

    @property
    def _backend(self) -> Any:
        """A module such as `torch.cuda`. It is not stored, since this object gets deep-copied."""
        backend = getattr(torch, self._kind, None)
        return backend if hasattr(backend, "get_rng_state") else None

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _, _ in self._generators]

    def restore(self) -> None:
        torch.set_rng_state(self._of_cpu)
        for index, state in enumerate(self._of_devices):
            self._backend.set_rng_state(state, index)
        for generator, set_original, state in self._generators:
            generator.set_state(state)
            set_original(state)
        if self._of_others:
            random.setstate(self._of_others[0])
            np.random.set_state(self._of_others[1])

    def is_alike_in_torch(self, other: "RandomState") -> bool:
        return all(map(torch.equal, [self._of_cpu, *self._of_devices], [other._of_cpu, *other._of_devices]))
