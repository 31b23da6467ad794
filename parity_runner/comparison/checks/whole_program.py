"""Judging the program as its user runs it, whole, and finding the smallest part of it that fails too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...judge.combine import Judged, combine
from ...worker.protocol import trace
from ...worker.protocol.executions import Exported
from ...worker.protocol.keys import ROOT, is_inside
from ...worker.protocol.messages import Recorded
from ...worker.protocol.records import Failure
from ..examine import Examination
from ..findings import Findings
from ..step import Step


def check_whole_program(step: Step) -> Iterator[Findings]:
    runs = step.candidate.runs
    for name in (trace.WHOLE, trace.OWN):
        if name in runs.recordings and name not in runs.failures and step.may_pass:
            yield WholeProgram(step.layers, step.candidate.recording(name)).check()


@dataclass
class WholeProgram:
    layers: Examination  # the layer-by-layer replay, which knows which module calls which
    recording: Recorded

    def check(self) -> Findings:
        """Judge the whole program. If it fails, the findings of its innermost failing part come first."""
        replay, judged = self.judged_whole()
        if not any(item.is_fault for item in judged):
            return _as_findings(judged, replay)
        inner = self.check_parts(self._parts_of(ROOT))
        return _as_findings([*inner.judged, *judged], inner.shown_in or replay)

    def judged_whole(self) -> tuple[Examination, list[Judged]]:
        replay = self.layers.of(self.recording)
        return replay, [item for item in replay.judged if item.owner.module == ROOT or item.key.is_result]

    def check_parts(self, modules: list[str]) -> Findings:
        """Run each module as one program. Descend into a failing one for as long as a part fails too."""
        found = Findings()
        while isinstance(parts := self.record(modules, with_constants=True), Recorded):
            replay = self.layers.of(parts)
            faults = _faults_of(modules, replay)
            culprit = combine(faults).culprit if faults else None
            if culprit is None:
                break
            found, modules = _as_findings(faults, replay), self._parts_of(culprit.owner.module)
        return found

    def locate(self, failure: Failure) -> Failure:
        """Narrow a crash of the whole program down, keeping its original error."""
        while True:
            inner = self.record(self._parts_of(failure.call.module))
            if not isinstance(inner, Failure) or not is_inside(inner.call.module, failure.call.module):
                return failure
            failure = replace(inner, error=failure.error)

    def record(self, modules: list[str], with_constants: bool = False) -> Recorded | Failure | None:
        """Record a step in which each of these modules is converted and run as one program."""
        if not modules:
            return None
        with_constants &= isinstance(self.layers.candidate.description.execution, Exported)
        return self.layers.record_again(modules, with_constants=with_constants, like=self.recording)

    def _parts_of(self, module: str) -> list[str]:
        calls = self.layers.calls.values()
        return sorted(
            {each.call.module for each in calls if each.parent and each.parent.module == module} - {module}
        )


def _faults_of(modules: list[str], replay: Examination) -> list[Judged]:
    own = replay.judged_where(lambda seen: seen.owner.module in modules and not seen.key.is_result)
    return [item for item in own if item.is_fault]


def _as_findings(judged: list[Judged], replay: Examination) -> Findings:
    return Findings(
        [replace(item, role="end_to_end") for item in judged], shown_in=replay, is_of_whole_program=True
    )
