"""Whether honest rounding alone gives the candidate's very result, however wrong that is.

The call runs in float64, and each op's result is rounded to the candidate's dtype. That repeats an
overflow or an underflow between two ops, or a value that lands on a pole, and no fault in a kernel.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch

from ..base import compat
from ..base.frames import source_line
from ..base.tensors import is_real, overwrite
from ..observe.observer import Observer
from ..passes.pair import Pair, statistics_of
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .registry import experiment


class _Rounding:
    """An op handler for one call's own ops."""

    def __init__(self, scope: SingleCall, dtype: str) -> None:
        self._call, self._dtype = scope.call_id, getattr(torch, dtype)
        self._observer: Observer | None = None
        self.overflow: dict[str, Any] | None = None  # the first op with a value that is too large

    def within(self, observer: Observer) -> _Rounding:
        self._observer = observer
        return self

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        current = self._observer and self._observer.current
        if not current or current.id != self._call or compat.op_moves_no_data(op):
            return proceed(op, args, kwargs)
        source = source_line() or current.source
        # Autocast narrows an op's operands, by casts that the reference does not make.
        args = [
            arg.to(self._dtype).to(arg.dtype) if is_real(arg) and self._overflows(arg, op, source) else arg
            for arg in args
        ]
        result = proceed(op, args, kwargs)
        for output in filter(is_real, compat.op_results(result)):
            self._overflows(output, op, source)
            overwrite(output, output.to(self._dtype))
        return result

    def _overflows(self, values: torch.Tensor, op: Any, source: str | None) -> bool:
        """The first op for which that holds is kept."""
        is_too_large = bool(((values.to(self._dtype).abs() == math.inf) & (values.abs() < 1e300)).any())
        if is_too_large and not self.overflow:
            self.overflow = {"op": compat.op_name(op), "source": source}
        return is_too_large


@experiment("rounded")
def compare_with_rounded(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """For each tensor, how far the candidate's is from the rounded run's."""
    rounding, keys, found = _Rounding(scope, request.precision.dtype), request.keys, {}

    def compare(pair: Pair) -> None:
        statistics = statistics_of(pair) if pair.key in keys else None
        if statistics and not statistics.exact:
            found[pair.key] = {**vars(statistics), "overflowed_in": rounding.overflow}

    if compat.CAN_WATCH_OPS:
        scope.run(Replayer(scope.recording, compare), request.backward, rounding.within)
    return [found.get(key) for key in keys]
