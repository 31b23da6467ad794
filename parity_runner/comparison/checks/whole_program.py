"""Judging the program as its user runs it, whole, and finding the smallest part of it that fails too."""

import tempfile
from dataclasses import dataclass, replace

from ...judge.combine import Judged, combine
from ...worker.protocol.executions import Exported
from ...worker.protocol.keys import ROOT, is_inside
from ...worker.protocol.messages import Recorded
from ...worker.protocol.records import Failure
from .findings import Findings
from .inquiry import judge
from .replay import Replay


@dataclass
class WholeProgram:
    layers: Replay  # it knows which module calls which
    recording: Recorded

    def check(self) -> Findings:
        """The whole program's tensors, after those of the innermost failing part."""
        replay, judged = self.judged_whole()
        if not any(item.is_fault for item in judged):
            return _as_findings(judged, replay)
        inner = self.check_parts(self._parts_of(ROOT))
        return _as_findings([*inner.judged, *judged], inner.replay or replay)

    def judged_whole(self) -> tuple[Replay, list[Judged]]:
        replay = self.layers.of(self.recording)
        judged = judge(replay, replay.observations)
        return replay, [item for item in judged if item.owner.module == ROOT or item.key.is_result]

    def check_parts(self, modules: list[str]) -> Findings:
        """The faults of these modules, each run as one program, or else of the innermost part that fails."""
        found = Findings()
        while parts := self.record(modules, with_constants=True)[0]:
            replay = self.layers.of(parts)
            own = [s for s in replay.observations if s.owner.module in modules and not s.key.is_result]
            faults = [item for item in judge(replay, own) if item.is_fault]
            culprit = combine(faults).culprit if faults else None
            if culprit is None:
                break
            found, modules = _as_findings(faults, replay), self._parts_of(culprit.owner.module)
        return found

    def locate(self, failure: Failure) -> Failure:
        """Narrow a crash of the whole program down, keeping its original error."""
        while True:
            inner = self.record(self._parts_of(failure.call.module))[1]
            if not inner or not is_inside(inner.call.module, failure.call.module):
                return failure
            failure = replace(inner, error=failure.error)

    def record(
        self, modules: list[str], with_constants: bool = False
    ) -> tuple[Recorded | None, Failure | None]:
        """A step in which each of these runs as a program of its own."""
        candidate = self.layers.recorded
        if not modules or not candidate.is_live:
            return None, None
        into = self.recording._replace(folder=tempfile.mkdtemp(prefix="parts-", dir=self.layers.scratch))
        is_exported = isinstance(candidate.description.execution, Exported)
        failure = candidate.record_step(into, modules, with_constants=with_constants and is_exported)
        return (into if candidate.is_live and not failure else None), failure

    def _parts_of(self, module: str) -> list[str]:
        calls = self.layers.calls.values()
        return sorted(
            {each.call.module for each in calls if each.parent and each.parent.module == module} - {module}
        )


def _as_findings(judged: list[Judged], replay: Replay) -> Findings:
    return Findings([replace(item, role="end_to_end") for item in judged], replay=replay, fail_together=True)
