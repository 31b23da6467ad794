"""State outside a module that its code and hooks can change, such as a global counter, list or generator.

A copy of the module shares that state with the loop, so a check must put it back.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...worker.base.tensors import dense, is_strided, overwrite
from ...worker.protocol import thresholds
from ...worker.step.snapshot import refill, rewinder_of
from .holders import holders_among, named_by

_ABSENT = object()
Undo = Callable[[], object]


class OutsideState:
    """A snapshot of the variables that some functions name, and of the containers and tensors in them."""

    def __init__(
        self, functions: list[tuple[str, Any]], copy_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        variables = list(named_by(functions))
        outer = [each for _, each in holders_among(variables)]
        items = [item for each in outer for item in _values_of(each)]
        nested = [
            each for _, each in holders_among(("", item) for item in items if type(item) in (list, dict))
        ]
        self._holders = [(each, copy.copy(each)) for each in outer]
        self._nested = [(each, copy.copy(each)) for each in nested]
        self._bindings = [
            (read, write, read()) for read, write in _bindings_of(each for _, each in functions)
        ]
        values = {id(each): each for each in [*(value for _, value in variables), *items]}.values()
        self._rewinders: list[Undo] = list(filter(None, map(rewinder_of, values)))
        self._tensors = [(each, copy_of(each)) for each in values if _is_state(each)]

    def note_own_changes(self) -> None:
        """Once the functions have run. `rewind` undoes what they did, and not what the loop does later."""
        self._rewinders += self._undoing()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """On leaving, its containers are as on entering, also those that no variable names any more."""
        with contextlib.ExitStack() as undo:
            for holder, _ in (*self._holders, *self._nested):
                undo.callback(refill, holder, copy.copy(holder))
            yield

    def rewind(self) -> None:
        """So that each pass of a copy finds what the loop's call found."""
        for rewind in self._rewinders:
            rewind()
        for tensor, values in self._tensors:
            if dense(tensor).shape == values.shape and not torch.equal(dense(tensor), values):
                overwrite(tensor, values)
        for holder, contents in self._holders:
            for name in [*holder] if isinstance(holder, dict) else ():
                if _is_state(holder[name]):
                    _put(holder, name, contents.get(name, _ABSENT))

    def restore(self) -> None:
        """As `rewind`, and undo all other changes since the snapshot too."""
        for holder, contents in (*self._holders, *self._nested):
            refill(holder, contents)
        for _, write, old in self._bindings:
            write(old)
        self.rewind()

    def _undoing(self) -> Iterator[Undo]:
        """A function for each variable, entry of a dict and list that is not as it was."""
        for read, write, old in self._bindings:
            if read() is not old:
                yield functools.partial(write, old)
        for holder, contents in (*self._holders, *self._nested):
            if isinstance(holder, dict):
                for name in {**contents, **holder}:
                    if holder.get(name, _ABSENT) is not contents.get(name, _ABSENT):
                        yield functools.partial(_put, holder, name, contents.get(name, _ABSENT))
            elif list(map(id, holder)) != list(map(id, contents)):
                yield functools.partial(refill, holder, contents)


def _bindings_of(functions: Iterable[Any]) -> Iterator[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """How to read and to write each variable that the functions may rebind with `nonlocal` or `global`."""
    for function in {each for each in functions if isinstance(each, types.FunctionType)}:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the name is not yet bound
                _ = cell.cell_contents
                yield (
                    functools.partial(getattr, cell, "cell_contents"),
                    functools.partial(setattr, cell, "cell_contents"),
                )
        scope = function.__globals__
        for name in scope.keys() & function.__code__.co_names:
            yield functools.partial(scope.get, name), functools.partial(scope.__setitem__, name)


def _values_of(holder: Any) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder


def _put(holder: dict[Any, Any], name: Any, value: Any) -> None:
    if value is _ABSENT:
        holder.pop(name, None)
    else:
        holder[name] = value


def _is_state(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and is_strided(value) and not value.requires_grad
    return is_plain and value.numel() <= thresholds.LARGEST_STATE
