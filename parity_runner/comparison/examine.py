"""Record, replay, judge. Every check that needs those goes through here."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from typing import Self

from ..judge.combine import Judged
from ..judge.evidence import Observation
from ..sides.sides import Side
from ..worker.protocol.messages import Recorded, RecordStep
from ..worker.protocol.records import Failure
from .inquiry import judge
from .other_choices import with_other_choices
from .replay import Replay


class Examination(Replay):
    """One recording of a candidate, replayed by one reference, and judged when that is asked for."""

    @cached_property
    def judged(self) -> list[Judged]:
        return self.judged_where(lambda seen: True)

    def judged_where(self, is_wanted: Callable[[Observation], bool]) -> list[Judged]:
        """Judge only some tensors, which saves the experiments that the others would need."""
        return with_other_choices(self, judge(self, list(filter(is_wanted, self.observations))))

    @property
    def faults(self) -> list[Judged]:
        return [item for item in self.judged if item.is_fault]

    def of(self, recording: Recorded) -> Self:
        """Examine another recording of the same candidate, with the same reference."""
        return type(self)(self.candidate, self.reference, recording, self.tolerance, self.scratch)

    def by(self, reference: Side) -> Self:
        """Examine the same recording with another reference."""
        return type(self)(self.candidate, reference, self.recording, self.tolerance, self.scratch)

    def record_again(
        self,
        units: list[str],
        keeps_branches: bool = False,
        with_constants: bool = False,
        like: Recorded | None = None,
    ) -> Recorded | Failure | None:
        """Record another step, in which each of `units` runs as one program.

        None if the candidate cannot run.

        It takes the input gradients that the recording `like` took, or else those of this one.
        """
        into = (like or self.recording)._replace(folder=tempfile.mkdtemp(prefix="step-", dir=self.scratch))
        step = self.candidate.ask(RecordStep(into, units, keeps_branches, with_constants))
        return (step and step.failure) or (into if self.candidate.can_run else None)
