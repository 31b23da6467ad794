"""One module's own state, to be put back after a pass has changed it."""

from __future__ import annotations

import copy
from typing import Any

import torch

from . import compat
from .tensors import dense, is_strided, overwrite


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._attributes = {name: _copied(value) for name, value in vars(module).items()}
        buffers = [buffer for _, buffer in compat.own_buffers(module) if is_strided(buffer)]
        self._buffers = [(buffer, dense(buffer).clone()) for buffer in buffers]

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
        for buffer, initial in self._buffers:
            if dense(buffer).shape == initial.shape:
                overwrite(buffer, initial)
        for parameter in self._module.parameters(recurse=False):
            parameter.grad = None


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict) or type(value) is list else value
