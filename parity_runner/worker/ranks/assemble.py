"""From the ranks' recordings of a step to a trace like that of one device.

The ranks in float64 show whether all together compute what one device does, and give each tensor's layout
beyond doubt. The candidate's tensors are then put together by those layouts, for the judge.
"""

from __future__ import annotations

import functools
import math
import os
import statistics
from typing import Iterator, Mapping, Sequence

from ..base.recording import Recording, Writer
from ..base.tensors import digest
from ..passes.dropouts import dropouts_in
from ..passes.ledger import row_of_stray
from ..passes.pair import Pair
from ..protocol import thresholds, trace
from ..protocol.formats import FORMATS
from ..protocol.keys import ANY_NAME, ROOT, STEP, CallId, Key, module_of
from ..protocol.measurements import Dropout, TensorRow
from ..protocol.ranks import (
    WITH_DROPOUT,
    Assemble,
    Assembled,
    Clipping,
    Parting,
    Placed,
    RankDropouts,
    RanksAtFault,
    folder_of_rank,
    plain_run,
)
from ..protocol.records import Distinct
from ..step.failure import failure_of
from ..step.step import Stepper
from ..training.clipping import factor_for
from .boxes import from_json, in_words
from .recordings import RankRecordings
from .results import RankResults
from .rows import Row
from .survey import Survey, calls_of
from .updates import write_update

_END_TO_END = ("output", "loss", "param_grad")  # roles


def assemble(stepper: Stepper, request: Assemble) -> Assembled:
    placed, layers = stepper.placed, os.path.join(request.trace, trace.LAYERS)
    read = functools.partial(RankRecordings, ranks=placed.job.ranks)
    ranks = read(request.folder, name=trace.LAYERS)
    kinds = {name: type(module).__name__ for name, module in placed.modules.items()}
    calls = calls_of(ranks, kinds, os.path.join(request.folder, "calls"))
    survey_of = functools.partial(Survey, stepper, calls=calls, excused=request.excused)
    tolerance = thresholds.SAME_IN_PIECES[ranks.narrowest]

    widened = read(request.widened, name=trace.LAYERS) if request.widened else ranks
    is_wider = (
        widened.narrowest == "float64" or FORMATS[widened.narrowest].unit < FORMATS[ranks.narrowest].unit
    )
    wide = _of_formulas(survey_of, widened) if is_wider and request.asks_formulas else None
    partings = wide.partings if wide else []
    own: Survey | None = None
    error = (partings[0].error or 1) if partings else 0
    if wide is None or error > thresholds.SEEN_ON_RANKS * FORMATS[ranks.narrowest].unit:
        own = survey_of(ranks, tolerance=tolerance, into=layers)
        # Our widening is at fault if the candidate, which could not hide such an error, does not have it.
        wide = None if wide and own.lacks(partings[0]) else wide
    if wide:
        trusted = {row.key: row for row in wide.rows if row.is_near}
        own = survey_of(ranks, tolerance=tolerance, trusted=trusted, into=layers)
    assert own
    if own.failure:
        return Assembled(own.failure)
    decisive = wide or own
    reply = _reply_of(decisive, own, partings if wide else own.partings)
    reply.in_float64 = wide is not None
    if wide and placed.job.clip_grad_norm:
        true = factor_for(wide.gradient_norm, placed.job.clip_grad_norm)
        reply.clipping = Clipping(true, [header.clipped_by for header in widened.headers])
    runs = [read(request.folder, name=plain_run(number), like=ranks) for number in range(len(request.runs))]
    _add_plain_runs(reply, runs, request, own)
    if os.path.isdir(folder_of_rank(request.folder, 0, WITH_DROPOUT)):
        _add_dropout(reply, read(request.folder, name=WITH_DROPOUT, like=ranks), stepper, tolerance)
    if request.has_update:
        workload = Recording(os.path.join(request.trace, trace.WORKLOAD))
        update = read(request.folder, name=trace.UPDATE, like=ranks)
        reply.parted_updates = write_update(
            update, workload, decisive.other_buffers, os.path.join(request.trace, trace.UPDATE)
        )
    return reply


def _of_formulas(survey_of: functools.partial[Survey], widened: RankRecordings) -> Survey | None:
    """Try exact agreement first. A difference that a float32 constant explains is then let through."""
    loosest = thresholds.SAME_IN_PIECES[widened.narrowest]
    for tolerance in (thresholds.EXACT_IN_PIECES, loosest) if widened.narrowest == "float64" else (loosest,):
        survey = survey_of(widened, tolerance=tolerance)
        if survey.failure:
            return None
        if not any(parting.error and parting.error <= loosest for parting in survey.partings[:1]):
            break
    return survey


