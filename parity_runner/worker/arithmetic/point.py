"""The one point at which an op's operands and results are changed."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..base import compat
from ..base.tensors import is_real
from ..observe.observer import Observer
from ..protocol.keys import CallId


class Arithmetic:
    """An op handler. A subclass says which ops it covers, and what becomes of their operands and results."""

    changes_results = True

    def __init__(self, call: CallId | None = None) -> None:
        """With a `call`, only that call's own ops are covered."""
        self.call = call
        self.observer: Observer | None = None

    def within(self, observer: Observer) -> Arithmetic:
        """From here on, only ops inside the model's calls are covered."""
        self.observer = observer
        return self

    def covers(self, op: Any) -> bool:
        current = self.observer.current if self.observer else None
        is_inside = self.observer is None or (current is not None and self.call in (None, current.id))
        return is_inside and not compat.op_moves_no_data(op)

    def can_change(self, result: Any) -> bool:
        return is_real(result)

    def operands(self, op: Any, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs

    def change_result(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> None:
        """Change a result in place. It is called for each that it `can_change`."""

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if not self.covers(op):
            return proceed(op, args, kwargs)
        args = self.operands(op, args)
        results = proceed(op, args, self.options(kwargs))
        for result in filter(self.can_change, compat.op_results(results) if self.changes_results else ()):
            self.change_result(op, args, result)
        return results
