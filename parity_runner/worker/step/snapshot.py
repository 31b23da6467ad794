"""One module's own state, to be put back after a pass has changed it."""

from __future__ import annotations

import collections
import copy
from typing import Any

import torch

from ..base import compat
from ..base.tensors import dense, is_strided, overwrite


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._attributes = {name: _copied(value) for name, value in vars(module).items()}
        values = [*self._attributes.values(), *(buffer for _, buffer in compat.own_buffers(module))]
        self._tensors = [
            (t, dense(t).clone()) for t in values if isinstance(t, torch.Tensor) and is_strided(t)
        ]
        self._generators = [
            (g, g.get_state()) for g in values if isinstance(g, type(torch.default_generator))
        ]

    def also_restore(self, parameter: torch.Tensor, initial: torch.Tensor) -> None:
        is_new = all(parameter is not tensor for tensor, _ in self._tensors)
        if is_new and initial.numel() == dense(parameter).numel():
            self._tensors.append((parameter, initial.view(dense(parameter).shape)))

    def restore(self) -> None:
        attributes = vars(self._module)
        for name in attributes.keys() - self._attributes.keys():
            del attributes[name]
        for name, value in self._attributes.items():
            present = attributes.get(name)
            if not isinstance(value, dict) or not isinstance(present, dict):
                attributes[name] = _copied(value)
            elif present or value:
                present.clear()  # in place, since hook handles point to these
                present.update(value)
        # In place too, since a scripted copy of the module shares them.
        for tensor, initial in self._tensors:
            if dense(tensor).shape == initial.shape:
                overwrite(tensor, initial)
        for generator, state in self._generators:
            generator.set_state(state)
        for parameter in self._module.parameters(recurse=False):
            parameter.grad = None


def _copied(value: Any) -> Any:
    return (
        copy.copy(value)
        if isinstance(value, dict) or type(value) in (list, set, collections.deque)
        else value
    )
