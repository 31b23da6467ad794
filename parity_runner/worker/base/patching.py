"""Replacing torch's functions and settings for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator, Mapping
from unittest.mock import patch

import torch

from . import compat


@contextlib.contextmanager
def wrapping(owner: Any, wrappers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Turn each call of `owner.<name>(...)` into `wrappers[name](original, ...)`.

    A name that `owner` lacks, as it may in an old release, is skipped.
    """
    if owner in (torch, torch.nn.functional):
        compat.fill_caches_of_functions()
    with contextlib.ExitStack() as undo:
        for name, wrapper in wrappers.items():
            if hasattr(owner, name):
                undo.enter_context(patch.object(owner, name, _stand_in(getattr(owner, name), wrapper)))
        yield


def _stand_in(original: Any, wrapper: Callable[..., Any]) -> Any:
    """A function or a method is replaced by a Python function, so that a method still gets its `self`."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_bound_on_use = inspect.isfunction(original) or inspect.ismethoddescriptor(original)
    return stand_in if is_bound_on_use else functools.partial(wrapper, original)


@contextlib.contextmanager
def setting(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    """Give `value` to a global setting that has a getter and a setter, and put the old one back."""
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)
