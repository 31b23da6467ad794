"""Tensors inside tuples, dicts, dataclasses and plain objects."""

from __future__ import annotations

import copy
import enum
import types
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence

import torch

_MAPPINGS = (dict, types.MappingProxyType)
_CONTAINERS = (*_MAPPINGS, tuple, list)
PLAIN = frozenset((type(None), bool, int, float, str))
_NOT_CONTAINERS = (torch.nn.Module, torch.Tensor, type, types.ModuleType, enum.Enum)


def _children(value: Any, open_objects: bool) -> list[tuple[Any, Any]]:
    if isinstance(value, _MAPPINGS):
        return list(value.items())
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, _NOT_CONTAINERS) or callable(value):
        return []
    if open_objects or hasattr(value, "__dataclass_fields__"):
        return list(getattr(value, "__dict__", {}).items())
    return []


def _rebuilt(value: Any, children: list[tuple[Any, Any]]) -> Any:
    duplicate: Any
    if isinstance(value, (tuple, list)):
        items = [child for _, child in children]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if not isinstance(value, _MAPPINGS):
        duplicate = copy.copy(value)
        vars(duplicate).update(children)
        return duplicate
    try:
        duplicate = copy.copy(value)
        for label, child in children:
            duplicate[label] = child
    except Exception:  # it is frozen, and each library has its own error for that
        return type(value)(dict(children))
    return duplicate


def child_name(parent: str, label: Any, position: int) -> str:
    """A dotted name such as `0.logits`. A key that is an object has no stable text, and becomes `<2>`."""
    kind: Any = type(label)
    is_object = kind not in PLAIN and (
        issubclass(kind, (torch.nn.Module, torch.Tensor)) or kind.__repr__ is object.__repr__
    )
    own = f"<{position}>" if is_object else f"{label}"
    return f"{parent}.{own}" if parent else own


def mapped(value: Any, change: Callable[[str, Any], Any], leaf: Any = torch.Tensor) -> Any:
    """A copy of `value` with `change(name, leaf)` in place of each leaf. Unchanged parts are shared."""
    return _mapped(value, change, leaf, "", open_objects=True)


def _mapped(item: Any, change: Callable[[str, Any], Any], leaf: Any, name: str, open_objects: bool) -> Any:
    """Not a closure in `mapped`: a recursive closure is a reference cycle, and would keep tensors alive."""
    if isinstance(item, leaf):
        return change(name or "0", item)
    before = _children(item, open_objects)
    if not before:
        return item
    # Objects are opened one level deep: further down lie configs and whole caches.
    still_open = open_objects and isinstance(item, _CONTAINERS)
    after = [
        (label, _mapped(child, change, leaf, child_name(name, label, position), still_open))
        for position, (label, child) in enumerate(before)
    ]
    unchanged = all(old is new for (_, old), (_, new) in zip(before, after))
    return item if unchanged else _rebuilt(item, after)


def items_in(value: Any, name: str = "", open_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """All that `mapped` walks through, containers too, each before what it holds."""
    still_open = open_objects and isinstance(value, _CONTAINERS)
    for position, (label, child) in enumerate(_children(value, open_objects)):
        own = child_name(name, label, position)
        yield own, child
        yield from items_in(child, own, still_open)


def replaced(value: Any, by_name: Mapping[str, Any], name: str = "") -> Any:
    """A copy of `value` with the items in `by_name` swapped in. The names are those of `items_in`."""
    if name in by_name:
        return by_name[name]
    if name and not any(other.startswith(f"{name}.") for other in by_name):
        return value
    children = enumerate(_children(value, open_objects=True))
    after = [(label, replaced(each, by_name, child_name(name, label, at))) for at, (label, each) in children]
    return _rebuilt(value, after) if after else value


def merged(
    values: Sequence[Any],
    merge: Callable[[str, Sequence[Any]], Any],
    stop_at: Collection[str] = (),
    name: str = "",
    enclosing: tuple[int, ...] = (),
) -> Any:
    """One value of the same nesting as all of these, with `merge(name, leaves)` in place of each leaf.

    Containers that differ in their keys are leaves too, as are those in `stop_at`. The root is named "".
    """
    first = values[0]
    children = [dict(_children(value, open_objects=True)) for value in values]
    if name in stop_at or not children[0] or any(each.keys() != children[0].keys() for each in children):
        return merge(name, values)
    if id(first) in enclosing or (all(value is first for value in values) and not tensors_in(first)):
        return first
    inside = (*enclosing, id(first))
    after = [
        (
            label,
            merged([each[label] for each in children], merge, stop_at, child_name(name, label, at), inside),
        )
        for at, label in enumerate(children[0])
    ]
    return first if all(new is children[0][label] for label, new in after) else _rebuilt(first, after)


def leaves_in(value: Any, leaf: Any) -> list[tuple[str, Any]]:
    """Each instance of `leaf` in `value`, with its name. These are the leaves that `mapped` changes."""
    found: list[tuple[str, Any]] = []
    _collect(value, leaf, "", True, found)
    return found


def _collect(item: Any, leaf: Any, name: str, open_objects: bool, found: list[tuple[str, Any]]) -> None:
    if isinstance(item, leaf):
        found.append((name or "0", item))
    elif type(item) not in PLAIN:
        still_open = open_objects and isinstance(item, _CONTAINERS)
        for position, (label, child) in enumerate(_children(item, open_objects)):
            _collect(child, leaf, child_name(name, label, position), still_open, found)


def tensors_in(value: Any) -> list[tuple[str, torch.Tensor]]:
    return leaves_in(value, torch.Tensor)


def packed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """A call's arguments as one dict, by position or keyword."""
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def unpacked(arguments: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value for label, value in arguments.items() if isinstance(label, int))
    return args, {label: value for label, value in arguments.items() if isinstance(label, str)}
