"""Tensors that rounding has swamped. One that is too faint to matter is only unseen. Any other is lost."""

from collections.abc import Sequence
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.wiped_out import assess_effect, is_wiped_out
from ...worker.protocol.messages import MeasureEffects
from .replay import Replay

_MOST_TRIED = 8  # modules. Each costs a step.


def with_wiped_out(replay: Replay, judged: Sequence[Judged]) -> list[Judged]:
    """The same findings, revised."""
    first_of_module: dict[str, Judged] = {}
    for item in judged:
        if item.observation and not item.exempt and is_wiped_out(item.observation, item.finding):
            first_of_module.setdefault(item.owner.module, item)
    tried = list(first_of_module.values())[:_MOST_TRIED]
    if (
        not tried
        or replay.tolerance.policy != "calibrated"
        or not replay.reference.description.takes_experiments
    ):
        return list(judged)
    effects = replay.reference.ask(MeasureEffects(replay.recording, [item.key for item in tried]))
    revised = {
        item.place: replace(item, finding=assess_effect(item.observation, item.finding, effect))
        for item, effect in zip(tried, effects, strict=False)
        if item.observation
    }
    return [revised.get(item.place, item) for item in judged]
