"""From each tensor's finding to the run's verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..verdicts import FAULTS, worst
from ..worker.protocol.keys import LOSS
from .evidence import Finding, Observation

_ENOUGH_SEEN = 0.5
_CAUSES_OF_ROUND_OFF = ("flipped_decision", "summation_order", "rounding")


@dataclass
class Judged:
    observation: Observation
    finding: Finding
    exempt: bool = False
    role: str | None = None  # in place of its key's, for the checks that are not of one layer's tensor
    side: str = "candidate"
    run: str | None = None  # of a result that is not the recorded run's
    known: dict[str, Any] = field(default_factory=dict)  # of the op at fault

    @property
    def counts(self) -> bool:
        return not self.exempt and not self.finding.is_blind

    @property
    def is_fault(self) -> bool:
        return self.counts and self.finding.verdict in FAULTS


class Outcome(NamedTuple):
    verdict: str
    cause: str | None = None
    culprit: Judged | None = None
    unseen_phase: str | None = None  # the pass of which too little was seen


def combine(judged: Sequence[Judged]) -> Outcome:
    """`judged` is in the order of computing, so the first with the worst verdict is the culprit."""
    counted = [item for item in judged if item.counts]
    verdict = worst(["identical", *(item.finding.verdict for item in counted)])
    if verdict not in (*FAULTS, "inconclusive"):
        phase = _unseen_phase(judged)
        if phase:
            return Outcome("inconclusive", "unseen", unseen_phase=phase)
    if verdict == "identical":
        # A difference that was exempt, or too faint to judge, is a difference still.
        differs = any(not item.observation.statistics.get("identical", True) for item in judged)
        return Outcome("round_off", "rounding") if differs else Outcome("identical")
    first = next(item for item in counted if item.finding.verdict == verdict)
    if verdict == "round_off":
        causes = {item.finding.cause for item in counted}
        return Outcome(
            verdict, next((cause for cause in _CAUSES_OF_ROUND_OFF if cause in causes), "rounding")
        )
    return Outcome(verdict, first.finding.cause, first)


def _unseen_phase(judged: Sequence[Judged]) -> str | None:
    made = [item for item in judged if item.role is None and _is_the_models_work(item.observation)]
    for phase in ("forward", "backward"):
        items = [item for item in made if item.observation.phase == phase]
        seen = sum(not item.finding.is_blind for item in items)
        if seen < _ENOUGH_SEEN * len(items) or (phase == "forward" and not items):
            return phase
    return None


def _is_the_models_work(seen: Observation) -> bool:
    """Its own inputs, constant buffers and the loss agree whatever the model does."""
    is_own = not seen.is_given and seen.key.role != "buffer" and seen.owner.module != LOSS
    return is_own and seen.size > 0
