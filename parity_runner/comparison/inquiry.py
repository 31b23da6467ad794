"""The loop in which the judge asks for experiments, and the sides do them."""

import json
import shutil
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..judge.bounds import screen
from ..judge.combine import Judged
from ..judge.evidence import Finding, Observation
from ..judge.experiments import ELEMENTS, SPARSER, Experiment, flipping_amplitude
from ..judge.formulas import OTHER_FORMULA, without_zeros
from ..judge.observations import scope_of
from ..judge.parts import suspect_places
from ..judge.policy import Rule, assess, is_exempt, rule_for
from ..judge.precedents import Case, Precedents
from ..verdicts import FAULTS
from ..worker.protocol.formats import FORMATS
from ..worker.protocol.keys import ROOT, CallId, module_name
from ..worker.protocol.measurements import Figures
from ..worker.protocol.messages import RecordTrial, RehearseTrial, ReplayTrial, RunExperiment, Target, Trial
from .replay import Replay

_AFTER_A_FAULT = Finding("inconclusive", "untried", "It comes after a fault, so it was not looked into.")


def judge(replay: Replay, observations: Sequence[Observation], are_strays: bool = False) -> list[Judged]:
    """Judge each observation. `are_strays` if they compare an unobserved run with the recorded one."""
    same_forward = all(seen.phase == "backward" for seen in observations)
    inquiry = _Inquiry(replay, are_strays, same_forward)
    if not replay.header.is_by_value:
        return _judged(inquiry, observations)
    # Its backward pass is not anchored, so a fault in the forward pass would spoil every gradient.
    forward = _judged(inquiry, [seen for seen in observations if seen.phase == "forward"])
    backward = [seen for seen in observations if seen.phase == "backward"]
    return forward if any(item.is_fault for item in forward) else forward + _judged(inquiry, backward)


def judge_formulas(replay: Replay) -> list[Judged]:
    """Judge a replay in which both sides ran in float64. Gradients count only if the forward passes agree."""
    inquiry = _Inquiry(replay, are_strays=False, same_forward=False, are_formulas=True)
    observations = replay.observations
    if replay.candidate.summary.loaded.unmatched:  # each side rounded its unpaired weights itself
        observations = [
            replace(seen, precision=seen.precision._replace(operand_unit=seen.precision.unit))
            for seen in observations
        ]
    forward, backward = (
        [seen for seen in observations if seen.phase == phase] for phase in ("forward", "backward")
    )
    # An output that only one side gives also changes our loss, which comes earlier.
    one_sided = [seen for seen in forward if seen.key.is_result and seen.problem in ("missing", "extra")]
    judged = _judged(inquiry, one_sided or forward)
    for index, item in enumerate(judged):
        if item.finding.cause == "unshared_draw":  # it may send whole layers or tokens another way
            return judged[: index + 1]
    if any(item.is_fault for item in judged):
        return judged
    may_flip = any(item.finding.cause in (OTHER_FORMULA, "flipped_decision") for item in judged)
    backward = [replace(seen, decisions_shared=not may_flip) for seen in without_zeros(backward)]
    return judged + _judged(inquiry, backward)


def _judged(inquiry: "_Inquiry", observations: Sequence[Observation]) -> list[Judged]:
    findings = inquiry.findings_of(observations)
    return [
        Judged(seen.key, seen.owner, seen.phase, finding, seen, inquiry.is_exempt(seen))
        for seen, finding in zip(observations, findings, strict=True)
    ]


