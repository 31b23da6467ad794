"""Seeing what the ranks exchange."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import torch

from ..base import compat, nest
from ..base.frames import source_line
from ..base.tensors import dtype_name
from ..observe.observer import Observer
from ..protocol.formats import FORMATS
from ..protocol.keys import Phase
from ..protocol.ranks import Collective, is_collective

Value = TypeVar("Value")

_WAITS = ("wait_tensor", "_wrap_tensor_autograd")


def from_each_rank(own: Value, group: Any = None) -> list[Value]:
    """A collective of ours, which every rank must make at the same point."""
    values: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, own, group)
    return values


class Collectives:
    """An op handler, which keeps collectives from the handlers that look into a layer's own work."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seen: dict[object, Collective] = {}

    @property
    def seen(self) -> list[Collective]:
        return list(self._seen.values())

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, observer = compat.op_name(op), self._observer
        if not is_collective(name):
            return proceed(op, args, kwargs)
        if compat.op_family(op) not in _WAITS:
            observer.journal.write(op=name, op_error=None)
            dtypes = [dtype_name(tensor) for _, tensor in nest.tensors_in(list(args))]
            dtype = next((each for each in dtypes if each in FORMATS), None)
            call = observer.current.id if observer.current else None
            phase: Phase = "backward" if observer.in_backward or not call else "forward"
            if (call, phase, name, dtype) not in self._seen:
                self._seen[call, phase, name, dtype] = Collective(call, phase, name, dtype, source_line())
        return op(*args, **kwargs)
