"""The iterators that a call's code can reach. None can be rewound, so a check must never advance one.

While the loop's call runs, a tee stands in each one's place and keeps what is taken. While a check runs, a
replay stands there, which hands out those items again and refuses all else.
"""

import contextlib
import functools
import io
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...worker.base import compat, nest
from ..random_state import RandomState
from .holders import LONGEST
from .variables import Variable

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_SPECIAL = [
    f"__{name}__" for name in ("len", "bool", "getitem", "call", "enter", "exit", "reduce_ex", "repr")
]
_DATA = (torch.Tensor, np.ndarray, np.generic, bytes, complex, dict, list, tuple)
_END = object()
_REFUSAL = (
    "The call uses the iterator `{}` in a way that a check cannot repeat without changing your training. "
    "Take its items in the loop, and pass them to the model."
)


class _Item(NamedTuple):
    value: Any  # _END if the iterator had run out
    random: RandomState  # once it was made, as the iterator may have drawn


Place = tuple[Any, int]  # a variable's place, and which of the iterators in its value
Items = list[_Item | None]  # None for one that cannot be handed out again


class Taken:
    """What one of the loop's calls took from each iterator."""

    def __init__(self, variables: Sequence[Variable], device: torch.device) -> None:
        self.variables, self._device = _holding_iterators(variables), device
        self.items: dict[Place, Items] = {}

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around the loop's own call. A tee that the call stores elsewhere then only passes items on."""
        thread, is_open = threading.get_ident(), True

        def note(items: Items, value: Any) -> None:
            if is_open and threading.get_ident() == thread and len(items) < LONGEST:
                items.append(None)
                with contextlib.suppress(Exception):  # an item that cannot be kept must not stop training
                    if value is _END or _is_data(value):
                        items[-1] = _Item(_copy_of(value), RandomState(self._device))

        def tee(place: Place, label: str, iterator: Any) -> Any:
            items = self.items.setdefault(place, [])
            return _tee_of(iterator, functools.partial(note, items))

        swaps = [(each, each.read(), _with_stand_ins(each, tee)) for each in self.variables]
        try:
            for variable, _, stand_in in swaps:
                variable.write(stand_in)
            yield
        finally:
            is_open = False
            for variable, original, stand_in in swaps:
                if variable.read() is stand_in:  # or else the call has begun a new iterator
                    variable.write(original)


@contextlib.contextmanager
def replaying(variables: Sequence[Variable], calls: Sequence[Taken]) -> Iterator[Callable[[], None]]:
    """Keep a check from the iterators. Yields a function that starts the `calls`' items afresh."""
    earlier = [each for call in calls for each in call.variables]  # rewinding may put an iterator there
    variables = [*_holding_iterators(variables), *earlier]

    def replay(place: Place, label: str, iterator: Any) -> Any:
        items = [item for call in calls for item in call.items.get(place, ())]
        return iterator.rewound() if isinstance(iterator, _Replay) else _Replay(iterator, label, items)

    def rewind() -> None:
        for variable in _holding_iterators(variables):
            variable.write(_with_stand_ins(variable, replay))

    with contextlib.ExitStack() as undo:
        for variable in variables:
            undo.callback(variable.write, variable.read())
        rewind()
        yield rewind


def _holding_iterators(variables: Sequence[Variable]) -> list[Variable]:
    distinct = {each.place: each for each in variables}.values()
    return [each for each in distinct if _with_stand_ins(each, lambda *_: None) is not each.read()]


def _with_stand_ins(variable: Variable, stand_in: Callable[[Place, str, Any], Any]) -> Any:
    """The variable's value with a stand-in for each iterator. It is the very value if that has none."""
    numbers = itertools.count()
    return _replaced(
        variable.read(), lambda it: stand_in((variable.place, next(numbers)), variable.label, it)
    )


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """It looks into the values that cannot be changed in place, and so hold no variables."""
    kind = type(value)
    if _is_iterator(value):
        return change(value)
    if kind in _METHODS and _is_iterator(value.__self__):
        return functools.partial(_call_method, change(value.__self__), value.__name__)
    if kind is tuple and len(value) <= LONGEST:
        items = tuple(_replaced(each, change) for each in value)
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if kind is functools.partial:
        parts = value.func, *value.args
        new = _replaced(parts, change)
        return value if new is parts else functools.partial(*new, **value.keywords)
    return value


