"""All that the comparison of one step found, before it is put into words and tables."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..judge.combine import Judged, Outcome, combine
from ..worker.protocol.keys import CallId
from ..worker.protocol.messages import Differences
from ..worker.protocol.records import CallRecord, Description, Runs, releases_differ
from ..worker.protocol.schema import Job
from .checks.culprits import Culprit, Culprits
from .checks.drift import Drift
from .checks.updates import Update
from .sides.sides import RunsScript


class Crash(NamedTuple):
    culprit: Culprit
    error: str


@dataclass
class Result:
    """`Comparison` alone fills it in, as the job goes, so a job that stops still has a report."""

    step: int = 1
    judged: list[Judged] = field(default_factory=list)
    calls: dict[CallId, CallRecord] = field(default_factory=dict)
    graph: list[dict[str, Any]] = field(default_factory=list)
    culprits: Culprits = field(default_factory=lambda: Culprits(None))
    crash: Crash | None = None
    error: str | None = None
    is_refused: bool = False  # the error is that both sides raise on the inputs
    runs: Runs | None = None
    end_to_end: Differences = field(default_factory=Differences)
    loss: float | None = None  # the candidate's
    drift: Drift = field(default_factory=Drift)
    is_accounted_for: bool = False  # every result of every run was held against the reference
    conclusion: str = ""  # a sentence to end the summary with
    departs: str | None = None
    batch_size: int | None = None
    ops_on_cpu: list[str] = field(default_factory=list)  # that the backend itself sent there
    notes: list[str] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    def add_update(self, update: Update, side: Description, job: Job, run_script: RunsScript | None) -> None:
        """The other arguments are for its reproducer."""
        self.judged += update.judged
        self.notes[:0] = update.notes
        self.culprits.add_update(update, self.calls, update.reproducer(side, job, run_script))

    def followed_by(self, later: "Result") -> "Result":
        """With what was found in the rest of its step."""
        return replace(
            self,
            judged=[*self.judged, *later.judged],
            culprits=self.culprits.followed_by(later.culprits),
            notes=[*later.notes, *self.notes],
            conclusion=self.conclusion or later.conclusion,
        )

    @property
    def has_fault(self) -> bool:
        return any(item.is_fault for item in self.judged)

    @property
    def releases_differ(self) -> bool:
        return releases_differ(*(self.environments.get(side, {}) for side in ("candidate", "reference")))

    @property
    def outcome(self) -> Outcome:
        if self.crash:
            return Outcome("crash", self.crash.culprit.cause)
        if self.is_refused:
            return Outcome("error", "refused")
        return Outcome("error") if self.error and not self.has_fault else combine(self.judged)