@dataclass
class _Inquiry:
    replay: Replay
    are_strays: bool
    same_forward: bool
    are_formulas: bool = False
    precedents: Precedents = field(default_factory=Precedents)
    has_fault: bool = False
    has_weighed: bool = False

    def findings_of(self, observations: Sequence[Observation]) -> list[Finding]:
        """Judge in the order of computing, so that the culprit gets its own experiments, and no precedent."""
        cases = [Case(seen, self._computation(seen)) for seen in observations]
        unsettled: dict[tuple[CallId, bool], deque[Case]] = defaultdict(deque)
        for case in cases:
            unsettled[_scope(case.seen)].append(case)
        findings = []
        for case in cases:
            of_its_call = unsettled[_scope(case.seen)]
            while isinstance(answer := self._answer(case), Experiment):
                is_first = _is_costly(case.seen, answer) and not self.has_weighed  # it may spare the rest
                self.has_weighed |= is_first
                self._do(answer, [case.seen] if is_first else self._waiting_with(case, answer, of_its_call))
            of_its_call.popleft()
            self.precedents.add(case, answer)
            self.has_fault |= answer.verdict in FAULTS and not self.is_exempt(case.seen)
            findings.append(answer)
        return findings

    def is_exempt(self, seen: Observation) -> bool:
        return is_exempt(self.replay.tolerance, seen.owner)

    def _rule(self, seen: Observation) -> Rule:
        rule = rule_for(self.replay.tolerance, module_name(seen.owner))
        rule = rule.between_formulas if self.are_formulas else rule
        return rule.between_runs if self.are_strays else rule

    def _computation(self, seen: Observation) -> Hashable:
        call = self.replay.call(seen.owner)
        return call.kind, frozenset(call.ops), self._rule(seen), self.is_exempt(seen)

    def _answer(self, case: Case) -> Finding | Experiment:
        answer = assess(case.seen, self._rule(case.seen), self.replay.pairs)
        if isinstance(answer, Finding):
            return answer
        is_spared = self.has_fault and _is_costly(case.seen, answer)
        return self.precedents.finding_for(case) or (_AFTER_A_FAULT if is_spared else answer)

    def _waiting_with(
        self, first: Case, experiment: Experiment, of_its_call: deque[Case]
    ) -> list[Observation]:
        """The call's tensors that need the same experiment in the same pass, so that one run serves all."""

        def needs(case: Case) -> Hashable:
            return case.seen.phase, case.seen.precision, case.seen.tries(experiment)

        alike = (each for each in of_its_call if needs(each) == needs(first))
        return [each.seen for each in alike if self._answer(each) == experiment]

    def _do(self, experiment: Experiment, waiting: list[Observation]) -> None:
        run = self._trial if experiment.is_trial else self._on_reference
        for seen, result in zip(waiting, run(_scope(waiting[0])[0], experiment, waiting), strict=True):
            seen.experiments.setdefault(experiment.name, []).append(result)

    def _on_reference(
        self, call: CallId, experiment: Experiment, waiting: list[Observation]
    ) -> list[Figures | None]:
        if not self.replay.reference.description.takes_experiments:
            return [None] * len(waiting)
        precision = waiting[0].precision
        request = RunExperiment(
            self.replay.recording,
            call,
            experiment.name,
            [_target(seen) for seen in waiting],
            precision,
            seed=waiting[0].tries(experiment),
            amplitude=experiment.jitter * flipping_amplitude(precision) or None,
            unanchored=self.are_strays,
            same_forward=self.same_forward,
        )
        return self.replay.reference.ask(request)

    def _trial(
        self, call: CallId, experiment: Experiment, waiting: list[Observation]
    ) -> list[Figures | None]:
        """Have both sides run the call on other data. A saved trace can only give results that it kept."""
        first, recording = waiting[0], self.replay.recording
        candidate, reference = self.replay.candidate, self.replay.reference
        part = Path(recording.folder).name
        labels = [json.dumps([part, experiment.name, seen.tries(experiment), seen.key]) for seen in waiting]
        trial = Trial(
            experiment.name,
            seed=first.tries(experiment),
            backward=first.phase == "backward",
            terms=first.window_terms if experiment == SPARSER else first.terms,
            precision=first.precision,
            folder=str(self.replay.scratch / "trial"),
            shared=reference.partners.one_to_one,
        )
        can_try = reference.description.takes_experiments and not first.is_by_value
        if can_try and candidate.risks_callers_device:  # a nudged probability may be above 1
            can_try = reference.ask(RehearseTrial(recording, call, trial))
            shutil.rmtree(trial.folder, ignore_errors=True)
        if can_try and candidate.ask(RecordTrial(recording, call, trial)):
            places = list(map(suspect_places, waiting))
            results = reference.ask(ReplayTrial(recording, call, trial, [s.key for s in waiting], places))
            candidate.answers.update(zip(labels, results, strict=True))
            shutil.rmtree(trial.folder)
        return [candidate.answers.get(label) for label in labels]


def _is_costly(seen: Observation, experiment: Experiment) -> bool:
    """In a narrow dtype a port's error is near its noise, so weighing it takes many runs of the model."""
    return seen.is_by_value and seen.precision.is_narrow and experiment == ELEMENTS


def _scope(seen: Observation) -> tuple[CallId, bool]:
    """Tensors that were paired by value share the experiments on the whole model."""
    return CallId(ROOT, 0) if seen.is_by_value else scope_of(seen.key, seen.owner), seen.key.is_result


def _target(seen: Observation) -> Target:
    dtype = seen.dtype if seen.dtype in FORMATS else "float32"
    return Target(seen.key, seen.phase, dtype, seen.statistics.scales, seen.statistics.rms, screen(seen))
