"""Judging the program as its user runs it, whole, and finding the smallest part of it that fails too."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from ...judge.combine import Judged, combine
from ...worker.protocol import trace
from ...worker.protocol.keys import ROOT, CallId, is_inside
from .replay import Replay


@dataclass
class Whole:
    layers: Replay  # it knows which module calls which
    recording: str = trace.WHOLE

    def judge(self) -> tuple[list[Judged], Replay]:
        """The whole program's tensors, after those of the innermost failing part; and that part's audit."""
        audit = replace(self.layers, folder=self.layers.examined.folder / self.recording).replay()
        judged = [
            item
            for item in audit.judge()
            if item.observation.owner.module == ROOT or item.observation.is_result
        ]
        inner: list[Judged] = []
        failing = ROOT if any(item.is_fault for item in judged) else None
        while failing is not None:
            part, _ = self._record_parts(failing)
            faults = _faults_of_units(part.replay()) if part else []
            culprit = combine(faults).culprit if faults else None
            failing = culprit.observation.owner.module if culprit else None
            if part and faults:
                audit, inner = part, faults
        for item in (*inner, *judged):
            item.role = "end_to_end"
        return [*inner, *judged], audit

    def locate(self, failure: dict[str, Any]) -> dict[str, Any]:
        """Narrow a crash of the whole program down, keeping its original error."""
        while True:
            module = failure["call"][0]
            _, inner = self._record_parts(module)
            if not inner or not is_inside(inner["call"][0], module):
                return failure
            failure = {**inner, "error": failure["error"]}

    def _record_parts(self, module: str) -> tuple[Replay | None, dict[str, Any] | None]:
        """Run each module that `module` calls as a program of its own."""
        examined = self.layers.examined
        callers = {
            call: CallId(*facts["parent"]) for call, facts in self.layers.calls.items() if facts["parent"]
        }
        parts = sorted({call.module for call, caller in callers.items() if caller.module == module})
        if not parts or not examined.is_live or examined.facts["setup"]["execution"] == "eager":
            return None, None
        folder = self.layers.scratch / f"parts-{len(module)}"
        shutil.rmtree(folder, ignore_errors=True)
        failure = examined.record(folder, parts, like=self.recording)
        return (replace(self.layers, folder=folder) if examined.is_live and not failure else None), failure


def _faults_of_units(part: Replay) -> list[Judged]:
    units = part.reply["facts"]["units"]
    part.observations = [s for s in part.observations if s.owner.module in units and not s.is_result]
    return [item for item in part.judge() if item.is_fault]
