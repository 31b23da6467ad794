"""Judging the program as its user runs it, whole, and finding the smallest part of it that fails too."""

import shutil
from dataclasses import dataclass, replace

from ...judge.combine import Judged, combine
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
        replay = self.layers.of(self.recording)
        judged = [i for i in judge(replay, replay.observations) if i.owner.module == ROOT or i.key.is_result]
        inner: list[Judged] = []
        failing = ROOT if any(item.is_fault for item in judged) else None
        while failing is not None and (parts := self._record_parts(failing)[0]):
            part = self.layers.of(parts)
            own = [
                s for s in part.observations if s.owner.module in part.header.units and not s.key.is_result
            ]
            faults = [item for item in judge(part, own) if item.is_fault]
            culprit = combine(faults).culprit if faults else None
            failing = culprit.owner.module if culprit else None
            if faults:
                replay, inner = part, faults
        judged = [replace(item, role="end_to_end") for item in (*inner, *judged)]
        return Findings(judged, replay=replay, fail_together=True)

    def locate(self, failure: Failure) -> Failure:
        """Narrow a crash of the whole program down, keeping its original error."""
        while True:
            inner = self._record_parts(failure.call.module)[1]
            if not inner or not is_inside(inner.call.module, failure.call.module):
                return failure
            failure = replace(inner, error=failure.error)

    def _record_parts(self, module: str) -> tuple[Recorded | None, Failure | None]:
        """Run each module that `module` calls as a program of its own."""
        candidate, calls = self.layers.recorded, self.layers.calls.values()
        parts = sorted({each.call.module for each in calls if each.parent and each.parent.module == module})
        if not parts or not candidate.is_live or candidate.description.execution.sees_ops:
            return None, None
        into = self.recording._replace(folder=str(self.layers.scratch / f"parts-{len(module)}"))
        shutil.rmtree(into.folder, ignore_errors=True)
        failure = candidate.record_step(into, parts)
        return (into if candidate.is_live and not failure else None), failure
