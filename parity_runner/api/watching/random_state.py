"""Every source of random numbers that a call may draw from, so that a check can rewind and restore them."""

import contextlib
import inspect
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...worker.base import devices, nest


class RandomState:
    def __init__(self, device: torch.device, generators: Iterable[torch.Generator] = ()) -> None:
        owners = [owner for owner in (torch, devices.of(device).module) if hasattr(owner, "get_rng_state")]
        self._of_torch = [(owner.set_rng_state, owner.get_rng_state()) for owner in owners]
        self._of_torch += [(generator.set_state, generator.get_state()) for generator in generators]
        self._of_python, self._of_numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for set_state, state in self._of_torch:
            set_state(state)
        random.setstate(self._of_python)
        np.random.set_state(self._of_numpy)


def generators_in(value: Any) -> list[torch.Generator]:
    return [generator for _, generator in nest.leaves_in(value, torch.Generator)]


def generators_named_by(model: torch.nn.Module) -> list[torch.Generator]:
    """Those that a `forward` takes from its closure or its globals, which a copy of the model shares."""
    named: list[Any] = []
    for kind in {type(module) for module in model.modules()}:
        with contextlib.suppress(TypeError, ValueError):  # it is scripted, or a name is not yet bound
            found = inspect.getclosurevars(inspect.unwrap(inspect.getattr_static(kind, "forward")))
            named += [*found.nonlocals.values(), *found.globals.values()]
    return [value for value in named if isinstance(value, torch.Generator)]
