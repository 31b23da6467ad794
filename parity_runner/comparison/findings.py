"""What a check gives back."""

from dataclasses import dataclass, field

from ..judge.combine import Judged
from ..worker.protocol.records import Failure
from .examine import Examination
from .explain.culprits import Culprit


@dataclass
class Findings:
    judged: list[Judged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lead_note: str | None = None  # goes before all others, since a summary has room for few
    shown_in: Examination | None = None  # in which its faults can be looked into, for their culprits
    revised: dict[Judged, Judged | None] = field(default_factory=dict)  # earlier ones. None withdraws one.
    crashes: list[Failure] = field(default_factory=list)
    culprits: dict[Judged, Culprit] = field(default_factory=dict)  # of faults that no examination shows
    is_of_whole_program: bool = False  # then all its faults share one culprit; see also `Step.examined`
    goes_first: bool = False  # and so names the culprit, among findings with its verdict
