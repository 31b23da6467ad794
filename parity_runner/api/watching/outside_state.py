"""State outside a module that its code and hooks can change, such as a global counter, list or generator.

A copy of the module shares that state with the loop, so a check must put it back.
"""

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...worker.base.tensors import dense, is_strided, overwrite
from ...worker.protocol import thresholds
from ...worker.step.snapshot import refill, rewinder_of
from .holders import holders_among, named_by
from .variables import Variable, cells_of, variables_reached

_ABSENT = object()
Undo = Callable[[], object]


class OutsideState:
    """A snapshot of the variables that some functions name, and of the containers and tensors in them."""

    def __init__(
        self,
        functions: list[tuple[str, Any]],
        copy_of: Callable[[torch.Tensor], torch.Tensor],
        earlier: Iterable["OutsideState"] = (),
        others: Iterable[Variable] = (),
    ) -> None:
        """It also covers the `others`, and the containers of `earlier` snapshots, even if now nameless."""
        others = list(others)
        variables = [*named_by(functions), *((each.label, each.read()) for each in others)]
        outer = [each for _, each in holders_among(variables)]
        items = [item for each in outer for item in _values_of(each)]
        nested = [
            each for _, each in holders_among(("", item) for item in items if type(item) in (list, dict))
        ]
        holders = [*outer, *nested, *(each.holder for state in earlier for each in state._contents)]
        self._outer = set(map(id, outer))
        self._contents: list[_Contents] = [
            _Contents(each) for each in {id(each): each for each in holders}.values()
        ]
        self._bindings = [(each, each.read()) for each in [*_rebindable_by(f for _, f in functions), *others]]
        values = {id(each): each for each in [*(value for _, value in variables), *items]}.values()
        self._rewinders: list[Undo] = list(filter(None, map(rewinder_of, values)))
        self._tensors = [(each, copy_of(each)) for each in values if _is_state(each)]

    def note_own_changes(self) -> None:
        """Once the functions have run. `rewind` undoes what they did, and not what the loop does later."""
        self._rewinders += [
            functools.partial(each.write, old) for each, old in self._bindings if each.read() is not old
        ]
        self._rewinders += [
            functools.partial(each.put_back, names) for each in self._contents if (names := each.changed())
        ]

    def rewind(self) -> None:
        """So that each pass of a copy finds what the loop's call found."""
        for rewind in self._rewinders:
            rewind()
        for tensor, values in self._tensors:
            if dense(tensor).shape == values.shape and not torch.equal(dense(tensor), values):
                overwrite(tensor, values)
        for each in self._contents:
            if id(each.holder) in self._outer and isinstance(each.holder, dict):
                each.put_back([name for name, value in each.holder.items() if _is_state(value)])

    def restore(self) -> None:
        """As `rewind`, and undo all other changes since the snapshot too."""
        for each in self._contents:
            each.put_back()
        for variable, old in self._bindings:
            if variable.read() is not old:
                variable.write(old)
        self.rewind()


@contextlib.contextmanager
def put_back_after(optimizer: Any) -> Iterator[None]:
    """Undo what steps of the optimizer's copies do to the globals and classes that its code names."""
    kinds = type(optimizer).__mro__
    methods = [each for kind in kinds for each in vars(kind).values() if isinstance(each, types.FunctionType)]
    functions = [("", inspect.unwrap(each)) for each in methods]
    outside = OutsideState(functions, torch.clone, others=variables_reached([*methods, *kinds], ()))
    try:
        yield
    finally:
        outside.restore()


class _Contents:
    """What a container held."""

    def __init__(self, holder: Any) -> None:
        self.holder, self._old = holder, copy.copy(holder)

    def changed(self) -> list[Any]:
        """The keys or positions that hold something else now."""
        old, new = (
            each if isinstance(each, dict) else dict(enumerate(each)) for each in (self._old, self.holder)
        )
        return [name for name in {**old, **new} if new.get(name, _ABSENT) is not old.get(name, _ABSENT)]

    def put_back(self, names: list[Any] | None = None) -> None:
        """Of a dict, only the entries with these `names`, if they are given. A list goes back whole."""
        contents = self._old
        if names is not None and isinstance(contents, dict):
            merged = {**self.holder, **{name: contents.get(name, _ABSENT) for name in names}}
            contents = {name: value for name, value in merged.items() if value is not _ABSENT}
        refill(self.holder, contents)


def _rebindable_by(functions: Iterable[Any]) -> Iterator[Variable]:
    """The variables that the functions may rebind with `nonlocal` or `global`."""
    for function in {each for each in functions if isinstance(each, types.FunctionType)}:
        code, scope = function.__code__, function.__globals__
        yield from cells_of(function)
        yield from (Variable(scope, name, name) for name in scope.keys() & code.co_names)


def _values_of(holder: Any) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder


def _is_state(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and is_strided(value) and not value.requires_grad
    return is_plain and value.numel() <= thresholds.LARGEST_STATE
