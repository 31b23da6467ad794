"""A job's beginning: starting both sides, and giving them the same weights and batch."""

from dataclasses import replace

from ..worker.protocol import builds
from ..worker.protocol.messages import Prepare
from ..worker.protocol.records import Description, Loaded
from .checks.cross_checks import CrossChecks
from .result import Result
from .sides.match import describe_weights, match_builds
from .sides.optimizers import refuse_unshared_training
from .sides.room import Room, builds_in_turn, refuse_what_cannot_finish
from .sides.saved_trace import refuse_other_parameters
from .sides.sides import Side


class Opening:
    """Making one starts the sides, which then build their models together."""

    def __init__(self, cross: CrossChecks, result: Result) -> None:
        self._cross, self._job, self._recorded, self._result = cross, cross.job, cross.candidate, result
        job, self._room, self._has_rehearsed = cross.job, Room.here(cross.scratch), False
        if not job.load_trace:
            cross.candidate.side = cross.sides.start("candidate", job.setup, job.model)
        self.reference = cross.sides.start("reference", job.reference.setup, cross.reference_model)

    def load(self) -> Loaded:
        """Returns what the reference says once it has the weights."""
        job, candidate, reference = self._job, self._recorded.side, self.reference
        is_large = (candidate or reference).builds_a_large_model()
        takes_turns = is_large and builds_in_turn(job)
        if candidate and takes_turns:
            candidate.postpone()
        if is_large:
            self._rehearse()
        loaded = self._load_in_turn(candidate) if candidate and takes_turns else self._load_together()
        self._result.batch_size = loaded.batch_size
        self._result.notes += loaded.workload_notes
        if job.load_trace and not job.reference.model:
            kept = (
                self._recorded.description.state or []
            )  # and so left out of the trace, if they are unmatched
            refuse_other_parameters(
                [each for each in loaded.unmatched if not (each.here and each.name in kept)]
            )
        return loaded

    def _load_together(self) -> Loaded:
        candidate, reference = self._recorded.side, self.reference
        live = list(filter(None, (candidate, reference)))
        self._describe(live)
        refuse_what_cannot_finish(self._job, live[0].description.size, self._room)
        self._match_builds()
        if candidate:
            self._prepare(candidate.description)
        else:
            self._result.environments["candidate"] = self._recorded.description.environment
        loading = [side.start_loading(self._recorded.folder) for side in live]
        return [finish() for finish in loading][-1]

    def _load_in_turn(self, candidate: Side) -> Loaded:
        """Only one built model is in memory at a time. Both are the same, so one can speak for the other."""
        built = self.reference.description
        refuse_what_cannot_finish(self._job, built.size, self._room)
        self._prepare(replace(built, setup=candidate.setup))
        loaded = self.reference.start_loading(self._recorded.folder)()
        self._describe([candidate, self.reference])
        if self._job.save_trace:
            describe_weights(self._job, candidate)
        candidate.start_loading(self._recorded.folder)()
        return loaded

    def _describe(self, sides: list[Side]) -> None:
        for side in sides:
            self._result.environments[side.role] = side.description.environment
            self._result.notes += side.description.notes

    def _match_builds(self) -> None:
        cross, job, recorded = self._cross, self._job, self._recorded
        if builds.may_differ(job):
            cross.match = match_builds(job, recorded, self.reference, cross.varies_all)
        if cross.match and job.has_optimizer:
            ours = (recorded.side or recorded).description
            refuse_unshared_training(ours, self.reference.description, cross.match.partners)

    def _prepare(self, candidate: Description) -> None:
        theirs, folder = self.reference.description, str(self._recorded.folder)
        is_large_batch = self.reference.ask(
            Prepare.between(folder, candidate, theirs.setup, theirs.can_watch_ops)
        )
        if is_large_batch:
            self._rehearse()

    def _rehearse(self) -> None:
        """It costs a process and a few seconds, so only a job that may be too large has one."""
        size = None if self._has_rehearsed else self._cross.sides.rehearse()
        self._has_rehearsed = True
        if size:
            refuse_what_cannot_finish(self._job, size, self._room)
