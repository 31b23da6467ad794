"""A copy of an optimizer whose steps leave the original alone.

`copy.deepcopy` would drop a subclass's attributes, and share the state that a function closes over.
"""

from __future__ import annotations

import copy
import gc
import logging
import weakref
from collections import OrderedDict, defaultdict
from types import BuiltinMethodType, FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterator, Mapping

import torch
from torch.optim import Optimizer

from ..base import devices, nest
from ..models.closure import CELL, Copier

_ENDS = (type, ModuleType, FrameType, logging.Logger, torch.Tensor, torch.nn.Module)


def copy_of(optimizer: Any, replacements: Mapping[int, Any], shares_modules: bool = False) -> Any:
    """`replacements` stand in for objects in it, by id."""
    return _OptimizerCopier(replacements, shares_modules).of(optimizer)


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


class _OptimizerCopier(Copier):
    def __init__(self, replacements: Mapping[int, Any], shares_modules: bool) -> None:
        self._made, self._shares_modules = dict(replacements), shares_modules
        self._originals: list[Any] = []  # kept alive, or a new object could get the id of one

    def of(self, value: Any) -> Any:
        if type(value) is int and value in self._made:  # a table by `id(weight)`
            return id(self._made[value])
        if type(value) in nest.PLAIN or id(value) in self._made:
            return self._made.get(id(value), value)
        self._originals.append(value)
        if self._is_shared(value):
            return self._made.setdefault(id(value), value)
        make = _OptimizerCopier._optimizer if isinstance(value, Optimizer) else _WAYS.get(type(value))
        return self._made.setdefault(id(value), make(self, value) if make else self._deep_copy(value))

    def _is_shared(self, value: Any) -> bool:
        is_marker = type(value) is object
        is_module = self._shares_modules and isinstance(value, torch.nn.Module)
        return is_marker or is_module or isinstance(value, (ModuleType, _Uncopied))

    # Each container is noted before it is filled, since it may lead back to itself.

    def _optimizer(self, old: Any) -> Any:
        new = self._made[id(old)] = object.__new__(type(old))
        vars(new).update({name: self.of(item) for name, item in _attributes_of(old).items()})
        return new

    def _list(self, old: list[Any]) -> Any:
        new = self._made[id(old)] = []
        new += map(self.of, old)
        return new

    def _dict(self, old: dict[Any, Any]) -> Any:
        new = self._made[id(old)] = copy.copy(old)
        new.clear()
        new.update({self.of(key): self.of(item) for key, item in old.items()})
        return new

    def _set(self, old: Any) -> Any:
        return type(old)(map(self.of, old))

    def _function(self, old: Any) -> Any:
        return self._function_in(old.__globals__, old) if _held_by_function(old) else old

    def _builtin_method(self, old: Any) -> Any:
        owner = self.of(old.__self__)
        if owner is old.__self__:
            return old
        return owner if isinstance(owner, _Uncopied) else getattr(owner, old.__name__)

    def _weak_reference(self, old: Any) -> Any:
        return weakref.ref(self._made[id(old())]) if id(old()) in self._made else old

    def _deep_copy(self, old: Any) -> Any:
        if _has_finalizer(old):
            return _Uncopied(type(old).__name__)
        for each in _reached_from(old):
            if each is not old and (isinstance(each, _OURS_TO_COPY) or _has_finalizer(each)):
                self.of(each)
        known = len(self._made)
        try:
            return copy.deepcopy(old, self._made)
        except Exception as error:
            if devices.of(torch.device("cpu")).ran_out_of_memory(error):
                raise
            while len(self._made) > known:  # forget what is half made
                self._made.popitem()
            return _Uncopied(type(old).__name__)


# For what `deepcopy` would share, or is too slow on for every step of a loop.
_WAYS: dict[type, Callable[[_OptimizerCopier, Any], Any]] = {
    list: _OptimizerCopier._list,
    **dict.fromkeys((dict, defaultdict, OrderedDict), _OptimizerCopier._dict),
    **dict.fromkeys((set, frozenset), _OptimizerCopier._set),
    CELL: _OptimizerCopier._cell,
    FunctionType: _OptimizerCopier._function,
    BuiltinMethodType: _OptimizerCopier._builtin_method,
    weakref.ref: _OptimizerCopier._weak_reference,
}
