"""All that is asked of a candidate before judging begins: its trace."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any, Callable, Sequence

import torch

from . import compat, devices, placement
from .calls import CallLog
from .errors import SetupError
from .execution import warm_up_runs
from .formats import FORMATS, STATISTICS
from .frames import describe_error
from .graph import graph_rows
from .keys import ROOT, CallId, Key
from .observer import Listener
from .record import Recorder
from .replay import Pair, Replayer
from .statistics import measure
from .step import Stepper
from .store import Recording, Writer
from .tensors import digest, dtype_name, on_cpu
from .trace import LAYERS, PLAIN, WHOLE, save_facts


def failure_of(stepper: Stepper, action: Callable[[], Any]) -> dict[str, Any] | None:
    """Run `action`, and say where and how the model raised, if it did."""
    try:
        action()
    except SetupError:
        raise
    except Exception as error:
        position = dict(stepper.journal.position)
        if devices.is_out_of_memory(error, stepper.subject.device):
            raise SetupError(f"Out of memory; try a smaller batch_size. {str(error)[:300]}") from None
        if not position.get("op_error"):  # the last op finished, and what came after it raised
            position["op"] = None
        return {**position, "cause": "raised", "error": describe_error(error)}
    return None


def leave_inputs_on_cpu(stepper: Stepper, failure: dict[str, Any] | None) -> bool:
    """Where a forward pass asked for it, leave integer inputs on the CPU. Returns whether that helped."""
    subject = stepper.subject
    if not failure or failure.get("phase") != "forward" or subject.device.type == "cpu":
        return False
    if subject.inputs_on_cpu:  # they have been found, and this is another failure
        return False
    for names in placement.inputs_to_try_on_cpu(failure["error"].rpartition("Error: ")[2], subject.batch):
        subject.inputs_on_cpu = names
        stepper.journal.begin("trying inputs on the CPU")
        remaining = failure_of(stepper, lambda: stepper.run_step(None))
        if remaining is None or remaining.get("phase") == "backward":
            labels = ", ".join(f"`{placement.input_label(name)}`" for name in sorted(names))
            subject.note(f"The model asked for {labels} on the CPU, so that input was left there.")
            return True
    subject.inputs_on_cpu = set()
    return False


class Capture:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._job = stepper, stepper.subject.job
        self.calls: dict[str, CallLog] = {}  # by recording, for making their calls again

    def record(self, folder: str, units: Sequence[str], keeps_branches: bool = False) -> dict[Key, str]:
        """Record one step, running each of `units` as one program. Returns its results' digests."""
        stepper = self._stepper
        with Writer(folder, self._job["max_trace_gb"]) as writer:
            recorder = Recorder(writer, keeps_branches)
            observer = stepper.observer(recorder, units)
            writer.note(
                dtype=stepper.subject.setup["dtype"],
                device=stepper.subject.device.type,
                units=list(units),
                saw_ops=observer.sees_ops and compat.CAN_WATCH_OPS,
            )
            try:
                for _ in range(warm_up_runs(stepper.subject.setup)):
                    stepper.run_step(stepper.observer(Listener(), units))
            except SetupError:
                raise
            except Exception:
                pass  # the recorded run will raise too, having stored what came before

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
        return _digests(results)

    def retrace(self, folder: str, units: Sequence[str]) -> None:
        """Learn the calls of a recording that an earlier worker made."""
        observer = self._stepper.observer(Listener(), units)
        failure = failure_of(self._stepper, lambda: self._stepper.run_step(observer))
        self.calls[folder] = CallLog(observer.calls)
        if leave_inputs_on_cpu(self._stepper, failure):
            self.retrace(folder, units)

    def calls_with_other_ops(self, folder: str) -> list[CallId]:
        """The calls that now run an op which they did not when they were recorded."""
        observer = self._stepper.observer(Listener(), ())
        recorded = {call.id: call.ops for call in self.calls[folder].calls}
        if failure_of(self._stepper, lambda: self._stepper.run_step(observer)):
            return list(recorded)
        return [call.id for call in observer.calls if call.ops - recorded.get(call.id, set())]

    def plain(self, folder: str | None = None) -> dict[Key, str]:
        """Run with nothing attached."""
        results = self._stepper.run_step(None)
        if folder:
            with Writer(folder) as writer:
                for key, tensor in results.items():
                    writer.add(key, tensor)
        return _digests(results)

    def trace(self, folder: str, facts: dict[str, Any]) -> None:
        """Record by layer, run plainly, and repeat. The facts are saved after each stage."""
        subject, journal = self._stepper.subject, self._stepper.journal
        is_eager, repeats = subject.setup["execution"] == "eager", self._job["repeats"]
        facts = {**facts, "failures": {}, "recordings": [], "distinct": [], "variation": [], "runs": 0}
        runs: dict[str, list[dict[Key, str]]] = defaultdict(list)

        def stage(name: str, activity: str, action: Callable[[], dict[Key, str]]) -> bool:
            if name != PLAIN:
                facts["recordings"].append(name)
            save_facts(folder, facts)
            journal.begin(activity)
            journal.write(stage=name)
            failure = failure_of(self._stepper, lambda: runs[name].append(action()))
            if failure:
                facts["failures"][name] = failure
                if devices.is_broken(subject.device):
                    facts["failures"]["lost"] = failure
            save_facts(folder, facts)
            return not failure

        def record(name: str, units: Sequence[str]) -> bool:
            activity = "recording each layer" if name == LAYERS else "recording the whole program"
            return stage(name, activity, lambda: self.record(os.path.join(folder, name), units))

        by_layer = record(LAYERS, subject.layer_units())
        if leave_inputs_on_cpu(self._stepper, facts["failures"].get(LAYERS)):
            facts.update(failures={}, recordings=[])
            by_layer = record(LAYERS, subject.layer_units())
        if "lost" in facts["failures"] or (not is_eager and not record(WHOLE, [ROOT])):
            return
        if not stage(PLAIN, "running plainly", lambda: self.plain(os.path.join(folder, PLAIN))):
            return
        observed = runs[LAYERS if is_eager else WHOLE]
        # An observed run counts as one of the repeats, unless observing may be what changed the bits.
        wanted = repeats - 1 if observed == runs[PLAIN] else repeats
        while len(runs[PLAIN]) < wanted:
            if not stage(PLAIN, f"repeat {len(runs[PLAIN]) + 1} of {wanted}", self.plain):
                return
        counted = (runs[PLAIN] + observed)[:repeats]
        distinct = {key: len({run.get(key) for run in counted}) for key in counted[0]}
        facts.update(
            runs=len(counted), distinct=[[key, count] for key, count in distinct.items() if count > 1]
        )
        if by_layer and repeats > 1 and (facts["distinct"] or observed != runs[PLAIN][:1]):
            journal.begin("finding where the runs begin to differ")
            facts["variation"] = self._variation(os.path.join(folder, LAYERS), max(repeats - 1, 2))
        if is_eager and not facts["variation"] and (facts["distinct"] or observed != runs[PLAIN][:1]):
            record(WHOLE, [ROOT])
        save_facts(folder, facts)

    def varies(self) -> bool:
        first = self.plain()
        return any(self.plain() != first for _ in range(max(self._job["repeats"] - 1, 2)))

    def _variation(self, folder: str, count: int) -> list[dict[str, Any]]:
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
            self._stepper.run_step(self._stepper.observer(replayer, recording.facts["units"]))
        most = self._job["repeats"]
        return [
            {"key": key, "distinct": min(len(v) + 1, most), "spread": spread[key]}
            for key, v in values.items()
        ]


def _digests(results: dict[Key, torch.Tensor]) -> dict[Key, str]:
    return {key: digest(tensor) for key, tensor in results.items()}
