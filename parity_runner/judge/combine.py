"""From each finding to the run's verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..verdicts import FAULTS, worst
from ..worker.protocol import thresholds as t
from ..worker.protocol.keys import LOSS, CallId, Key, Phase, Role
from ..worker.protocol.messages import OpAtFault
from .evidence import DECLINED, Finding, Observation

_CAUSES_OF_ROUND_OFF = ("flipped_decision", "summation_order", "rounding")


@dataclass(frozen=True, eq=False)
class Judged:
    """A finding and its place. Each becomes a row of tensors.parquet."""

    key: Key
    owner: CallId
    phase: Phase
    finding: Finding
    observation: Observation | None = None  # if it rests on a compared tensor
    exempt: bool = False
    role: Role | None = None  # overrides `key.role`, for findings that are not about a layer's tensor
    side: str = "candidate"
    run: str | None = None  # the unobserved run that gave this result, if any
    ranks: tuple[int, ...] = ()  # those on which a fault shows
    formula: OpAtFault | None = None  # the backward formula that was tested by finite differences

    @classmethod
    def of_call(
        cls, call: CallId, role: Role, name: str, phase: Phase, finding: Finding, exempt: bool = False
    ) -> "Judged":
        return cls(Key(*call, role, name), call, phase, finding, exempt=exempt, role=role)

    @property
    def place(self) -> tuple[object, ...]:
        """An identity that is unique within a run, and survives a revision of the verdict."""
        return self.key, self.owner, self.role, self.side, self.run

    @property
    def rank(self) -> int | None:
        return min(self.ranks, default=None)

    @property
    def counts(self) -> bool:
        """Whether it bears on the run's verdict."""
        return not self.exempt and not self.finding.is_blind

    @property
    def is_fault(self) -> bool:
        return self.counts and self.finding.verdict in FAULTS


def observations_in(judged: Iterable[Judged]) -> list[Observation]:
    return [item.observation for item in judged if item.observation]


class Outcome(NamedTuple):
    verdict: str
    cause: str | None = None
    culprit: Judged | None = None
    unseen_phase: Phase | None = None  # the pass of which too little was seen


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
        differs = any(seen.measured and not seen.measured.identical for seen in observations_in(judged))
        return Outcome("round_off", "rounding") if differs else Outcome("identical")
    first = next(item for item in counted if item.finding.verdict == verdict)
    if verdict == "round_off":
        causes = {item.finding.cause for item in counted}
        return Outcome(
            verdict, next((cause for cause in _CAUSES_OF_ROUND_OFF if cause in causes), "rounding")
        )
    return Outcome(verdict, first.finding.cause, first)


def _unseen_phase(judged: Sequence[Judged]) -> Phase | None:
    made = [item for item in judged if item.role is None and _is_the_models_work(item.observation)]
    for phase in ("forward", "backward"):
        items = [item for item in made if item.phase == phase]
        # A declined layer is part of the whole program, which is judged too.
        seen = sum(not item.finding.is_blind or item.finding.cause == DECLINED for item in items)
        if seen < t.ENOUGH_SEEN * len(items) or (phase == "forward" and not items):
            return phase
    return None


def _is_the_models_work(seen: Observation | None) -> bool:
    """Whether the model computed it. The batch's inputs, buffers, the loss and empty tensors do not count."""
    if seen is None:
        return False
    return not seen.is_given and seen.key.role != "buffer" and seen.owner.module != LOSS and seen.size > 0
