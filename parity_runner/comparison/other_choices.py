"""Faults that may be only another right decomposition, in code where the candidate's own cannot be seen."""

from dataclasses import replace

from ..judge.choices import UNSHARED_CHOICE
from ..judge.combine import Judged
from ..judge.observations import scope_of
from ..judge.policy import rule_for
from ..worker.protocol import probes
from ..worker.protocol.keys import module_name
from .replay import Replay


def with_other_choices(replay: Replay, judged: list[Judged]) -> list[Judged]:
    """Make a fault inconclusive if the reference gets as far off by choosing other signs or another order."""
    doubted: set[Judged] = set()
    for call in replay.reply.unshared_choices:
        if rule_for(replay.tolerance, module_name(call)).policy == "bitwise":
            continue
        faults = [item for item in judged if item.is_fault and scope_of(item.key, item.owner) == call]
        if faults:
            probe = probes.OTHER_CHOICES.of(replay.recording, call, [item.key for item in faults])
            explained = replay.reference.ask(probe) or ()
            doubted.update(item for item in faults if item.key in explained)
    return [replace(item, finding=UNSHARED_CHOICE) if item in doubted else item for item in judged]
