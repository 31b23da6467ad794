"""Faults that may be only another right decomposition, in code where the candidate's own cannot be seen."""

from dataclasses import replace

from ..judge.choices import UNSHARED_CHOICE
from ..judge.combine import Judged
from ..judge.observations import scope_of
from ..judge.policy import rule_for
from ..worker.protocol import probes
from ..worker.protocol.keys import module_name
from .replay import Replay


def _is_doubtful(item: Judged) -> bool:
    """A jitter may flip a sign too, and would then excuse an error of any size."""
    is_unchecked = item.finding.is_blind and item.finding.error is not None
    return item.is_fault or (not item.exempt and (is_unchecked or item.finding.cause == "flipped_decision"))


def with_other_choices(replay: Replay, judged: list[Judged]) -> list[Judged]:
    """Make a fault inconclusive if the reference gets as far off by choosing other signs or another order."""
    doubted: set[Judged] = set()
    for call in replay.reply.unshared_choices:
        if rule_for(replay.tolerance, module_name(call)).policy == "bitwise":
            continue
        found = [item for item in judged if _is_doubtful(item) and scope_of(item.key, item.owner) == call]
        if found:
            probe = probes.OTHER_CHOICES.of(replay.recording, call, [item.key for item in found])
            explained = replay.reference.ask(probe) or ()
            doubted.update(item for item in found if item.key in explained)
    return [replace(item, finding=UNSHARED_CHOICE) if item in doubted else item for item in judged]
