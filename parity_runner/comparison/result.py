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
    departs: str | None = None
    batch_size: int | None = None
    notes: list[str] = field(default_factory=list)
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        if self.crash:
            return Outcome("crash", self.crash["cause"])
        found = combine(self.judged)
        is_fault = found.culprit is not None and found.culprit.is_fault
        return Outcome("error") if self.error and not is_fault else found
