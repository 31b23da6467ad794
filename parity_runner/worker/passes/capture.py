"""The candidate's observed passes: recording one, and replaying it against itself."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from dataclasses import replace
from typing import Callable, Dict, Sequence

from ..base import compat
from ..base.recording import Recording, Writer
from ..base.statistics import measure
from ..base.tensors import digest, dtype_name, on_cpu
from ..observe.calls import Call, CallLog
from ..observe.graph import graph_rows
from ..observe.observer import Listener
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.keys import ROOT, CallId, Key
from ..protocol.measurements import Variation
from ..step.cpu_ops import CpuFallbacks
from ..step.failure import failure_of, leave_inputs_on_cpu, try_observed_step
from ..step.step import Stepper
from .pair import Pair
from .recorder import Recorder
from .replayer import Replayer

Digests = Dict[Key, str]  # of one run's results
CallLogs = Dict[str, CallLog]  # by the folder of their recording


def record(
    stepper: Stepper,
    folder: str,
    units: Sequence[str],
    logs: CallLogs,
    new_recorder: Callable[[Writer], Recorder] = Recorder,
    handlers: Sequence[compat.OpHandler] = (),
) -> Digests:
    """Record one step, running each of `units` as one program. Its calls go to `logs`, even if it raises."""
    placed = stepper.placed
    with Writer(folder, placed.job.max_trace_gb) as writer:
        recorder = new_recorder(writer)
        observer = stepper.observer(recorder, units)
        writer.note(
            dtype=placed.dtype,
            device=placed.device.type,
            units=list(units),
            with_constants=stepper.with_constants,
            unwatched=sorted(observer.unwatched),
            quantized=placed.quantized,
            saw_ops=observer.sees_ops and compat.CAN_WATCH_OPS,
        )
        if placed.first_batch and set(units) - {ROOT, *placed.layer_units()}:
            failure_of(stepper, lambda: _convert_as_in_first_step(stepper, units))
        for _ in range(placed.execution.warm_up_runs(placed.setup)):
            # If this raises, so will the recorded run, having stored what came before.
            try_observed_step(stepper, units=units)

        def note_graph() -> None:
            nodes = list(graph_rows(observer).values())
            writer.note(graph=nodes, overwritten_views=observer.gradients.overwritten_views())
            stepper.journal.write(forward_bytes=writer.size)

        fallbacks = CpuFallbacks()
        may_fall_back = observer.device.may_fall_back and observer.sees_ops
        try:
            with fallbacks.watching() if may_fall_back else contextlib.nullcontext():
                results = stepper.run_step(
                    observer, note_graph, [*handlers, fallbacks] if may_fall_back else handlers
                )
        finally:
            writer.note(ops_on_cpu=list(fallbacks.ops))
            logs[folder] = CallLog(observer.calls)
        for call in observer.calls:
            recorder.note_ops(call)
        digests = results.digests()
        if placed.setup.autocast and not placed.execution.sees_ops and ROOT not in units:
            for call in _eager_calls(stepper):
                if call.is_leaf and call.id in logs[folder]:
                    writer.note(call=call.id, leaves_autocast=call.leaves_autocast)
        writer.note(complete=True)
    return digests


def _eager_calls(stepper: Stepper) -> list[Call]:
    """The calls of an eager run. They show the precision that a compiled program's source asks for."""
    calls, failure = try_observed_step(replace(stepper, watches_ops=True))
    return [] if failure else calls


def _convert_as_in_first_step(stepper: Stepper, units: Sequence[str]) -> None:
    """Convert the units on the first step's batch, so that they fix the same shapes as the whole did."""
    batch = stepper.placed.fresh_batch(stepper.placed.first_batch)
    stepper.placed.reset(stepper.placed.model)
    stepper.step(batch, stepper.observer(Listener(), units), None, (), with_state=False)


def retrace(stepper: Stepper, units: Sequence[str]) -> CallLog:
    """Learn the calls of a recording that an earlier worker made."""
    calls, failure = try_observed_step(stepper, units=units)
    return retrace(stepper, units) if leave_inputs_on_cpu(stepper, failure) else CallLog(calls)


def calls_with_other_ops(stepper: Stepper, recorded: CallLog) -> list[CallId]:
    """The calls that now run an op which they did not when they were recorded."""
    ops = {call.id: call.ops for call in recorded.calls}
    calls, failure = try_observed_step(stepper)
    return list(ops) if failure else [call.id for call in calls if call.ops - ops.get(call.id, set())]


def varies(stepper: Stepper) -> bool:
    first = stepper.run_step(None).digests()
    return any(stepper.run_step(None).digests() != first for _ in _further_runs(stepper))


def locate_variation(stepper: Stepper, recording: Recording) -> list[Variation]:
    """Replay the candidate against itself, so that only the modules that vary on equal inputs show."""
    values: dict[Key, set[str]] = defaultdict(set)
    spread: dict[Key, dict[str, float]] = defaultdict(lambda: dict.fromkeys(STATISTICS, 0.0))

    def compare(pair: Pair) -> None:
        if pair.problem or pair.recorded is None:
            return
        computed = on_cpu(pair.computed)
        if digest(computed) != digest(pair.recorded):
            values[pair.key].add(digest(computed))
            dtype = dtype_name(pair.recorded)
            found = measure(computed, pair.recorded, dtype if dtype in FORMATS else "float32")
            for name, error in found.errors.items():
                spread[pair.key][name] = max(spread[pair.key][name], 1.0 if found.non_finite else error)

    for _ in _further_runs(stepper):
        replayer = Replayer(recording, compare, is_reference=False)
        stepper.run_step(stepper.observer(replayer, recording.header.units))
    most = stepper.placed.job.repeats
    return [Variation(key, min(len(others) + 1, most), spread[key]) for key, others in values.items()]


def _further_runs(stepper: Stepper) -> range:
    return range(max(stepper.placed.job.repeats - 1, 2))
