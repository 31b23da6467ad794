"""Every source of random numbers that a call may draw from, so that a check can rewind and restore them."""

import functools
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomState:
    def __init__(
        self, device: torch.device, generators: Iterable[torch.Generator] = (), only_torch: bool = False
    ) -> None:
        self._of_torch: list[tuple[Any, torch.Tensor]] = [(torch.set_rng_state, torch.get_rng_state())]
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state"):  # of that device, which need not be the current one
            self._of_torch.append(
                (functools.partial(backend.set_rng_state, device=device), backend.get_rng_state(device))
            )
        # A deep copy has a copy of each generator, and still the original's method. A call may use either.
        self._generators = [(each, each.set_state, each.get_state()) for each in generators]
        self._of_others = None if only_torch else (random.getstate(), np.random.get_state())

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _, _ in self._generators]

    def restore(self) -> None:
        for set_state, state in self._of_torch:
            set_state(state)
        for generator, set_original, state in self._generators:
            generator.set_state(state)
            set_original(state)
        if self._of_others:
            random.setstate(self._of_others[0])
            np.random.set_state(self._of_others[1])

    def is_alike_in_torch(self, other: "RandomState") -> bool:
        return all(
            torch.equal(own[1], theirs[1])
            for own, theirs in zip(self._of_torch, other._of_torch, strict=False)
        )
