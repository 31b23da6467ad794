"""One module's own state, to be put back after a pass has changed it."""

from __future__ import annotations

import collections
import functools
import random
from typing import Any, Callable

import numpy as np
import torch

from ..base import compat, nest
from ..base.tensors import dense, is_complex, is_strided, overwrite
from .scripted_state import scripted_state

# Asking whether each of these is a tensor or a generator would take most of a snapshot's time.
_NO_STATE = {*nest.PLAIN, dict, collections.OrderedDict, set, tuple}


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._attributes = dict(vars(module))
        self._contents = [
            (each, _items(each) if each else []) for each in self._attributes.values() if _is_container(each)
        ]
        self._scripted = scripted_state(module)
        values = [*self._attributes.values(), *(buffer for _, buffer in compat.own_buffers(module))]
        values += self._scripted.values()
        values = [each for each in values if type(each) not in _NO_STATE]
        self._tensors = [
            (t, dense(t).clone()) for t in values if isinstance(t, torch.Tensor) and is_strided(t)
        ]
        self._rewinders = list(filter(None, map(rewinder_of, values)))

    def also_restore(self, parameter: torch.Tensor, initial: torch.Tensor) -> None:
        is_new = all(parameter is not tensor for tensor, _ in self._tensors)
        if is_new and initial.numel() == dense(parameter).numel():
            self._tensors.append((parameter, initial.view(dense(parameter).shape)))

    def has_changed(self, tensor: torch.Tensor) -> bool:
        return not any(own is tensor and torch.equal(dense(own), initial) for own, initial in self._tensors)

    def settings(self) -> list[tuple[str, Any]]:
        """The module's flags, numbers and changed buffers, as they were. A loop may set them per call."""
        plain = [(n, v) for n, v in self._attributes.items() if isinstance(v, (bool, int, float, str))]
        values = {id(tensor): initial for tensor, initial in self._tensors if not is_complex(tensor)}
        buffers = next((items for each, items in self._contents if each is self._attributes["_buffers"]), [])
        changing = [(name, b) for name, b in buffers if id(b) in values and self.has_changed(b)]
        return [*plain, *((name, values[id(buffer)]) for name, buffer in changing)]

    def restore(self) -> None:
        attributes = vars(self._module)
        attributes.clear()
        attributes.update(self._attributes)
        for container, items in self._contents:
            _refill(container, items)  # in place, since hook handles point to these
        for name, value in self._scripted.items():
            setattr(self._module, name, value)
        # In place too, since a scripted copy of the module shares them.
        for tensor, initial in self._tensors:
            if dense(tensor).shape == initial.shape:
                overwrite(tensor, initial)
        for rewind in self._rewinders:
            rewind()
        for parameter in self._module.parameters(recurse=False):
            parameter.grad = None


def rewinder_of(value: Any) -> Callable[[], None] | None:
    """For a generator of random numbers, a function that puts it back as it is now."""
    own: Any = value
    if isinstance(value, (type(torch.default_generator), np.random.RandomState)):
        return functools.partial(own.set_state, own.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(own.setstate, own.getstate())
    if isinstance(value, getattr(np.random, "Generator", ())):
        return functools.partial(setattr, own.bit_generator, "state", own.bit_generator.state)
    return None


def _is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, set, collections.deque)


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items()) if isinstance(container, dict) else [(None, each) for each in container]


def refill(container: Any, copy: Any) -> None:
    _refill(container, _items(copy))


def _refill(container: Any, items: list[tuple[Any, Any]]) -> None:
    """Put the items back in place. An unchanged container is left alone, as a frozen config would refuse."""
    now = _items(container)
    if len(now) == len(items) and all(a is b and x is y for (a, x), (b, y) in zip(now, items)):
        return
    container.clear()
    for label, item in items:
        if isinstance(container, dict):
            container[label] = item
        else:
            (container.add if isinstance(container, set) else container.append)(item)
