"""Sharing the order of equal integers, such as the experts' numbers by which a mixture sorts its tokens."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable, ContextManager, Sequence

from ..base import compat
from ..base.tensors import is_readable
from .calls import Call
from .observer import Observer
from .picks import share_elements

FAMILIES = {"topk", "sort", "kthvalue", "median", "mode"}


class IntegerTies:
    """An op handler for the `FAMILIES`. Their operands are exact, so there is nothing to anchor first."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._counts: Counter[tuple[Call, str]] = Counter()

    def in_converted_code(self) -> ContextManager[None]:
        return compat.interposed(("sort.stable", "topk"), self)

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result, call = proceed(op, args, kwargs), self._observer.current
        gives_places = isinstance(result, tuple) and is_readable(args[0]) and not compat.makes_fake_tensors()
        if call is not None and gives_places and not args[0].is_floating_point():
            family = compat.op_family(op)
            self._counts[call, family] += 1
            key = call.key("picks", f"integer_{family}#{self._counts[call, family]}")
            share = functools.partial(self._observer.listener.picks_among_integers, key, owner=call)
            share_elements(share, op, args, kwargs, result)
        return result
