"""The variables that some code can get at: its own, and those of the helpers and objects that it names."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...worker.base import nest
from ...worker.models.closure import is_library_code, words_in
from .holders import LONGEST

_OURS = __name__.partition(".")[0]
_UNBOUND = object()


class Variable:
    """A place that holds a value: an item of a dict or a list, or an attribute of anything else."""

    def __init__(self, holder: Any, name: Any, label: str) -> None:
        self._holder, self._name, self.label = holder, name, label
        self._is_item = isinstance(holder, dict | list | deque)
        self.place = id(holder), name

    def read(self) -> Any:
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # an empty cell raises the last
            if isinstance(self._holder, dict):
                return dict.get(self._holder, self._name, _UNBOUND)
            if isinstance(self._holder, type):
                return vars(self._holder)[self._name]
            return self._holder[self._name] if self._is_item else getattr(self._holder, self._name)
        return _UNBOUND

    def write(self, value: Any) -> None:
        if value is _UNBOUND:
            return
        if self._is_item:
            with contextlib.suppress(IndexError):  # the list has shrunk
                self._holder[self._name] = value
        else:
            setattr(self._holder, self._name, value)


def cells_of(function: Any) -> list[Variable]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Variable(cell, "cell_contents", name) for name, cell in cells]


def variables_reached(functions: Iterable[Any], modules: Iterable[torch.nn.Module]) -> list[Variable]:
    """Only attributes that some code names are followed, and a library's helpers are not looked into."""
    search = _Search(list(functions), list(modules))
    while True:
        known = len(search.words)
        found = list(search.variables())
        if len(search.words) == known:
            return found


class _Search:
    def __init__(self, functions: list[Any], modules: list[torch.nn.Module]) -> None:
        self._roots = [*functions, *modules]
        # These are looked into wherever they are installed.
        self._own = {id(inspect.unwrap(each)) for each in functions if isinstance(each, types.FunctionType)}
        self.words = {"__call__", "__getitem__", "__iter__", "forward", "_modules"}

    def variables(self) -> Iterator[Variable]:
        seen: dict[int, Any] = {}
        pending: deque[tuple[str, Any]] = deque(("", each) for each in self._roots)
        while pending:
            label, value = pending.popleft()
            if id(value) in seen or type(value) in nest.PLAIN or issubclass(type(value), torch.Tensor):
                continue
            seen[id(value)] = value
            pending += [(label, each) for each in _parts_of(value)]
            for variable in self._variables_in(value, label):
                pending.append((variable.label, variable.read()))
                yield variable

    def _variables_in(self, value: Any, label: str) -> list[Variable]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value)
        if issubclass(kind, type):
            is_foreign = _is_foreign(getattr(sys.modules.get(value.__module__), "__dict__", {}))
            return [] if is_foreign else [Variable(value, n, n) for n in self.words.intersection(vars(value))]
        found = []
        if issubclass(kind, dict | list | deque) and len(value) <= LONGEST:
            items = list(dict.items(value) if issubclass(kind, dict) else enumerate(value))
            found = [Variable(value, key, label) for key, item in items if type(item) not in nest.PLAIN]
        attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        if not isinstance(attributes, dict) or str(kind.__module__).partition(".")[0] == _OURS:
            return found
        if issubclass(kind, types.ModuleType) and ("__file__" not in attributes or _is_foreign(attributes)):
            return []
        return found + [Variable(attributes, name, name) for name in self.words.intersection(attributes)]

    def _of_function(self, function: Any) -> list[Variable]:
        code, scope = function.__code__, function.__globals__
        found = cells_of(function)
        is_torchs = str(scope.get("__name__")).partition(".")[0] in ("torch", _OURS)
        if is_torchs or (_is_foreign(scope) and id(function) not in self._own):
            return found  # a decorator's closure leads to the user's function
        words = dict.fromkeys(words_in(code))
        self.words.update(words)
        found += [Variable(function, name, code.co_name) for name in ("__defaults__", "__kwdefaults__")]
        return found + [Variable(scope, word, word) for word in words if word in scope]


def _parts_of(value: Any) -> Iterable[Any]:
    """What a value leads to, besides its variables."""
    kind = type(value)
    if issubclass(kind, tuple):
        return value if len(value) <= LONGEST else ()
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    return value.__bases__ if issubclass(kind, type) else [kind]


def _is_foreign(namespace: dict[str, Any]) -> bool:
    return is_library_code(namespace) or str(namespace.get("__name__")).partition(".")[0] == _OURS
