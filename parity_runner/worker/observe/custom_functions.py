"""Getting between autograd and the user's own `torch.autograd.Function`s."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from ..protocol.keys import Phase

# Called as around(function_class, phase, run, args), where run() runs the function's own code.
Around = Callable[[type, Phase, Callable[[], Any], Any], Any]

_NOT_THE_USERS = ("torch.", "torchvision.", f"{__name__.rsplit('.', 2)[0]}.")


def subclasses_of(base: type) -> set[type]:
    found: set[type] = set()
    pending = [base]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        found.update(subclasses)
        pending.extend(subclasses)
    return found


def is_the_users(cls: type) -> bool:
    return not str(cls.__module__).startswith(_NOT_THE_USERS)


def _wrapped(cls: type, phase: Phase, original: Callable[..., Any], around: Around) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(cls, phase, lambda: original(*args, **kwargs), args)

    return staticmethod(wrapper)


@contextlib.contextmanager
def around_custom_functions(around: Around) -> Iterator[None]:
    # `apply` is often bound to a name at import, but it looks these two up on every call.
    with contextlib.ExitStack() as undo:
        for cls in filter(is_the_users, subclasses_of(torch.autograd.Function)):
            for phase in ("forward", "backward"):
                method = vars(cls).get(phase)
                if isinstance(method, staticmethod):
                    undo.callback(setattr, cls, phase, method)
                    setattr(cls, phase, _wrapped(cls, phase, method.__func__, around))
        yield