def _call_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _is_iterator(value: Any) -> bool:
    """A file that is open for writing is a log, and a module is copied with its state."""
    kind = type(value)
    if not issubclass(kind, Iterator) or issubclass(kind, torch.nn.Module):
        return False
    is_stream = issubclass(kind, io.IOBase) or hasattr(kind, "write")
    return not is_stream or (issubclass(kind, io.IOBase) and not value.closed and not value.writable())


def _is_data(value: Any) -> bool:
    parts = [value, *(each for _, each in nest.items_in(value, open_objects=False))]
    is_plain = all(type(each) in nest.PLAIN or isinstance(each, _DATA) for each in parts)
    return is_plain and not any(tensor.requires_grad for _, tensor in nest.tensors_in(value))


def _copy_of(value: Any) -> Any:
    """The call may overwrite an item, and the iterator may reuse its memory."""
    with compat.unobserved():
        return nest.mapped(value, lambda _, each: _copy_of_array(each), (torch.Tensor, np.ndarray))


def _copy_of_array(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


class _Tee:
    """Acts as its iterator does, and tells `note` of each item."""

    def __init__(self, iterator: Any, note: Callable[[Any], None]) -> None:
        vars(self).update(_teed=iterator, _on_item=note)

    def __iter__(self) -> Any:
        own = iter(self._teed)
        return self if own is self._teed else _tee_of(own, self._on_item)

    def __next__(self) -> Any:
        try:
            value = next(self._teed)
        except StopIteration:
            self._on_item(_END)
            raise
        self._on_item(value)
        return value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._teed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._teed, name, value)


def _tee_of(iterator: Any, note: Callable[[Any], None]) -> Any:
    kind: Any = type(iterator)
    return _tee_class(kind)(iterator, note)


@functools.cache
def _tee_class(kind: Any) -> Any:
    """Python looks special methods up in the class, and `isinstance` asks for `__class__`."""

    def passing_on(name: str) -> Any:
        return lambda tee, *args, **kwargs: _call_method(tee._teed, name, *args, **kwargs)

    members = {
        name: passing_on(name) for name in _SPECIAL if any(name in vars(each) for each in kind.__mro__)
    }
    return type(kind.__name__, (_Tee,), {**members, "__class__": property(lambda tee: kind)})


class _Replay:
    """Hands out the items that the loop's calls took. The user's other threads get the iterator's own."""

    def __init__(self, iterator: Any, label: str, items: Items) -> None:
        self._iterator, self._label, self._items = iterator, label, items
        self._thread, self._position = threading.get_ident(), 0

    def rewound(self) -> "_Replay":
        self._position = 0
        return self

    def _is_for_the_check(self) -> bool:
        """A GPU's backward pass has a thread of its own."""
        return threading.get_ident() == self._thread or compat.running_node_number() is not None

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        if not self._is_for_the_check():
            return next(self._iterator)
        item = self._items[self._position] if self._position < len(self._items) else None
        if item is None:
            raise RuntimeError(_REFUSAL.format(self._label))
        self._position += 1
        item.random.restore()
        if item.value is _END:
            raise StopIteration
        return _copy_of(item.value)

    def __getattr__(self, name: str) -> Any:
        if self._is_for_the_check():
            raise AttributeError(_REFUSAL.format(self._label))
        return getattr(self._iterator, name)

    def __deepcopy__(self, memo: Any) -> "_Replay":
        return self

    def __reduce__(self) -> Any:
        """A reproducer gets the items, for as many passes as it makes."""
        return itertools.cycle, ([item.value for item in self._items if item and item.value is not _END],)