def _reply_of(decisive: Survey, own: Survey, partings: list[Parting]) -> Assembled:
    results = [row for row in decisive.rows if row.key.is_result]
    layouts = [row.layout for row in decisive.rows if row.layout and row.is_near]
    headers = own.ranks.headers
    unplaced = [name for header in headers for name in header.unplaced]
    return Assembled(
        formula_distance=max((row.distance for row in results), default=0.0),
        gradient_factor=statistics.median(own.factors) if own.factors else None,
        partings=partings,
        worst_ranks=[RanksAtFault(key, row.worst_ranks) for row in own.rows for key in own.keys_of(row)],
        placed=[
            *_placed_weights(decisive, own),
            *_placed_tensors(decisive.rows, {row.key: row for row in own.rows}),
        ],
        unplaced=list(dict.fromkeys([*decisive.results.unplaced, *unplaced])),
        other_buffers=list(decisive.other_buffers),
        idle_copies=decisive.results.idle_copies,
        has_draws=decisive.matcher.has_draws,
        is_divided=not all(layout.is_whole for layout in layouts)
        or any(h.parts != headers[0].parts or len(h.holdings) != len(own.ranks.held) for h in headers),
    )


def _placed_weights(decisive: Survey, survey: Survey) -> Iterator[Placed]:
    rows = {
        row.key.name: row
        for row in (*decisive.rows, *survey.rows)
        if row.key.is_result and row.key.role == "param_grad"
    }
    for name, held in survey.ranks.held.items():
        for rank, each in held:
            view = in_words(from_json(each.box), each.shape) + ", transposed" * each.is_transposed
            distance = rows[name].by_rank.get(rank) if name in rows else None
            yield Placed("weight", Key(ROOT, 0, "state", name), rank, each.local, view, distance)


def _placed_tensors(rows: Sequence[Row], own: Mapping[Key, Row]) -> Iterator[Placed]:
    """The candidate's layout and distance, where it has the tensor."""
    for row in sorted(rows, key=lambda each: each.position):
        if row.key.role in ("param_grad", "buffer", "decision", "picks", "loss"):
            continue
        kind = "output" if row.key.is_result else "gradient" if row.key.phase == "backward" else "tensor"
        shown = own.get(row.key, row)
        if shown.layout is None or not row.is_near:
            yield Placed(kind, row.key, None)
            continue
        for rank, distance in sorted(shown.by_rank.items()):
            yield Placed(kind, row.key, rank, None, shown.layout.in_words(rank), distance)


def _add_dropout(reply: Assembled, run: RankRecordings, stepper: Stepper, tolerance: float) -> None:
    ours: list[Dropout] = []
    reply.failure = failure_of(stepper, lambda: ours.extend(dropouts_in(stepper)))
    for rank, header in enumerate(run.headers):
        # A pipeline's stage lacks the other stages' layers, and a rewritten module lacks its children.
        called = {module for module, calls in run.calls.items() if any(each == rank for each, _ in calls)}
        reply.dropouts.append(
            RankDropouts(
                header.dropouts or [],
                [
                    d
                    for d in ours
                    if d.module in called or (d.module not in run.calls and module_of(d.module) in called)
                ],
            )
        )
    for name, held in run.held.items():
        gradient = Key(STEP, 0, "param_grad", ANY_NAME)
        ranks = run.unequal_copies(held, gradient, tolerance)
        reply.parted_by_dropout += [RanksAtFault(gradient.filled_with(name), ranks)] if ranks else []


def _add_plain_runs(reply: Assembled, runs: Sequence[RankRecordings], request: Assemble, own: Survey) -> None:
    """Hold the unobserved runs against the recorded one, and store the first for the end-to-end figures."""
    recorded = Recording(os.path.join(request.trace, trace.LAYERS))
    judged = {key: recorded[key] for key in recorded.entries if key.is_result}
    strays: dict[Key, tuple[float, TensorRow]] = {}
    values: dict[Key, set[str]] = {key: set() for key in judged}
    with Writer(os.path.join(request.trace, trace.PLAIN)) as writer:
        for key in (key for key in own.left_out if key.role in _END_TO_END):
            writer.add(key._replace(module=ROOT), own.left_out[key])
        for number, (name, run) in enumerate(zip(request.runs, runs)):
            for key, _, fit, _ in RankResults(run, own.tolerance).against(judged):
                whole, distance = (fit.whole, fit.distance) if fit else (None, math.inf)
                values[key].add("" if whole is None else digest(whole))
                if whole is not None and not number and key.role in _END_TO_END:
                    writer.add(key._replace(module=ROOT), whole)
                if distance > strays.get(key, (0.0,))[0]:
                    owner = CallId(*recorded.entries[key]["owner"])
                    if whole is None:
                        pair = Pair(key, owner, key.phase, None, judged[key], "extra")
                    else:
                        pair = Pair(key, owner, key.phase, judged[key], whole)
                    strays[key] = distance, row_of_stray(pair, name)
    reply.strays = [row for _, row in strays.values()]
    reply.distinct = [Distinct(key, len(each)) for key, each in values.items() if len(each) > 1]
