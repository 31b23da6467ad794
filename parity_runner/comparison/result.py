"""All that the comparison of one step found, before it is put into words and tables."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..judge.combine import Judged, Outcome, combine
from ..judge.evidence import Finding
from ..worker.protocol.keys import CallId
from ..worker.protocol.messages import Differences
from ..worker.protocol.records import CallRecord, Runs, releases_differ
from .explain.culprits import Culprit, Culprits
from .findings import Findings


@dataclass
class Drift:
    """The losses and the distances between weights after one step of free training."""

    reference_loss: float | None = None
    weight_distance: float | None = None
    twin_distance: float | None = None
    twin_losses: list[float] = field(default_factory=list)


class Crash(NamedTuple):
    culprit: Culprit
    error: str
    stands: str | None = None  # as in `Failure`


@dataclass
class Result:
    """One step's findings. It is filled in as the job goes, so a job that stops still has a report."""

    step: int = 1
    judged: list[Judged] = field(default_factory=list)
    calls: dict[CallId, CallRecord] = field(default_factory=dict)
    graph: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[dict[str, Any]] = field(default_factory=list)  # rows of pairs.parquet
    effects: list[dict[str, Any]] = field(default_factory=list)  # rows of effects.parquet
    spot: tuple[int, int] | None = None  # the prompt and the token at which generation first goes wrong
    dtype: str | None = None  # that a port's own files showed it to have
    culprits: Culprits = field(default_factory=lambda: Culprits(None))
    crash: Crash | None = None
    error: str | None = None
    is_refused: bool = False  # the error is that both sides raise on the inputs
    runs: Runs | None = None
    end_to_end: Differences = field(default_factory=Differences)
    loss: float | None = None  # the candidate's
    drift: Drift = field(default_factory=Drift)
    is_accounted_for: bool = False  # every result of every run was held against the reference
    gradient_factor: float | None = None  # as in `Assembled`
    opening: str = ""  # a sentence to take the place of a pass's reason
    conclusion: str = ""  # a sentence to end the summary with
    departs: str | None = None
    batch_size: int | None = None
    ops_on_cpu: list[str] = field(default_factory=list)  # the ops that the backend itself ran on the CPU
    unused: list[str] = field(default_factory=list)  # the layers whose weights took no part in the step
    notes: list[str] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    def take(self, found: Findings) -> None:
        """The one place in which findings are added and revised."""
        standing = list(filter(None, (found.revised.get(item, item) for item in self.judged)))
        self.judged = [*found.judged, *standing] if found.goes_first else [*standing, *found.judged]
        self.notes = [*filter(None, [found.lead_note]), *self.notes, *found.notes]
        if any(old.is_fault and not (new and new.is_fault) for old, new in found.revised.items()):
            self.culprits.keep_only(standing)
        if found.shown_in:
            new = [*filter(None, found.revised.values()), *found.judged]
            first_fault = [item for item in new if item.is_fault][:1]
            self.culprits.add_faults(found.shown_in, first_fault if found.is_of_whole_program else new)
        self.culprits.add_rows(found.culprits, found.goes_first)
        for failure in found.crashes:
            culprit = self.culprits.add_crash(found.shown_in, failure)
            finding = Finding("crash", culprit.cause, failure.last_line)
            self.judged.append(Judged.of_call(failure.call, "crash", "", failure.phase, finding))
            self.crash = self.crash or Crash(culprit, failure.error, failure.stands)

    def followed_by(self, later: "Result") -> "Result":
        """Merge in `later`, the findings on the rest of the same step, such as a watched loop's update."""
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
