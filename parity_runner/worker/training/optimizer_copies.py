"""A copy of an optimizer whose steps leave the original alone.

`copy.deepcopy` would drop a subclass's attributes, and share the state that a function closes over.
"""

from __future__ import annotations

import copy
import functools
import gc
import logging
import weakref
from collections import defaultdict, deque
from types import BuiltinMethodType, FrameType, FunctionType, ModuleType
from typing import Any, Iterator, Mapping

import torch
from torch.optim import Optimizer

from ..base import nest
from ..models.closure import new_cell

_ENDS = (type, ModuleType, FrameType, logging.Logger, torch.Tensor, torch.nn.Module)


def copy_of(optimizer: Any, replacements: Mapping[int, Any], shares_modules: bool = False) -> Any:
    """`replacements` stand in for objects in it, by id."""
    return _Copier(replacements, shares_modules).of(optimizer)


def tensors_held_by(optimizer: Any) -> list[torch.Tensor]:
    """All that it keeps anywhere, but not inside a module."""
    return [each for each in _reached_from(optimizer) if isinstance(each, torch.Tensor)]


def _attributes_of(optimizer: Any) -> dict[str, Any]:
    """Without what runs around its own work: hooks, and wrappers such as a scheduler puts on `step`."""
    return {
        name: type(value)() if name.endswith("_hooks") and isinstance(value, dict) else value
        for name, value in vars(optimizer).items()
        if not (callable(value) and hasattr(Optimizer, name))
    }


def _held_by_function(function: Any) -> list[Any]:
    """What torch's compiler keeps is no state of the optimizer's."""
    if str(function.__globals__.get("__name__")).startswith("torch._"):
        return []
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*(function.__closure__ or ()), *(each for each in defaults if type(each) not in nest.PLAIN)]


def _has_finalizer(value: Any) -> bool:
    """The end of a copy could close or delete what the original still uses."""
    return hasattr(type(value), "__del__")


def _reached_from(root: Any) -> Iterator[Any]:
    found, seen = [root], {id(root)}
    for value in found:
        yield value
        if isinstance(value, Optimizer):
            held = list(_attributes_of(value).values())
        elif isinstance(value, FunctionType):
            held = _held_by_function(value)
        else:
            held = [] if isinstance(value, _ENDS) or _has_finalizer(value) else gc.get_referents(value)
        for each in held:
            if type(each) not in nest.PLAIN and id(each) not in seen:
                seen.add(id(each))
                found.append(each)


class _Uncopied:
    """Stands for such a thing as an open file. That matters only if a step uses it."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"Its step uses a `{self._kind}`, which cannot be copied.")

    __getattr__ = __call__ = __next__ = __iter__ = __getitem__ = __enter__ = __exit__ = _refuse


_OURS_TO_COPY = (
    *(Optimizer, torch.nn.Module, ModuleType, _Uncopied),
    *(FunctionType, BuiltinMethodType, weakref.ref),
)


class _Copier:
    def __init__(self, replacements: Mapping[int, Any], shares_modules: bool) -> None:
        self._made, self._shares_modules = dict(replacements), shares_modules
        self._originals: list[Any] = []  # kept alive, or a new object could get the id of one

    def of(self, value: Any) -> Any:
        if type(value) is int and value in self._made:  # a table by `id(weight)`
            return id(self._made[value])
        if type(value) in nest.PLAIN or id(value) in self._made:
            return self._made.get(id(value), value)
        self._originals.append(value)
        known = len(self._made)
        try:
            return self._made.setdefault(id(value), self._copy(value))
        except Exception:
            while len(self._made) > known:  # forget what is half made
                self._made.popitem()
            return self._made.setdefault(id(value), _Uncopied(type(value).__name__))

    def _copy(self, value: Any) -> Any:
        # Each container is noted before it is filled, since it may lead back to itself.
        if isinstance(value, Optimizer):
            new = self._made[id(value)] = object.__new__(type(value))
            vars(new).update({name: self.of(item) for name, item in _attributes_of(value).items()})
            return new
        if type(value) is list:  # `deepcopy` is too slow on these for every step of a loop
            items = self._made[id(value)] = []
            items += map(self.of, value)
            return items
        if type(value) in (dict, defaultdict):
            entries = self._made[id(value)] = copy.copy(value)
            entries.clear()
            entries.update({self.of(key): self.of(item) for key, item in value.items()})
            return entries
        if type(value) in (set, frozenset):
            return type(value)(map(self.of, value))
        if isinstance(value, FunctionType):
            return self._function(value) if _held_by_function(value) else value
        if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, (list, dict, set, deque)):
            return getattr(self.of(value.__self__), value.__name__)
        if isinstance(value, weakref.ref):
            return weakref.ref(self._made[id(value())]) if id(value()) in self._made else value
        is_shared = type(value) is object or isinstance(value, (ModuleType, _Uncopied))  # object(): a marker
        if is_shared or (self._shares_modules and isinstance(value, torch.nn.Module)):
            return value
        if _has_finalizer(value):
            return _Uncopied(type(value).__name__)
        for each in _reached_from(value):
            if each is not value and (isinstance(each, _OURS_TO_COPY) or _has_finalizer(each)):
                self.of(each)
        return copy.deepcopy(value, self._made)

    def _function(self, old: Any) -> Any:
        closure = old.__closure__ or ()
        unfilled = [cell for cell in closure if id(cell) not in self._made]
        cells = tuple(self._made.setdefault(id(cell), new_cell()) for cell in closure)
        new = self._made[id(old)] = FunctionType(old.__code__, old.__globals__, None, None, cells)
        for cell in unfilled:
            for contents in gc.get_referents(cell):  # none if the name is not yet bound
                self._made[id(cell)].cell_contents = self.of(contents)
        new.__defaults__, new.__kwdefaults__ = self.of(old.__defaults__), self.of(old.__kwdefaults__)
        return functools.update_wrapper(new, old)
