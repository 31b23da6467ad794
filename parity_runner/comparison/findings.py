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
    shown_in: Examination | None = None  # the replay in which to find the faults' ops and scripts
    revised: dict[Judged, Judged | None] = field(default_factory=dict)  # old to new; None withdraws
    crashes: list[Failure] = field(default_factory=list)
    culprits: dict[Judged, Culprit] = field(default_factory=dict)  # ready-made rows, if no replay helps
    is_of_whole_program: bool = False  # then all its faults share one culprit; see also `Step.examined`
    goes_first: bool = False  # put before earlier findings, to be the culprit if the verdicts are equal
