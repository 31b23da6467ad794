"""The answer to each request in `protocol/messages.py`."""

from __future__ import annotations

import functools
import os
import runpy
from dataclasses import replace
from typing import Any, Callable, TypeVar

import torch

from .base import memory
from .base.recording import Recording, Writer
from .diagnosis import blame, isolate
from .engines import run_port
from .experiments import registry, trials
from .generation.decoding import Decoder, DecodingRuns, decode_widened
from .generation.slips import survey_widened
from .generation.stitch import stitch
from .models import from_file, from_op, load_source
from .pairing.by_value import pair_by_value
from .pairing.containers import find_outputs
from .pairing.weights import store_weights
from .passes import capture, endless, own_step
from .passes.aligned import Alignment
from .passes.batch_search.search import find_batch
from .passes.end_to_end import FreeRun
from .passes.ledger import results_apart
from .passes.recorder import Recorder
from .passes.trace_stages import TraceStages
from .probes import ANSWERS
from .protocol import generation, ports, ranks, trace
from .protocol import messages as m
from .protocol.batch_layout import BatchLayout
from .protocol.formats import narrowest
from .protocol.keys import ROOT, CallId
from .protocol.measurements import Figures, TensorRow
from .protocol.patterns import Pattern
from .protocol.probes import RunProbe
from .protocol.records import BuiltWeights, Description, Loaded, Runs, Size, TraceSummary
from .ranks.assemble import assemble
from .session import Session
from .setup import environment
from .step import weighing, workload
from .step.batches import by_position, save_batch
from .step.built_weights import describe_weights
from .step.failure import attempt, failure_of
from .step.layouts import ranks_of_inputs
from .step.output_views import OutputViews
from .training import carry_over
from .training.free_training import train_freely
from .training.update_replay import UpdateReplay

Reply = TypeVar("Reply")
_HANDLERS: dict[type, Callable[[Session, Any], Any]] = {}


def answer(session: Session, request: m.Request[Reply]) -> Reply:
    session.journal.begin(request.activity)
    held = memory.held_bytes()
    with session.switched():
        reply = session.with_weights_at_hand(functools.partial(_HANDLERS[type(request)], session, request))
    # The other side works next. It should not need its own peak on top of ours.
    if session.has_large_model:
        memory.give_back(session.placed.device)
    elif memory.held_bytes() - held > memory.LARGE_GROWTH_BYTES:
        memory.give_back(torch.device("cpu"))
    return reply


def _answers(kind: type[m.Request[Reply]]) -> Callable[[Callable[[Session, Any], Reply]], None]:
    """mypy holds the handler to the request's type of reply."""
    return lambda handler: _HANDLERS.update({kind: handler})


@_answers(RunProbe)
def _run_probe(session: Session, request: RunProbe[Any]) -> Any:
    return ANSWERS[request.activity](session, request)


@_answers(m.ListVersions)
def _list_versions(session: Session, request: m.ListVersions) -> dict[str, Any]:
    return environment.versions()


@_answers(m.ListOps)
def _list_ops(session: Session, request: m.ListOps) -> list[str]:
    return sorted(from_op.checkable_ops())


@_answers(m.TakesBatchSize)
def _takes_batch_size(session: Session, request: m.TakesBatchSize) -> bool:
    environment.import_all(request.imports)
    return from_file.takes_batch_size(request.path)


@_answers(m.ListWarnings)
def _list_warnings(session: Session, request: m.ListWarnings) -> list[str]:
    return session.warnings()


@_answers(m.RunScript)
def _run_script(session: Session, request: m.RunScript) -> m.ScriptEnd:
    if request.may_hang:  # from here on, the timeout counts
        session.journal.write(call=CallId(ROOT, 0))
    try:
        runpy.run_path(request.path, run_name="__main__")
    except SystemExit as end:
        return m.ScriptEnd(bool(end.code))
    except Exception as error:
        return m.ScriptEnd(True, type(error).__name__)
    return m.ScriptEnd(False)


@_answers(m.Open)
def _open(session: Session, request: m.Open) -> Description:
    return session.open(request)


@_answers(m.Rehearse)
def _rehearse(session: Session, request: m.Rehearse) -> Size | None:
    session.journal.write(call=CallId(ROOT, 0))  # from here on, the timeout counts
    environment.import_all(request.imports)
    return weighing.rehearse(request.model, request.job)


@_answers(m.DescribeWeights)
def _describe_weights(session: Session, request: m.DescribeWeights) -> BuiltWeights:
    session.description.weights = describe_weights(session.placed.source, request)
    return session.description.weights


@_answers(m.ListInputs)
def _list_inputs(session: Session, request: m.ListInputs) -> dict[str, int]:
    environment.import_all(request.job.imports)
    batch = load_source(request.job.model, request.job).make_batch(1)
    return ranks_of_inputs(batch.args, batch.kwargs)


