"""All that a comparison found, before it is put into words and tables."""

from dataclasses import dataclass, field
from typing import Any

from ..judge.combine import Judged, Outcome, combine


@dataclass
class Result:
    """Filled in as the job goes, so that whatever stops it, the rest is still reported."""

    judged: list[Judged] = field(default_factory=list)
    calls: dict[Any, dict[str, Any]] = field(default_factory=dict)
    graph: list[dict[str, Any]] = field(default_factory=list)
    culprits: list[dict[str, Any]] = field(default_factory=list)
    crash: dict[str, Any] | None = None  # its culprit row, with the original error
    error: str | None = None
    trace_facts: dict[str, Any] = field(default_factory=dict)
    end_to_end: list[dict[str, Any]] = field(default_factory=list)
    flipped: int | None = None
    is_accounted_for: bool = False  # every result of every run was held against the reference
    departs: str | None = None
    batch_size: int | None = None
    notes: list[str] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_fault(self) -> bool:
        return any(item.is_fault for item in self.judged)

    @property
    def releases_differ(self) -> bool:
        ours, theirs = (self.environments.get(side, {}) for side in ("candidate", "reference"))
        return any(
            ours[name] != theirs[name] for name in {"torch", "torchvision"} & ours.keys() & theirs.keys()
        )

    @property
    def outcome(self) -> Outcome:
        if self.crash:
            return Outcome("crash", self.crash["cause"])
        return Outcome("error") if self.error and not self.has_fault else combine(self.judged)
