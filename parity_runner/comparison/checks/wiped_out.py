"""Tensors whose true values are drowned in round-off: a `precision_loss` if that moves the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from ...judge.combine import Judged
from ...judge.wiped_out import (
    assess_effect,
    assess_inherited,
    has_changed_cells,
    is_wiped_out,
    moves_outputs_grossly,
    suddenly_lost,
)
from ...worker.protocol import probes, thresholds
from ...worker.protocol.keys import Key
from ..examine import Examination
from ..findings import Findings
from ..step import Step


def with_wiped_out(replay: Examination, judged: Sequence[Judged]) -> list[Judged]:
    """Return `judged`, with each wiped-out tensor that moves the model's outputs made a fault."""
    first_of_module: dict[str, Judged] = {}
    for item in judged:
        if item.observation and not item.exempt and is_wiped_out(item.observation, item.finding):
            first_of_module.setdefault(item.owner.module, item)
    tried = list(first_of_module.values())[: thresholds.MOST_TRIED]
    if not (tried and _can_tell(replay)):
        return list(judged)
    effects = _effects_of(replay, [item.key for item in tried])
    revised = {
        item: replace(item, finding=assess_effect(item.observation, item.finding, effect))
        for item, effect in zip(tried, effects, strict=False)
        if item.observation
    }
    return [revised.get(item, item) for item in judged]


def check_inherited_errors(step: Step) -> Iterator[Findings]:
    """Find a loss that anchoring hides: one layer rounds off digits that a later layer needs."""
    replay, judged, end_to_end = step.layers, step.judged, step.result.end_to_end.rows
    if not _can_tell(replay):
        return
    apart = [
        (row.error_energy / row.energy) ** 0.5
        for row in end_to_end
        if row.key.role == "output" and row.energy
    ]
    if end_to_end and not (any(map(moves_outputs_grossly, apart)) or replay.reply.has_rounded_buffers):
        return  # it would cost a run, and nothing points to such a loss
    by_key = {item.key: item for item in judged if item.observation and item.role is None and not item.exempt}
    errors = replay.reference.ask(probes.INHERITED_ERRORS.of(replay.recording))
    flipped = {
        key for key, item in by_key.items() if item.observation and has_changed_cells(item.observation)
    }
    before_flips = list(takewhile(lambda each: each.key not in flipped, errors or []))
    tried = list(suddenly_lost(before_flips))[: thresholds.MOST_TRIED]
    effects = _effects_of(replay, [each.key for each in tried]) if tried else []
    for lost, effect in zip(tried, effects, strict=False):
        if finding := assess_inherited(lost, effect):
            item = by_key.get(lost.key)
            yield Findings(revised={item: replace(item, finding=finding)} if item else {}, shown_in=replay)
            return


def _effects_of(replay: Examination, keys: list[Key]) -> list[float]:
    return replay.reference.ask(probes.EFFECTS.of(replay.recording, keys=keys)) or []


def _can_tell(replay: Examination) -> bool:
    return replay.tolerance.policy == "calibrated" and replay.reference.description.takes_experiments
