"""The loop in which the judge asks for experiments, and the sides do them."""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...judge.combine import Judged
from ...judge.evidence import Finding, Observation
from ...judge.experiments import Experiment, flipping_amplitude
from ...judge.formulas import OTHER_FORMULA, without_zeros
from ...judge.observations import scope_of
from ...judge.policy import assess, is_exempt, rule_for
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.keys import CallId, module_name
from ...worker.protocol.measurements import Figures
from ...worker.protocol.messages import RecordTrial, ReplayTrial, RunExperiment, Target, Trial
from .replay import Replay


def judge(replay: Replay, observations: Sequence[Observation], are_strays: bool = False) -> list[Judged]:
    """Strays are results of unobserved runs, measured against the recorded run's."""
    same_forward = all(seen.phase == "backward" for seen in observations)
    return _judged(_Inquiry(replay, are_strays, same_forward), observations)


def judge_formulas(replay: Replay) -> list[Judged]:
    """Of a replay in which both sides computed in float64. Other functions have other gradients anyway."""
    inquiry = _Inquiry(replay, are_strays=False, same_forward=False, are_formulas=True)
    observations = replay.observations
    if replay.recorded.summary.loaded.unmatched:  # each side has rounded such weights for itself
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
    groups: dict[tuple[CallId, bool], list[Observation]] = defaultdict(list)
    for seen in observations:
        groups[scope_of(seen.key, seen.owner), seen.key.is_result].append(seen)
    findings: dict[int, Finding] = {}
    for (call, _), group in groups.items():
        findings.update(zip(map(id, group), inquiry.settle(call, group), strict=True))
    return [
        Judged(
            seen.key,
            seen.owner,
            seen.phase,
            findings[id(seen)],
            seen,
            is_exempt(inquiry.replay.tolerance, seen.owner),
        )
        for seen in observations
    ]


@dataclass
class _Inquiry:
    replay: Replay
    are_strays: bool
    same_forward: bool
    are_formulas: bool = False

    def settle(self, call: CallId, observations: list[Observation]) -> list[Finding]:
        """One run of the call serves every tensor that waits for the same experiment."""
        while True:
            answers = [self._assess(seen) for seen in observations]
            wanted = [answer for answer in answers if isinstance(answer, Experiment)]
            if not wanted:
                return [answer for answer in answers if isinstance(answer, Finding)]
            experiment = min(wanted, key=lambda each: (each.is_trial, each.name))  # trials cost the most
            waiting = [
                seen for seen, answer in zip(observations, answers, strict=True) if answer == experiment
            ]
            waiting = [seen for seen in waiting if seen.precision == waiting[0].precision]
            if experiment.is_trial:
                waiting = [seen for seen in waiting if seen.phase == waiting[0].phase]
            results = (self._trial if experiment.is_trial else self._on_reference)(call, experiment, waiting)
            for seen, result in zip(waiting, results, strict=True):
                seen.experiments.setdefault(experiment.name, []).append(result)

    def _assess(self, seen: Observation) -> Finding | Experiment:
        rule = rule_for(self.replay.tolerance, module_name(seen.owner))
        rule = rule.between_formulas if self.are_formulas else rule
        return assess(seen, rule.between_runs if self.are_strays else rule, self.replay.pairs)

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
            seed=max(seen.tries(experiment) for seen in waiting),
            amplitude=experiment.jitter * flipping_amplitude(precision) or None,
            unanchored=self.are_strays,
            same_forward=self.same_forward,
        )
        return self.replay.reference.ask(request)

    def _trial(
        self, call: CallId, experiment: Experiment, waiting: list[Observation]
    ) -> list[Figures | None]:
        """A saved trace has no live side, but may have kept the results."""
        first, recording = waiting[0], self.replay.recording
        candidate, reference = self.replay.recorded, self.replay.reference
        part = Path(recording.folder).name
        labels = [json.dumps([part, experiment.name, seen.tries(experiment), seen.key]) for seen in waiting]
        trial = Trial(
            experiment.name,
            seed=max(seen.tries(experiment) for seen in waiting),
            backward=first.phase == "backward",
            terms=first.terms,
            narrow=first.precision.is_narrow,
            folder=str(self.replay.scratch / "trial"),
            shared=reference.partners.one_to_one if reference.partners else None,
        )
        if reference.description.takes_experiments and candidate.ask(RecordTrial(recording, call, trial)):
            results = reference.ask(ReplayTrial(recording, call, trial, [seen.key for seen in waiting]))
            candidate.answers.update(zip(labels, results, strict=True))
            shutil.rmtree(trial.folder)
        return [candidate.answers.get(label) for label in labels]


def _target(seen: Observation) -> Target:
    dtype = seen.dtype if seen.dtype in FORMATS else "float32"
    return Target(seen.key, seen.phase, dtype, seen.statistics.scales, seen.statistics.rms)
