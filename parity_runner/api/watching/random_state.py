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
        self._device, self._of_cpu = device, torch.get_rng_state()
        # Of that device, which need not be the current one.
        self._of_device = self._backend.get_rng_state(device) if self._backend else None
        # A deep copy has a copy of each generator, and still the original's method. A call may use either.
        self._generators = [(each, each.set_state, each.get_state()) for each in generators]
        self._of_others = None if only_torch else (random.getstate(), np.random.get_state())

    @property
    def _backend(self) -> Any:
        """Looked up each time, or a deep copy would have a copy of it."""
        backend = getattr(torch, self._device.type, None)
        return backend if hasattr(backend, "get_rng_state") else None

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _, _ in self._generators]

    def restore(self) -> None:
        torch.set_rng_state(self._of_cpu)
        if self._backend:
            self._backend.set_rng_state(self._of_device, self._device)
        for generator, set_original, state in self._generators:
            generator.set_state(state)
            set_original(state)
        if self._of_others:
            random.setstate(self._of_others[0])
            np.random.set_state(self._of_others[1])

    def is_alike_in_torch(self, other: "RandomState") -> bool:
        ours, theirs = self._of_device, other._of_device
        is_alike_there = ours is None or theirs is None or torch.equal(ours, theirs)
        return is_alike_there and torch.equal(self._of_cpu, other._of_cpu)
