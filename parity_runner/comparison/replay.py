"""One recording, replayed by one reference."""

from dataclasses import dataclass
from pathlib import Path

from ..candidates.candidate import Candidate
from ..judge.observations import ReplayEvidence
from ..judge.policy import closeness_pairs, rule_for
from ..sides.sides import Side
from ..worker.protocol.keys import CallId
from ..worker.protocol.messages import Recorded, ReplayStep
from ..worker.protocol.records import CallRecord, Description
from ..worker.protocol.schema import Tolerance


@dataclass
class Replay:
    """A replay and the observations from it. The constructor has the reference run it."""

    candidate: Candidate
    reference: Side
    recording: Recorded
    tolerance: Tolerance
    scratch: Path
    keep_in: Path | None = None
    judged_as: Description | None = None  # the side whose precision counts, if not the recorded one

    def __post_init__(self) -> None:
        side = self.judged_as or self.candidate.description
        self.pairs = closeness_pairs(self.tolerance, side.modules)
        bitwise = any(rule_for(self.tolerance, module).policy == "bitwise" for module in side.modules)
        keep_in = str(self.keep_in) if self.keep_in else None
        self.reply = self.reference.ask(
            ReplayStep(self.recording, list(map(list, self.pairs)), bitwise, keep_in)
        )
        self.failure, self.header = self.reply.failure, self.reply.header
        self.calls = {record.call: record for record in self.reply.calls}
        evidence = ReplayEvidence(self.reply, side, self.reference.description, self.candidate.runs.variation)
        self.observations, self.coarsest_precision = evidence.observations, evidence.coarsest_precision
        self.unobserved_precision = evidence.unobserved_precision

    @property
    def has_other_values(self) -> bool:
        """Whether any tensor differs at all between the two sides."""
        return not all(seen.has_equal_values for seen in self.observations)

    def call(self, call: CallId) -> CallRecord:
        return self.calls.get(call) or CallRecord(call)