@_answers(m.Prepare)
def _prepare(session: Session, request: m.Prepare) -> bool:
    placed = session.placed
    if request.keywords is not None:
        placed.source = replace(placed.source, make_batch=by_position(placed.source, request.keywords))
    with Writer(os.path.join(request.trace, trace.WORKLOAD)) as writer:
        writer.note(draws=request.draws, trains_rnns=request.leaves_cpu and placed.job.backward)
        batch = workload.prepare(placed.source, placed.job, request, writer)
    return weighing.is_large_batch((batch.args, batch.kwargs))


@_answers(m.Load)
def _load(session: Session, request: m.Load) -> Loaded:
    return session.load(request)


@_answers(m.FindBatch)
def _find_batch(session: Session, request: m.FindBatch) -> BatchLayout:
    return find_batch(session.stepper(), request.parts, session.loaded.batch_size, request.key)


@_answers(m.TakeBatchLayout)
def _take_batch_layout(session: Session, request: m.TakeBatchLayout) -> None:
    session.placed.batch_layout = session.loaded.batch_layout = request.layout
    if request.layout.problem:
        session.placed.micro_batches = 1


@_answers(m.RecordTrace)
def _record_trace(session: Session, request: m.RecordTrace) -> None:
    session.own_recordings.clear()
    summary = TraceSummary(request.origin, session.description, session.loaded, Runs(request.input_gradients))
    finish = functools.partial(carry_over.finish_step, session.placed, session.trainer, request.trace)
    trains = request.is_candidate and (session.trainer or session.placed.job.steps > 1)
    stepper = session.stepper(request.input_gradients)
    TraceStages(stepper, request.trace, summary, session.call_logs, finish if trains else None).run()
    summary.runs.warnings, summary.runs.adaptations = session.warnings(), session.placed.notes
    summary.runs.unconverted = list(session.placed.programs.unconverted)
    trace.save_summary(request.trace, summary)
    session.placed.drop_gradients(session.placed.model)
    memory.give_back(session.placed.device)


@_answers(m.RecordStep)
def _record_step(session: Session, request: m.RecordStep) -> m.RecordedStep:
    folder = request.into.folder
    session.own_recordings.pop(folder, None)
    if request.follows:
        stepper = session.as_replayed(request.follows)
        failure = own_step.record_following(stepper, folder, request.keeps_subjects)
    else:
        stepper = session.stepper(request.into.input_gradients)
        stepper = replace(stepper, with_constants=request.with_constants)
        recorder = functools.partial(Recorder, keeps_branches=request.keeps_branches)
        failure = failure_of(
            stepper, lambda: capture.record(stepper, folder, request.units, session.call_logs, recorder)
        )
    casts = [call.narrowest.dtype for call in Recording(folder).calls.values() if call.narrowest]
    return m.RecordedStep(failure, narrowest("float64", *casts))


@_answers(m.RecordTrial)
def _record_trial(session: Session, request: m.RecordTrial) -> bool:
    with attempt():
        trials.record_trial(session.own_call(request.recording, request.call), request.trial)
        return True
    return False


@_answers(m.BlameOp)
def _blame_op(session: Session, request: m.BlameOp) -> m.Blame:
    with attempt():
        return blame.blame_op(session.own_call(request.recording, request.call), request)
    return m.Blame(m.OpAtFault())


@_answers(m.ReplayStep)
def _replay_step(session: Session, request: m.ReplayStep) -> m.Replayed:
    return session.replay(request)


@_answers(m.PairUp)
def _pair_up(session: Session, request: m.PairUp) -> m.Pairing:
    pairing = own_step.pair_up(session.following(request.recording), request)
    if request.weights and not pairing.failure:
        store_weights(session.placed, request.weights)
    return pairing


@_answers(ports.PairByValue)
def _pair_by_value(session: Session, request: ports.PairByValue) -> ports.PairedByValue:
    return pair_by_value(session.following(request.follows), request)


@_answers(ports.FindOutputs)
def _find_outputs(session: Session, request: ports.FindOutputs) -> list[ports.PairRow]:
    return find_outputs(session.as_replayed(request.recording), request)


@_answers(ports.TakeOutputs)
def _take_outputs(session: Session, request: ports.TakeOutputs) -> None:
    session.placed.output_views = OutputViews(Recording(request.folder))
    session.forget_passes()


@_answers(ports.RunPort)
def _run_port(session: Session, request: ports.RunPort) -> ports.PortRun:
    return run_port(request, session.journal)


@_answers(ports.SaveBatch)
def _save_batch(session: Session, request: ports.SaveBatch) -> list[str]:
    job = request.job
    environment.import_all(job.reference.imports)
    return save_batch(load_source(job.reference.model or job.model, job), job, request.path)


@_answers(ranks.Spread)
def _spread(session: Session, request: ranks.Spread) -> ranks.RankReply:
    assert session.rank
    return session.rank.spread(request)


@_answers(ranks.RecordRank)
def _record_rank(session: Session, request: ranks.RecordRank) -> ranks.RankReply:
    assert session.rank
    return session.rank.record(request)


@_answers(ranks.RunRank)
def _run_rank(session: Session, request: ranks.RunRank) -> ranks.RankRuns:
    assert session.rank
    return replace(session.rank.run(request), warnings=session.warnings())


