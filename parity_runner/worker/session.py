"""One side of a job. The driver can request each public method, and each of `Experiments`, in JSON."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from typing import Any, Iterator, Sequence

from .base import compat, devices, memory
from .base.frames import noting_construction
from .base.recording import Recording, Writer
from .derivatives import targets
from .experiments.whole_noise import sample_whole_noise
from .models import Source, load_source
from .observe.calls import CallLog
from .observe.custom_functions import around_custom_functions
from .passes.capture import Capture
from .passes.end_to_end import FreeRun
from .passes.replay_rows import ReplayRows
from .passes.single_call import SingleCall
from .passes.trace_stages import TraceStages
from .protocol import trace
from .protocol.errors import NotRecorded, SetupError
from .protocol.journal import Journal
from .protocol.keys import LOSS, CallId
from .requests import Experiments, attempt
from .setup import environment, switches
from .step import workload
from .step.failure import failure_of, leave_inputs_on_cpu
from .step.placed_model import PlacedModel
from .step.step import Stepper

_MOST_WARNINGS = 20


class Session:
    def __init__(self, journal: Journal, source: Source | None = None) -> None:
        """`source` is a live model, for a session in the caller's own process."""
        self._journal, self._source = journal, source
        self._setup: dict[str, Any] | None = None
        self._warnings: dict[str, None] = {}
        self._recordings: dict[str, Recording] = {}
        self._calls: dict[str, CallLog] = {}  # of this side's pass over each recording
        self._ahead: FreeRun | None = None
        self._experiments = Experiments(self._scope)

    def request(self, command: str, arguments: dict[str, Any]) -> Any:
        self._journal.begin(command.replace("_", " "))
        with self._switched():
            return getattr(self if hasattr(self, command) else self._experiments, command)(**arguments)

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as self._raised:
            warnings.simplefilter("default")
            try:
                with switches.applied(self._setup) if self._setup else contextlib.nullcontext():
                    yield
            finally:
                self.warnings()

    @property
    def is_broken(self) -> bool:
        """Whether this process can no longer use its device."""
        return self._setup is not None and devices.is_broken(self._placed.device)

    def warnings(self) -> list[str]:
        self._warnings.update({f"{w.category.__name__}: {str(w.message)[:500]}": None for w in self._raised})
        return list(self._warnings)[:_MOST_WARNINGS]

    def versions(self) -> dict[str, Any]:
        return environment.versions()

    def open(self, job: dict[str, Any], setup: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """Find the device and build the model."""
        with switches.applied(setup):
            before = switches.current_values()
            device = environment.resolve_device(setup)
            with noting_construction():
                source = self._source or load_source(model, job)
            overruled = switches.overruled(setup, before) if device.type != "cpu" else []
        self._placed = PlacedModel(source, setup, job, device, model["rename"])
        with switches.applied(setup) as notes:
            self._description = {
                "setup": setup,
                "environment": environment.describe(setup),
                "narrowed": switches.narrowed_by_switches(setup),
                "can_watch_ops": compat.CAN_WATCH_OPS,
                "notes": notes + overruled,
                "recipe": source.recipe,
                "modules": [name for name in self._placed.modules if name != LOSS],
                "state": [self._placed.shared_name(name) for name in workload.state_of(source.model)],
                "own_names": [*dict(source.model.named_modules()), *workload.state_of(source.model)],
            }
        self._setup, self._job = setup, job
        self._stepper = Stepper(self._placed, self._journal)
        self._capture = Capture(self._stepper)
        return self._description

    def prepare(self, folder: str, dtype: str, draws: str, leaves_cpu: bool, shared: list[str]) -> None:
        """`leaves_cpu` says whether any side does. `shared` names the candidate's state."""
        placed = self._placed
        names = {name: placed.shared_name(name) for name in workload.state_of(placed.model)}
        with Writer(os.path.join(folder, trace.WORKLOAD)) as writer:
            writer.note(draws=draws, trains_rnns=leaves_cpu and self._job["backward"])
            workload.prepare(placed.source, names, set(shared), self._job, dtype, writer)

    def load(self, folder: str) -> dict[str, Any]:
        try:
            self._loaded = self._placed.load(os.path.join(folder, trace.WORKLOAD))
        except (RuntimeError, TypeError) as error:
            raise SetupError(f"The model cannot be put on {self._placed.device}: {error}") from None
        return self._loaded

    def capture(self, folder: str, input_gradients: bool, facts: dict[str, Any]) -> None:
        """As the candidate: record the trace."""
        self._placed.input_gradients = input_gradients
        self._recordings.clear()
        self._stepper.followed = None
        facts = {**facts, **self._description, **self._loaded, "input_gradients": input_gradients}
        TraceStages(self._capture, folder, facts).run()
        closing = {"warnings": self.warnings(), "adaptations": self._placed.notes}
        trace.save_facts(folder, {**trace.load_facts(folder), **closing})
        memory.give_back(self._placed.device)

    def record(
        self, folder: str, units: list[str], input_gradients: bool, keeps_branches: bool
    ) -> dict[str, Any] | None:
        with self._placed.with_input_gradients(input_gradients):
            return failure_of(self._stepper, lambda: self._capture.record(folder, units, keeps_branches))

    def retrace(self, folder: str, units: list[str] | None, input_gradients: bool) -> None:
        """As a lost worker's replacement. With no `units`, the recording is one by layer."""
        with self._placed.with_input_gradients(input_gradients):
            self._capture.retrace(folder, self._placed.layer_units() if units is None else units)

    def varies_with(self, determinism: dict[str, Any]) -> bool | None:
        with switches.applied({**self._placed.setup, "determinism": determinism}), attempt():
            return self._capture.varies()
        return None

    def calls_with_other_ops(self, folder: str, determinism: dict[str, Any]) -> list[CallId]:
        with switches.applied({**self._placed.setup, "determinism": determinism}):
            return self._capture.calls_with_other_ops(folder)

    def replay(
        self,
        folder: str,
        input_gradients: bool,
        closeness: list[list[float]],
        bitwise: bool,
        keep_in: str | None = None,
    ) -> dict[str, Any]:
        """As the reference: compare each tensor of a recording, going on from the recorded values."""
        recording = self._recordings[folder] = Recording(folder)
        input_gradients = recording.facts.get("input_gradients", input_gradients)
        if self._source is None:  # the caller's own process is left as it is
            memory.suit_allocator_to(recording.size)
        # Some code cannot take wider values than it asked for, and has to be run as it is written.
        for widens in (True, False) if self._can_widen else (False,):
            self._follow(recording, input_gradients, widens)
            survey = ReplayRows(recording, closeness, self._job["keep"] if keep_in else (), bitwise)
            observer = self._stepper.observer(survey.replayer, self._placed.layer_units())
            self._custom_uses = targets.CustomUses(observer)
            with around_custom_functions(self._custom_uses):
                step = functools.partial(self._stepper.run_step, observer, handlers=[self._custom_uses.on_op])
                failure = failure_of(self._stepper, step)
            if failure is None:
                survey.add_unmatched_gradients(observer.calls)
                break
        if leave_inputs_on_cpu(self._stepper, failure):
            return self.replay(folder, input_gradients, closeness, bitwise, keep_in)
        self._calls[folder] = CallLog(observer.calls)
        if keep_in and self._job["keep"]:
            survey.save_kept(keep_in)
        made = {call.id for call in observer.calls}
        return {
            "rows": survey.rows,
            "failure": failure,
            "widened": widens,
            "calls": list(recording.calls.values()),
            "facts": recording.facts,
            "shared_nan": survey.non_finite.shared_nan(),
            "unread": {**recording.facts.get("unread", {}), **survey.replayer.unread},
            "only_recorded": [call for call in recording.calls if call not in made],
            "only_replayed": survey.replayer.unrecorded_calls,
        }

    def run_ahead(self, folder: str) -> bool:
        """As the reference: do the run for `drift` now, when only the candidate's forward pass is recorded.

        Returns whether that was all that it needed, so that its results stand.
        """
        self._follow(Recording(os.path.join(folder, trace.LAYERS)), True, self._can_widen)
        run = FreeRun(self._stepper, folder)
        self._ahead = run if run.found_all and not run.failure else None
        return self._ahead is not None

    def drift(self, folder: str) -> dict[str, Any]:
        """As the reference: run unanchored, and compare with the candidate's plain run."""
        run, self._ahead = self._ahead or FreeRun(self._stepper, folder), None
        return run.against_plain_run()

    def whole_noise(self, folder: str, input_gradients: bool, **request: Any) -> list[Any]:
        """As the reference: see `sample_whole_noise`."""
        self._follow(self._recordings[folder], input_gradients, self._stepper.widens)
        with attempt():
            return sample_whole_noise(self._stepper, self._recordings[folder], **request)
        return [None] * len(request["targets"])

    @property
    def _can_widen(self) -> bool:
        return self._placed.setup["dtype"] == "float64"

    def _follow(self, recording: Recording, input_gradients: bool, widens: bool) -> None:
        self._placed.input_gradients, self._ahead = input_gradients, None
        self._stepper.widens, self._stepper.followed = widens, recording

    def _scope(self, folder: str, call: Sequence[Any]) -> SingleCall:
        if folder not in self._recordings:
            self._recordings[folder] = Recording(folder)
        recording = self._recordings[folder]
        if folder in self._calls:
            return SingleCall(self._stepper, recording, self._calls[folder], CallId(*call))
        if folder not in self._capture.calls:
            raise NotRecorded(folder)
        calls = self._capture.calls[folder]
        return SingleCall(self._stepper, recording, calls, CallId(*call), recording.facts["units"])

    def check_derivatives(self, folder: str) -> list[dict[str, Any]]:
        exempt = self._job["derivatives_exempt"]
        rows = targets.check_custom_functions(self._stepper, self._custom_uses, exempt)
        if self._job["derivatives"] == "all":
            rows += targets.check_modules(
                self._stepper, self._calls[folder].calls, self._recordings[folder], exempt, rows
            )
        return rows
