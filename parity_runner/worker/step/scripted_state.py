"""A scripted module's state. TorchScript keeps that in its own table, and not in the module's `__dict__`."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import torch

from ..base import compat, nest


def sharing_state(module: torch.nn.Module, scripted: Any) -> Callable[..., Any]:
    """`scripted`, with its state kept in the module that it was made of. There it is compared and undone."""
    slots = list(_slots_of(module, scripted))

    def call(*args: Any, **kwargs: Any) -> Any:
        for ours, theirs, name in slots:
            _copy_attribute(name, ours, theirs)
        output = scripted(*args, **kwargs)
        for ours, theirs, name in slots:
            _copy_attribute(name, theirs, ours)
        return output

    return call


def _slots_of(module: torch.nn.Module, scripted: Any) -> Iterator[tuple[Any, Any, str]]:
    if scripted is module:
        return
    yield from ((module, scripted, name) for name in scripted_state(scripted) if hasattr(module, name))
    for name, child in module.named_children():
        yield from _slots_of(child, getattr(scripted, name, child))


def scripted_state(module: torch.nn.Module) -> dict[str, Any]:
    """A scripted module's buffers and plain attributes."""
    attributes = compat.scripted_attributes(module)
    return {n: v for n, v in attributes.items() if _is_data(v) and n not in module._parameters}


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in nest.PLAIN or isinstance(value, torch.Tensor)


def _copy_attribute(name: str, source: Any, target: Any) -> None:
    value = getattr(source, name)
    if _identity_of(value) != _identity_of(getattr(target, name)):
        setattr(target, name, value)


def _identity_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _identity_of(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_identity_of, value))
    return id(value) if isinstance(value, torch.Tensor) else value
