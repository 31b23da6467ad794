"""The candidate's observed passes: recording one, and replaying it against itself."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Dict, Sequence

from ..base import compat
from ..base.recording import Recording, Writer
from ..base.statistics import measure
from ..base.tensors import digest, dtype_name, on_cpu
from ..observe.calls import CallLog
from ..observe.graph import graph_rows
from ..observe.observer import Listener
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.keys import CallId, Key
from ..step.failure import failure_of, leave_inputs_on_cpu
from ..step.program import warm_up_runs
from ..step.step import Stepper
from .pair import Pair
from .recorder import Recorder
from .replayer import Replayer

Digests = Dict[Key, str]  # of one run's results


class Capture:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self._job = stepper, stepper.placed.job
        self.calls: dict[str, CallLog] = {}  # by recording, for making their calls again

    def record(self, folder: str, units: Sequence[str], keeps_branches: bool = False) -> Digests:
        """Record one step, running each of `units` as one program. Returns its results' digests."""
        stepper = self.stepper
        with Writer(folder, self._job["max_trace_gb"]) as writer:
            recorder = Recorder(writer, keeps_branches)
            observer = stepper.observer(recorder, units)
            writer.note(
                dtype=stepper.placed.setup["dtype"],
                device=stepper.placed.device.type,
                units=list(units),
                input_gradients=stepper.placed.input_gradients,
                saw_ops=observer.sees_ops and compat.CAN_WATCH_OPS,
            )
            for _ in range(warm_up_runs(stepper.placed.setup)):
                # If this raises, so will the recorded run, having stored what came before.
                failure_of(stepper, lambda: stepper.run_step(stepper.observer(Listener(), units)))

            def note_graph() -> None:
                nodes = list(graph_rows(observer).values())
                writer.note(graph=nodes, overwritten_views=observer.gradients.overwritten_views())
                stepper.journal.write(forward_bytes=writer.size)

            try:
                results = stepper.run_step(observer, note_graph)
            finally:
                self.calls[folder] = CallLog(observer.calls)
            for call in observer.calls:
                recorder.note_ops(call)
            writer.note(complete=True)
        return results.digests()

    def retrace(self, folder: str, units: Sequence[str]) -> None:
        """Learn the calls of a recording that an earlier worker made."""
        observer = self.stepper.observer(Listener(), units)
        failure = failure_of(self.stepper, lambda: self.stepper.run_step(observer))
        self.calls[folder] = CallLog(observer.calls)
        if leave_inputs_on_cpu(self.stepper, failure):
            self.retrace(folder, units)

    def calls_with_other_ops(self, folder: str) -> list[CallId]:
        """The calls that now run an op which they did not when they were recorded."""
        observer = self.stepper.observer(Listener(), ())
        recorded = {call.id: call.ops for call in self.calls[folder].calls}
        if failure_of(self.stepper, lambda: self.stepper.run_step(observer)):
            return list(recorded)
        return [call.id for call in observer.calls if call.ops - recorded.get(call.id, set())]

    def varies(self) -> bool:
        first = self.stepper.run_step(None).digests()
        repeats = range(max(self._job["repeats"] - 1, 2))
        return any(self.stepper.run_step(None).digests() != first for _ in repeats)

    def variation(self, folder: str, count: int) -> list[dict[str, Any]]:
        """Replay the candidate against itself, so that only the modules that vary on equal inputs show."""
        recording = Recording(folder)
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
                for name, largest in spread[pair.key].items():
                    spread[pair.key][name] = max(largest, 1.0 if found.get("non_finite") else found[name])

        for _ in range(count):
            replayer = Replayer(recording, compare, is_reference=False)
            self.stepper.run_step(self.stepper.observer(replayer, recording.facts["units"]))
        most = self._job["repeats"]
        return [
            {"key": key, "distinct": min(len(v) + 1, most), "spread": spread[key]}
            for key, v in values.items()
        ]
