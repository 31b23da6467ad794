"""What one rank does for the driver: record a step, run it plainly, and make the update."""

from __future__ import annotations

import os
from typing import Any, Callable

from ..base.recording import Recording, Writer
from ..base.tensors import on_cpu
from ..observe.results import Results
from ..passes.dropouts import dropouts_in
from ..passes.own_step import Follower
from ..passes.recorder import Recorder
from ..protocol import trace
from ..protocol.journal import Journal
from ..protocol.keys import ROOT
from ..protocol.messages import OptimizerChoice
from ..protocol.ranks import (
    WITH_DROPOUT,
    RankGoOn,
    RankReply,
    RankRuns,
    RecordRank,
    RunRank,
    Spread,
    folder_of_rank,
    plain_run,
)
from ..protocol.records import Failure
from ..step.failure import failure_of
from ..step.workload import state_key
from ..training.update_record import record_update
from .collectives import Collectives
from .model import RankModel
from .stepper import RankStepper
from .trainer import RankTrainer


class Rank:
    def __init__(self, placed: RankModel, journal: Journal) -> None:
        self.placed, self._journal = placed, journal
        self.optimizer: OptimizerChoice | None = None
        self._stepper = RankStepper(placed, journal, input_gradients=False)
        self._trainer: RankTrainer | None = None
        self._can_be_observed = False

    def spread(self, request: Spread) -> RankReply:
        def spread() -> None:
            self.placed.join_group(request.store)
            self.placed.spread(request)
            self._trainer = RankTrainer.on(self.placed, self.optimizer) if self.optimizer else None

        return RankReply(self._failure_of(spread, stage=None))

    def record(self, request: RecordRank) -> RankReply:
        return RankReply(self._failure_of(lambda: self._record(request), trace.LAYERS))

    def _record(self, request: RecordRank) -> None:
        placed = self.placed
        followed = Recording(self._folder(request.follows, trace.LAYERS)) if request.follows else None
        stepper = RankStepper(placed, self._journal, False, widens=followed is not None, followed=followed)
        with self._writer(request.folder, trace.LAYERS) as writer:
            recorder = Follower(followed, None, None, writer) if followed else Recorder(writer)
            observer = stepper.observer(recorder, ())
            collectives, overwritten = Collectives(observer), []
            results = stepper.run_step(
                observer, lambda: overwritten.extend(observer.gradients.overwritten_views()), [collectives]
            )
            for call in observer.calls:
                recorder.note_ops(call)
            _store(results, writer)
            writer.note(dtype=placed.dtype, device=placed.device.type, collectives=collectives.seen)
            if followed and self._trainer and placed.job.clip_grad_norm:
                with stepper.conditions(placed.model, None):  # FSDP asks for its norm in float32
                    writer.note(clipped_by=self._trainer.clipping_factor())
            writer.note(overwritten_views=overwritten, saw_ops=True, complete=True)
        self._can_be_observed = True

    def run(self, request: RunRank) -> RankRuns:
        """The number of runs is fixed, whatever they show, or the ranks would fall out of step."""
        job, reply = self.placed.job, RankRuns(notes=self.placed.notes)

        def run_plainly() -> None:
            results = self._stepper.run_step(None)
            with self._writer(request.folder, plain_run(len(reply.runs))) as writer:
                _store(results, writer)
            reply.loss = None if results.loss is None else float(on_cpu(results.loss))

        if self.placed.has_dropout and self._can_be_observed:
            reply.failure = self._failure_of(lambda: self._run_with_dropout(request.folder), trace.PLAIN)
        for number in range(1, job.repeats + 1):
            reply.failure = reply.failure or self._failure_of(run_plainly, trace.PLAIN)
            reply.runs.append(f"repeat {number} of {job.repeats}" if number > 1 else "the unobserved run")
        if not reply.failure and (self._trainer or job.steps > 1):
            reply.failure = self._failure_of(lambda: self._update(request.folder), trace.UPDATE)
        return reply

    def _run_with_dropout(self, folder: str) -> None:
        """No reference can follow this run, but the ranks' copies must stay equal in it."""
        dropouts = dropouts_in(self._stepper)
        with self.placed.dropout_on():
            results = self._stepper.run_step(None)
        with self._writer(folder, WITH_DROPOUT) as writer:
            _store(results, writer)
            writer.note(dropouts=dropouts)

    def _update(self, folder: str) -> None:
        self._journal.write(phase="update")
        with self._writer(folder, trace.UPDATE) as writer:
            if self._trainer:
                record_update(self._trainer, writer, self.placed.device)
            for name, tensor in self.placed.state().items():
                if state_key(name) not in writer:
                    writer.add(state_key(name), tensor, is_parameter=name in self.placed.weights)

    def go_on(self, request: RankGoOn) -> None:
        other = request.takes_state_from
        state = Recording(self._folder(other, trace.UPDATE)) if other else None
        self.placed.go_on(Recording(os.path.join(request.trace, trace.WORKLOAD)), state)

    def _failure_of(self, action: Callable[[], Any], stage: str | None) -> Failure | None:
        self._journal.write(stage=stage, call=[ROOT, 0], op=None)  # from here on, the timeout counts
        return failure_of(self._stepper, action)

    def _folder(self, folder: str, recording: str) -> str:
        return folder_of_rank(folder, self.placed.rank, recording)

    def _writer(self, folder: str, recording: str) -> Writer:
        writer = Writer(
            self._folder(folder, recording), self.placed.job.max_trace_gb / self.placed.setup.ranks
        )
        writer.note(**vars(self.placed.header))
        return writer


def _store(results: Results, writer: Writer) -> None:
    for key, tensor in results.tensors.items():
        writer.add(key, tensor)
    lacks_gradient = results.could_have_gradients and results.loss is None
    writer.note(has_results=True, unread=results.unread, lacks_gradient=lacks_gradient)
