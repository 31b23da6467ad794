"""Names for the modules of a spread model, as they would be on one device."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Mapping

import torch

# The attributes in which FSDP, activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def names_in(spread: torch.nn.Module, before: Mapping[str, torch.nn.Module]) -> dict[int, str]:
    """By id. A module that was there `before` keeps its name, and a new one takes that of its place."""
    kept = {id(module): name for name, module in before.items()}
    present = {kept[id(module)] for module in spread.modules() if id(module) in kept}
    names = {id(module): name for name, module in _walk(spread, "", kept)}
    new = {name: each for each, name in names.items() if each not in kept and name not in present}
    return {**{each: name for name, each in new.items()}, **kept}


def _walk(
    module: torch.nn.Module, place: str, kept: Mapping[int, str]
) -> Iterator[tuple[str, torch.nn.Module]]:
    name, children, wrapped = kept.get(id(module), place), dict(module.named_children()), _wrapped_in(module)
    if wrapped is None:
        yield name, module
    for label, child in children.items():
        yield from _walk(child, name if label == wrapped else f"{name}.{label}".lstrip("."), kept)


def _wrapped_in(module: torch.nn.Module) -> str | None:
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return next((label for label, _ in module.named_children() if label in _WRAPPED or is_ddp), None)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    label = _wrapped_in(module)
    return module if label is None else unwrapped(dict(module.named_children())[label])


def named_tensors(
    spread: torch.nn.Module,
    names: Mapping[int, str],
    own: Callable[[torch.nn.Module], Iterable[tuple[str, torch.Tensor]]],
) -> dict[str, torch.Tensor]:
    """The rank's parameters or buffers, each once, under its module's name. `own` lists one module's."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in spread.named_modules():
        for label, tensor in own(module):
            name = f"{names.get(id(module), f'({path})')}.{label}".lstrip(".")
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())
