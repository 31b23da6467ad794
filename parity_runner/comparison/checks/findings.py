"""What one check gives back."""

from dataclasses import dataclass, field

from ...judge.combine import Judged
from .replay import Replay


@dataclass
class Findings:
    judged: list[Judged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lead_note: str | None = None  # goes before all others, since a summary has room for few
    replay: Replay | None = None  # in which its faults can be looked into
    fail_together: bool = False  # its faults are one culprit, as the results of a whole program are