@_answers(ranks.RankGoOn)
def _rank_go_on(session: Session, request: ranks.RankGoOn) -> None:
    assert session.rank
    session.rank.go_on(request)


@_answers(ranks.Assemble)
def _assemble(session: Session, request: ranks.Assemble) -> ranks.Assembled:
    return assemble(session.stepper(input_gradients=False), request)


@_answers(generation.Decode)
def _decode(session: Session, request: generation.Decode) -> Runs:
    runs = DecodingRuns(Decoder(session.placed, session.journal), request.trace).run()
    return replace(runs, warnings=session.warnings(), adaptations=session.placed.notes)


@_answers(generation.DecodeWidened)
def _decode_widened(session: Session, request: generation.DecodeWidened) -> bool:
    return decode_widened(Decoder(session.placed, session.journal), request.trace)


@_answers(generation.SurveyWidened)
def _survey_widened(session: Session, request: generation.SurveyWidened) -> generation.InFloat64 | None:
    return survey_widened(session.stepper(), request)


@_answers(generation.Stitch)
def _stitch(session: Session, request: generation.Stitch) -> generation.Stitched:
    return stitch(session.stepper(), request)


@_answers(m.Align)
def _align(session: Session, request: m.Align) -> None:
    folders = request.paired.recording.folder, request.paired.theirs, request.paired.own
    candidate, theirs, ours = map(Recording, folders)
    Alignment(candidate, theirs, ours, request.counterparts).write(request.folder, request.opaque)


@_answers(m.CompareResults)
def _compare_results(session: Session, request: m.CompareResults) -> list[TensorRow]:
    return results_apart(Recording(request.judged.folder), Recording(request.other.folder))


@_answers(m.CountMoves)
def _count_moves(session: Session, request: m.CountMoves) -> int | None:
    session.free_run = None
    return endless.moves_needed(session.stepper(), request.at_most)


@_answers(m.RunAhead)
def _run_ahead(session: Session, request: m.RunAhead) -> bool:
    if session.placed.pager.is_in_use:  # a paged model drops gradients, with none yet to compare
        return False
    run = FreeRun(session.stepper(), request.setting)
    session.free_run = run if run.found_all and not run.failure else None
    return session.free_run is not None


@_answers(m.CompareEndToEnd)
def _compare_end_to_end(session: Session, request: m.CompareEndToEnd) -> m.Differences:
    run, session.free_run = session.free_run, None
    if run is None or run.setting != request.setting:
        run = FreeRun(session.stepper(), request.setting)
    return run.against_plain_run()


@_answers(m.RunExperiment)
def _run_experiment(session: Session, request: m.RunExperiment) -> list[Figures | None]:
    experiment = registry.find(request.name, request.unanchored)
    found: list[Figures | None] = [None] * len(request.targets)
    with attempt():
        whole = session.replayed_call(request.recording, request.call)
        lean = replace(whole, wanted=request.keys)
        if experiment and lean.only_role:
            with attempt():  # a layer may fail without the gradients that are left out
                found = list(experiment(lean, request))
        if experiment and None in found:
            found = list(experiment(whole, request))
    return found


@_answers(m.RehearseTrial)
def _rehearse_trial(session: Session, request: m.RehearseTrial) -> bool:
    with attempt():
        trials.record_trial(session.replayed_call(request.recording, request.call), request.trial)
        return True
    return False


@_answers(m.ReplayTrial)
def _replay_trial(session: Session, request: m.ReplayTrial) -> list[Figures | None]:
    with attempt():
        scope = session.replayed_call(request.recording, request.call)
        return trials.replay_trial(scope, request, session.recorded_errors)
    return [None] * len(request.keys)


@_answers(m.DescribePattern)
def _describe_pattern(session: Session, request: m.DescribePattern) -> Pattern | None:
    with attempt():
        return isolate.pattern_of(session.replayed_call(request.recording, request.call), request)
    return None


@_answers(m.SaveCall)
def _save_call(session: Session, request: m.SaveCall) -> m.CallScript | None:
    with attempt():
        return isolate.save_call(session.replayed_call(request.recording, request.call), request)
    return None


@_answers(m.ReplayUpdate)
def _replay_update(session: Session, request: m.ReplayUpdate) -> m.UpdateReplayed:
    assert session.trainer
    replay = UpdateReplay(session.trainer, request)
    session.journal.write(call=[ROOT, 0], phase="update")
    replay.reply.failure = failure_of(session.stepper(), replay.run)
    session.placed.restore_parameters()
    return replay.reply


@_answers(m.GoOn)
def _go_on(session: Session, request: m.GoOn) -> None:
    if request.follows:
        stepper = session.stepper(request.follows.input_gradients)
        carry_over.follow_step(session.following(request.follows) if request.is_anchored else stepper)
    if request.prepares_from:
        carry_over.prepare_next(session.placed, request.prepares_from, request.trace)
    session.forget_passes()
    carry_over.go_on(session.placed, request.trace, is_candidate=not request.follows)


@_answers(m.TrainFreely)
def _train_freely(session: Session, request: m.TrainFreely) -> m.Trained:
    assert session.trainer
    return train_freely(session.stepper(), session.trainer, request)
