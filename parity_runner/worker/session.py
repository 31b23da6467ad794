"""One side of a job: its model, and what it remembers of its passes so as not to make them again."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from dataclasses import replace
from typing import Callable, Iterator, NamedTuple

from .base import compat, devices, memory
from .base.frames import noting_construction
from .base.recording import Recording
from .derivatives.targets import CustomUses, Use
from .experiments.trials import RecordedErrors
from .models import Source, load_source
from .models.functions import argument_names
from .observe.calls import CallLog
from .observe.custom_functions import around_custom_functions
from .passes.capture import CallLogs, retrace
from .passes.end_to_end import FreeRun
from .passes.interference import leave_alone_as_reference
from .passes.replay_rows import ReplayRows
from .passes.replayer import Replayer
from .passes.single_call import SingleCall
from .passes.unused_layers import UnusedLayers
from .protocol import trace
from .protocol.errors import SetupError
from .protocol.footprint import can_page
from .protocol.journal import Journal
from .protocol.keys import LOSS, ROOT, CallId
from .protocol.messages import Load, Open, OwnAutocast, Recorded, Replayed, ReplayStep, Reply
from .protocol.records import Description, Loaded
from .ranks.model import RankModel, on_rank
from .ranks.rank import Rank
from .setup import environment, switches
from .step import workload
from .step.failure import failure_of, leave_inputs_on_cpu
from .step.placed_model import PlacedModel
from .step.step import Stepper
from .step.weighing import announcing_large_model, size_of
from .training.trainer import Trainer

_MOST_WARNINGS = 20


class FinishedReplay(NamedTuple):
    stepper: Stepper  # set up as the replay finally ran, with or without widening
    recording: Recording
    calls: CallLog
    custom_uses: list[Use]


class Session:
    def __init__(self, journal: Journal, source: Source | None = None) -> None:
        """`source` is a live model, for a session in the caller's own process."""
        self.journal, self._source = journal, source
        self._is_open = False
        self._warnings: dict[str, None] = {}
        self.trainer: Trainer | None = None
        self.rank: Rank | None = None  # if this is one of several processes of its side
        self.forget_passes()

    def forget_passes(self) -> None:
        # These are caches. Whatever they lack is computed again.
        self.call_logs: CallLogs = {}
        self.own_recordings: dict[str, Recording] = {}
        self.free_run: FreeRun | None = None
        self.recorded_errors = RecordedErrors()
        self._replays: dict[Recorded, FinishedReplay] = {}

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        """Around each request: torch's switches are set, and warnings are gathered."""
        with warnings.catch_warnings(record=True) as self._raised:
            warnings.simplefilter("default")
            try:
                with switches.applied(self.placed.setup) if self._is_open else contextlib.nullcontext():
                    yield
            finally:
                self.warnings()

    def with_weights_at_hand(self, work: Callable[[], Reply]) -> Reply:
        """Do the work, and repeat it if code read a paged weight while that was not in memory."""
        if not (self._is_open and self.placed.pager.is_in_use):
            return work()
        while True:
            with self.placed.pager.active():
                reply = work()
            if not self.placed.pager.keep_bypassed():
                return reply
            self.forget_passes()

    def warnings(self) -> list[str]:
        self._warnings.update({f"{w.category.__name__}: {str(w.message)[:500]}": None for w in self._raised})
        return list(self._warnings)[:_MOST_WARNINGS]

    @property
    def has_large_model(self) -> bool:
        return self._is_open and self.description.size.paged > 0

    @property
    def is_broken(self) -> bool:
        """Whether this process can no longer use its device."""
        return self._is_open and devices.of(self.placed.device).is_broken

    def open(self, request: Open) -> Description:
        setup = request.setup if request.setup.ranks == 1 else on_rank(request.setup, request.rank)
        with switches.applied(setup) as notes:  # before we use the device ourselves
            before = switches.current_values()
            device = environment.resolve_device(setup)
            source = self._source or self._build(request)
            overruled = switches.overruled(setup, before) if device.type != "cpu" else []
        if setup.ranks > 1:
            self.rank = Rank(RankModel(source, setup, request.job, device, request.rank), self.journal)
        self.placed = self.rank.placed if self.rank else PlacedModel(source, setup, request.job, device)
        state = workload.state_of(source.model)
        with switches.applied(setup):
            self.description = Description(
                setup,
                environment.describe(setup),
                switches.narrowed_by_switches(setup),
                compat.CAN_WATCH_OPS,
                notes + overruled,
                source.recipe,
                modules=[name for name in self.placed.modules if name != LOSS],
                state=list(state),
                trained=[name for name, tensor in state.items() if tensor.requires_grad],
                built_dtypes=self.placed.built_dtypes,
                self_compiled=[name for name, m in self.placed.modules.items() if compat.compiled_entries(m)],
                size=size_of(source.model),
                argument_names=argument_names(source.model),
                has_parallelize=source.parallelize is not None,
                lacks_loss=source.loss is None,
            )
        self._is_open = True
        return self.description

    def _build(self, request: Open) -> Source:
        with noting_construction(), compat.inference_mode_as_no_grad(), announcing_large_model(self.journal):
            return load_source(request.model, request.job)

    def load(self, request: Load) -> Loaded:
        placed = self.placed
        may_page = request.is_reference and can_page(placed.setup, placed.job)
        placed.take_names(request.partners)
        try:
            self.loaded = placed.load(os.path.join(request.trace, trace.WORKLOAD), may_page)
        except (RuntimeError, TypeError) as error:
            raise SetupError(f"The model cannot be put on {placed.device}: {error}") from None
        if self.rank:  # which builds it once the model is spread
            self.rank.optimizer = request.optimizer
        elif request.optimizer:
            self.journal.begin("building the optimizer")
            self.trainer = Trainer.of(placed, request.optimizer)
        return self.loaded

    def stepper(self, input_gradients: bool = True) -> Stepper:
        return Stepper(self.placed, self.journal, input_gradients)

    def following(self, recorded: Recorded) -> Stepper:
        """A stepper to act as that recording's reference. In float64 it widens the model's own casts."""
        widens = self.placed.setup.dtype == "float64"
        return replace(
            self.stepper(recorded.input_gradients), widens=widens, followed=Recording(recorded.folder)
        )

    def as_replayed(self, recorded: Recorded) -> Stepper:
        """As `following`, but it does not widen if a replay has shown that the model cannot take that."""
        return self._replays[recorded].stepper if recorded in self._replays else self.following(recorded)

    def own_call(self, recorded: Recorded, call: CallId) -> SingleCall:
        """On the candidate: set up one call of its own recording, to be run again alone."""
        folder, stepper = recorded.folder, self.stepper(recorded.input_gradients)
        if folder not in self.own_recordings:
            self.own_recordings[folder] = Recording(folder)
        recording = self.own_recordings[folder]
        stepper = replace(
            stepper, goes_on=bool(recording.header.failed_ops), with_constants=recording.header.with_constants
        )
        self.placed.unwatched = self.placed.unwatched.union(recording.header.unwatched)
        if folder not in self.call_logs:
            self.call_logs[folder] = retrace(stepper, recording.header.units)
        calls = self.call_logs[folder]
        return SingleCall(stepper, recording, calls, calls.repeatable(call), recording.header.units)

    def replayed_call(self, recorded: Recorded, call: CallId) -> SingleCall:
        """On the reference: set up one call of another side's recording, to be run again alone."""
        replay = self.finished_replay(recorded)
        call = CallId(ROOT, 0) if replay.recording.header.is_by_value else call
        return SingleCall(replay.stepper, replay.recording, replay.calls, replay.calls.repeatable(call))

    def finished_replay(self, recorded: Recorded) -> FinishedReplay:
        if recorded not in self._replays:
            self.replay(ReplayStep(recorded))
        return self._replays[recorded]

    def replay(self, request: ReplayStep) -> Replayed:
        """On the reference: compare each tensor of a recording, and go on from the recorded values."""
        recording, self.free_run = Recording(request.recording.folder), None
        if self._source is None:  # the caller's own process is left as it is
            memory.suit_allocator_to(recording.size)
        keep = self.placed.job.keep if request.keep_in else ()
        for stepper in self.stepper(request.recording.input_gradients).ways_to_follow(recording):
            rows = ReplayRows(recording, request.closeness, keep, request.bitwise)
            replayer = Replayer(recording, rows.see, checks_draws=True)
            observer = stepper.observer(replayer, self.placed.layer_units())
            custom, unused = CustomUses(observer), UnusedLayers(self.placed, recording)
            with around_custom_functions(custom):
                step = functools.partial(
                    stepper.run_step, observer, handlers=[custom.on_op, *unused.handlers]
                )
                failure = failure_of(stepper, step)
            if failure is None:
                watched = self.placed.parameters_in(self.placed.model)
                rows.add_unmatched_gradients(observer.calls, watched, replayer.visited)
                break
        if leave_inputs_on_cpu(stepper, failure) or (failure and leave_alone_as_reference(stepper)):
            return self.replay(request)
        uses = list(custom.uses.values())
        self._replays[request.recording] = FinishedReplay(stepper, recording, CallLog(observer.calls), uses)
        if request.keep_in and keep:
            rows.save_kept(request.keep_in)
        made = {call.id for call in observer.calls}
        autocast = [OwnAutocast(call.id, call.used_autocast) for call in observer.calls if call.used_autocast]
        return Replayed(
            recording.header,
            list(recording.calls.values()),
            rows.rows,
            failure,
            widened=stepper.widens,
            shared_nan=rows.non_finite.shared_nan(),
            unread={**recording.header.unread, **replayer.unread},
            only_recorded=[call for call in recording.calls if call not in made],
            only_replayed=replayer.unrecorded_calls,
            own_autocast=[] if self.placed.setup.autocast else autocast,
            in_float32=sorted(self.placed.ops_in_float32),
            recorded_gradients=[
                key.name for key in recording.entries if key.is_result and key.role == "param_grad"
            ],
            has_gradient=replayer.has_gradient,
            unwatched=sorted(observer.unwatched),
            unshared_choices=list(replayer.unshared_choices),
            has_rounded_buffers=bool(self.placed.unrounded_buffers),
            changed_statistics=self.placed.changed_statistics(),
            unused=[] if failure else unused.found(observer),
        )
