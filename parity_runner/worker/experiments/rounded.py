"""Whether honest rounding alone gives the candidate's very result, however wrong that is.

The call runs in float64, and each op's result is rounded to the candidate's dtype. That repeats an
overflow or an underflow between two ops, or a value that lands on a pole, and no fault in a kernel.
"""

from __future__ import annotations

from ..arithmetic.rounding import Rounding
from ..base import compat
from ..passes.pair import Pair, statistics_of
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment
from .registry import experiment


@experiment("rounded")
def compare_with_rounded(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """For each tensor, how far the candidate's is from the rounded run's."""
    rounding, keys, found = Rounding(scope.call_id, request.precision.dtype), request.keys, {}

    def compare(pair: Pair) -> None:
        statistics = statistics_of(pair) if pair.key in keys else None
        if statistics and not statistics.exact:
            found[pair.key] = {**vars(statistics), "overflowed_in": rounding.overflow}

    if compat.CAN_WATCH_OPS:
        scope.run(Replayer(scope.recording, compare), request.backward, rounding.within)
    return [found.get(key) for key in keys]
