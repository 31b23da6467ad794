"""Finding the tensors that a call stores without returning them, such as an auxiliary loss.

A *holder* is a list, dict, deque or object in which the call's code or hooks can store one.
"""

import contextlib
import functools
import inspect
import os
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...worker.base import nest

Place = tuple[str, int]  # a holder and the path within it, and which of the new tensors there

_CONTAINERS = (list, dict, deque)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
LONGEST = 1000  # items. A longer container is a data set or a vocabulary.
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers"}


def functions_of(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Each layer's `forward`, the functions among its attributes, and its hooks, with labels."""
    for path, layer in module.named_modules():
        kept = [
            each for each in vars(layer).values() if isinstance(each, types.FunctionType | functools.partial)
        ]
        hooks = [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]
        of_weights = [
            hook for weight in layer.parameters(False) for hook in (weight._backward_hooks or {}).values()
        ]
        for number, function in enumerate(
            [inspect.getattr_static(type(layer), "forward"), *kept, *hooks, *of_weights]
        ):
            yield f"{path} {number}", function


def named_by(functions: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The variables that the functions take from their closures and their globals, with labels."""
    for label, function in functions:
        yield from ((f"{label} {name}", value) for name, value in _variables_of(function))


def _variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from (
            (str(name), value) for name, value in nest.packed(function.args, function.keywords).items()
        )
        function = function.func
    if not isinstance(function, types.FunctionType):
        yield "self", getattr(function, "__self__", function)
        return
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename.startswith(_TORCH):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the name is not yet bound
            yield name, cell.cell_contents
    yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)


def holders_among(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The containers among the variables and among their attributes, and each one's `__dict__`."""
    for label, value in variables:
        attributes = (
            {} if isinstance(value, types.ModuleType | torch.Tensor) else getattr(value, "__dict__", {})
        )
        inner = [
            (f"{label}.{name}", each) for name, each in attributes.items() if name not in _OF_EVERY_MODULE
        ]
        for name, each in [(label, value), (f"{label}.", attributes), *inner]:
            if isinstance(each, _CONTAINERS) and len(each) <= LONGEST:
                yield name, each


def _held_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for label, holder in [
        *((path, vars(each)) for path, each in module.named_modules()),
        *holders_among(named_by(functions_of(module))),
    ]:
        for name, value in list(holder.items()) if isinstance(holder, dict) else [("", list(holder))]:
            if name not in _OF_EVERY_MODULE and not (isinstance(value, _CONTAINERS) and len(value) > LONGEST):
                # Drop a list's index, which differs once the list has grown. `LeftBehind` counts instead.
                yield from (
                    (f"{label} {name} {path}".rstrip("0123456789"), t) for path, t in nest.tensors_in(value)
                )


class LeftBehind:
    """Create it before a call. `found` then gives the tensors that the call has stored in holders."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._before = module, {id(tensor): tensor for _, tensor in _held_tensors(module)}

    def found(self) -> dict[Place, torch.Tensor]:
        counts: Counter[str] = Counter()
        found = {}
        for label, tensor in _held_tensors(self._module):
            if id(tensor) not in self._before:
                found[label, counts[label]] = tensor
                counts[label] += 1
        return found
