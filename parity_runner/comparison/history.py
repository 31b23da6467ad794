"""The results of a job's steps. Only two are kept whole, so memory does not grow with their number."""

from collections.abc import Collection
from typing import NamedTuple

from ..verdicts import FAULTS, PASSES, VERDICTS
from .result import Drift, Result


class StepRow(NamedTuple):
    step: int
    verdict: str
    candidate_loss: float | None
    drift: Drift


class History:
    def __init__(self, fail_on: Collection[str], first: Result | None = None) -> None:
        self._failing = set(FAULTS).intersection(fail_on)
        self.latest = first or Result()  # the current step, still being filled in
        self.notes: list[str] = []  # on the steps as a whole
        self._decisive: Result | None = None
        self._steps: list[StepRow] = []

    def begin(self, result: Result) -> None:
        self._decisive = self.decisive
        self._steps.append(_step_of(self.latest))
        self.latest = result

    @property
    def steps(self) -> list[StepRow]:
        return [*self._steps, _step_of(self.latest)]

    @property
    def has_failed(self) -> bool:
        """Whether a step before the latest has failed."""
        return self._decisive is not None and self._decisive.outcome.verdict in self._failing

    @property
    def decisive(self) -> Result:
        """The step that gives the job its verdict: the first that fails, or else the worst."""
        if self._decisive is None or self.has_failed:
            return self._decisive or self.latest
        earlier, latest = self._weight(self._decisive), self._weight(self.latest)
        takes_over = latest > earlier or (latest == earlier and self.latest.outcome.verdict in PASSES)
        return self.latest if takes_over else self._decisive

    def _weight(self, result: Result) -> tuple[bool, bool, int]:
        """Rank a step. One in which too little could be seen, as with dead ReLUs, ranks lowest."""
        outcome = result.outcome
        return outcome.verdict in self._failing, not outcome.unseen_phase, -VERDICTS.index(outcome.verdict)

    @property
    def listed(self) -> Result:
        """The step whose tensors go into the tables."""
        decisive = self.decisive
        return self.latest if decisive.outcome.verdict in PASSES else decisive


def _step_of(result: Result) -> StepRow:
    return StepRow(result.step, result.outcome.verdict, result.loss, result.drift)
