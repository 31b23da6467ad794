"""Every source of random numbers that a call may draw from, so that a check can rewind and restore them."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomState:
    def __init__(
        self, device: torch.device, generators: Iterable[torch.Generator] = (), only_torch: bool = False
    ) -> None:
        self._kind, self._of_cpu = device.type, torch.get_rng_state()
        # A call may draw on any device of that kind.
        count = self._backend.device_count() if self._backend else 0
        self._of_devices = [self._backend.get_rng_state(index) for index in range(count)]
        # A deep copy has a copy of each generator, and still the original's method. A call may use either.
        self._generators = [(each, each.set_state, each.get_state()) for each in generators]
        self._of_others = None if only_torch else (random.getstate(), np.random.get_state())

    @property
    def _backend(self) -> Any:
        """Looked up each time, or a deep copy would have a copy of it."""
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
