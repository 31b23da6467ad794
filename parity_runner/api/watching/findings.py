"""Collects a step's findings about its gradients, its optimizer's state, and what could not be checked."""

import torch

from ...comparison.explain.culprits import Culprit
from ...comparison.findings import Findings
from ...comparison.result import Result
from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.gaps import gap
from ...judge.policy import is_exempt, rule_for
from ...judge.updates import UPDATE, assess_update, observation_of
from ...worker.base.tensors import on_cpu
from ...worker.protocol.keys import CallId, Phase, Role
from ...worker.protocol.schema import Tolerance
from ...worker.training.allowance import Change, Roundings
from ...worker.training.update_record import CLIPPED, update_key
from ...worker.training.update_replay import row_of


class StepFindings:
    def __init__(self, model: torch.nn.Module, step: int, tolerance: Tolerance) -> None:
        self.result, self._tolerance = Result(step), tolerance
        self._names: dict[torch.Tensor, str] = {weight: name for name, weight in model.named_parameters()}

    def take_names(self, names: dict[torch.Tensor, str]) -> None:
        self._names.update(names)

    def name_of(self, weight: torch.Tensor) -> str:
        return self._names.setdefault(weight, f"outside_the_model_{len(self._names)}")

    def note(self, text: str) -> None:
        self.result.notes.append(text)

    def gap(self, detail: str, phase: Phase = "backward") -> None:
        if all(item.finding.detail != detail for item in self.result.judged):
            self.result.take(Findings([gap(phase, "unchecked", detail)]))

    def fault(
        self, weight: torch.Tensor, role: Role, slot: str, finding: Finding, op: str, source: str | None
    ) -> None:
        module, _, name = self.name_of(weight).rpartition(".")
        call, label = CallId(module, 0), f"{name}.{slot}" if slot else name
        self._add(
            Judged.of_call(call, role, label, UPDATE, finding, is_exempt(self._tolerance, call)), op, source
        )

    def gradient(
        self, weight: torch.Tensor, true: torch.Tensor, roundings: Roundings, op: str, source: str | None
    ) -> Judged:
        """Judge `weight.grad`, which `op` has just left. Only a fault gets a row."""
        assert weight.grad is not None
        stored = on_cpu(weight.grad)
        row = row_of(
            update_key(self.name_of(weight), CLIPPED), stored, Change(stored, true, None, roundings), ()
        )
        seen = observation_of(row)
        # There is no reference's run to give a fixed tolerance its meaning.
        rule = rule_for(self._tolerance, seen.owner.module)._replace(policy="calibrated")
        finding, exempt = assess_update(row, rule, (), draws=False), is_exempt(self._tolerance, seen.owner)
        item = Judged(seen.key, seen.owner, UPDATE, finding, seen, exempt, CLIPPED)
        if item.is_fault:
            self._add(item, op, source)
        return item

    def _add(self, item: Judged, op: str, source: str | None) -> None:
        rows = {item: Culprit.of(item, None, source, op)} if item.is_fault else {}
        self.result.take(Findings([item], culprits=rows))
