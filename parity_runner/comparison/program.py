"""Judging the program as its user runs it, whole, and finding the smallest part of it that fails too."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from ..judge.combine import Judged, combine
from ..worker import trace
from ..worker.keys import ROOT, CallId, is_inside
from .audit import Audit


@dataclass
class Whole:
    layers: Audit  # it knows which module calls which

    def judge(self) -> tuple[list[Judged], Audit]:
        """The whole program's tensors, after those of the innermost failing part; and that part's audit."""
        audit = replace(self.layers, folder=self.layers.examined.folder / trace.WHOLE).replay()
        judged = [item for item in audit.judge() if item.observation.owner.module == ROOT]
        outcome, inner = combine(judged), []
        while outcome.culprit and outcome.culprit.is_fault:
            part, _ = self._record_parts(outcome.culprit.observation.owner.module)
            units = part.replay().reply["facts"]["units"] if part else ()
            faults = (
                [i for i in part.judge() if i.is_fault and i.observation.owner.module in units]
                if part
                else []
            )
            if not part or not faults:
                break
            audit, inner, outcome = part, faults, combine(faults)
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

    def _record_parts(self, module: str) -> tuple[Audit | None, dict[str, Any] | None]:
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
        failure = examined.record(folder, parts)
        return (replace(self.layers, folder=folder) if examined.is_live and not failure else None), failure
