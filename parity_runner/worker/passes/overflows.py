"""Which of the candidate's calls overflow when each is given the true values."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ..base import compat
from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dtype_name, has_infinity, is_real, on_cpu
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.keys import CallId
from ..step.failure import failure_of
from ..step.step import Stepper
from .pair import Pair
from .replayer import Replayer


def calls_that_overflow(stepper: Stepper, truth: Recording) -> list[CallId]:
    found: dict[CallId, None] = {}
    made_infinity: set[CallId] = set()

    def watch(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = proceed(op, args, kwargs)
        outputs = [] if compat.op_moves_no_data(op) else filter(is_real, compat.op_results(result))
        if observer.current and any(map(has_infinity, outputs)):
            made_infinity.add(observer.current.id)
        return result

    def compare(pair: Pair) -> None:
        dtype = dtype_name(pair.computed)
        if pair.recorded is None or pair.problem or pair.key.is_result or dtype not in FORMATS:
            return
        error = measure(on_cpu(pair.computed), pair.recorded, dtype)
        is_ruined = pair.owner in made_infinity and error.rms > thresholds.RUINED
        if error.non_finite or error.overflow or is_ruined:
            found[pair.owner] = None

    observer = stepper.observer(Replayer(truth, compare, is_reference=False), stepper.placed.layer_units())
    failure_of(stepper, lambda: stepper.run_step(observer, handlers=[watch]))
    return list(found)
