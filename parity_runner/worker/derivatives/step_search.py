"""Checks a backward formula against finite differences: this finds a fault that both sides share.

No one step suits every function. Below the function's own rounding a slope goes missing, and above its kinks
and curves the slope blurs. So steps are tried in turn, until one gives as sharp an answer as the precision
seen so far allows, and a disagreement counts only if no other step explains it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, Sequence

import numpy as np
import torch

from ..protocol import thresholds
from ..protocol.measurements import DerivativeAnswer
from .finite_differences import Line, Probed, StepTrial

PRECISIONS = ("float64", "float32", "float16")


@dataclass(frozen=True)
class LineAnswer:
    """The answer along one line."""

    answer: str
    precision: str
    trial: StepTrial | None = None  # the one that decided


def check_derivative(
    function: Callable[..., Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor], seed: int
) -> list[DerivativeAnswer]:
    """Check the function's derivative by each of the tensors.

    An error that the function or its backward raises at `tensors` themselves is passed on. As in any
    backward pass, parameters that `function` closes over gather a `.grad`.
    """
    results = []
    for index in range(len(tensors)):
        with np.errstate(all="ignore"):  # masks are infinite
            finding = _check(Probed(function, tensors, index), seed % 2**32)
        trial = finding.trial
        error, allowance = (float(trial.error), float(_allowance(trial))) if trial else (0.0, 1.0)
        results.append(DerivativeAnswer(finding.answer, error, allowance, finding.precision))
    return results


def _check(probed: Probed, seed: int) -> LineAnswer:
    """The majority's answer along up to three random lines. One alone may miss a fault, or be unlucky."""
    outputs = probed.values(probed.point)
    movable = _movable(probed, outputs, seed)
    if not movable.any() or not any(output.size for output in outputs):
        return LineAnswer("right", _precision(probed.unit))

    findings: list[LineAnswer] = []
    first_step = None
    for attempt in range(3):
        finding = _search(Line(probed, movable, [seed, probed.index, attempt]), first_step)
        alike = next((earlier for earlier in findings if earlier.answer == finding.answer), None)
        if alike:
            return replace(alike, precision=min(alike.precision, finding.precision, key=PRECISIONS.index))
        findings.append(finding)
        first_step = finding.trial.step if finding.trial else None
    return next(finding for finding in findings if finding.answer == "not_differentiable")


def _movable(probed: Probed, outputs: list[np.ndarray], seed: int) -> np.ndarray:
    """The elements to move: all but infinities and padding, the zeros that get no gradient on purpose."""
    point, random = probed.point, np.random.RandomState(seed)
    gradient = probed.gradient(point, [random.uniform(0.5, 1, output.shape) for output in outputs])
    padding = (point == 0) & (gradient == 0) & point.any()
    return np.isfinite(point) & ~padding


def _search(line: Line, first_step: float | None) -> LineAnswer:
    # A tensor may be tiny beside what it is added to, or vary little about a large offset.
    reach = max(1.0, line.magnitude) / line.size
    usual = thresholds.DERIVATIVE_STEPS
    longer = [reach * step for step in thresholds.LONGER_STEPS if reach * step > 2 * max(usual)]
    steps = sorted([*usual, *longer], key=lambda step: step != first_step)

    trials: list[StepTrial] = []
    finding = LineAnswer("not_differentiable", _precision(line.probed.unit))
    for step in steps:
        trial = line.trial(step)
        if trial is None:
            continue
        trials.append(trial)
        finding = _judge(trials, line.probed.unit)
        sharp = thresholds.SHARP_ALLOWANCE[finding.precision]
        if finding.answer == "right" and finding.trial and _allowance(finding.trial) <= sharp:
            break
    return finding


def _judge(trials: list[StepTrial], unit: float) -> LineAnswer:
    informative = [trial for trial in trials if trial.has_slope or trial.is_flat]
    faults = [trial for trial in informative if not _agrees(trial) and not _is_artefact(trial, trials)]
    if faults:
        enough = thresholds.MOST_MOVED * max(trial.moved for trial in trials)
        resolved = [trial for trial in trials if trial.has_slope and trial.moved >= enough]
        return LineAnswer("wrong", _precision(_rounding(resolved, unit)), min(faults, key=_allowance))

    agreeing = [trial for trial in informative if _agrees(trial)]
    sloped = [trial for trial in agreeing if trial.has_slope]
    if sloped:
        best = min(sloped, key=lambda trial: trial.noise)
        rounding = _rounding(sloped, unit)
        # An error too small for a wrong formula, but too large for the noise, is rounding too.
        if best.error > thresholds.DERIVATIVE_MARGIN * best.noise:
            rounding = max(rounding, best.error)
        return LineAnswer("right", _precision(rounding), best)
    if agreeing:  # the derivative is zero
        return LineAnswer("right", _precision(unit), agreeing[0])
    return LineAnswer(
        "not_differentiable", _precision(_backward_rounding(trials, unit)), min(trials, key=_allowance)
    )


def _allowance(trial: StepTrial) -> float:
    return max(
        thresholds.DERIVATIVE_MARGIN * float(np.hypot(trial.noise, trial.backward_noise)),
        thresholds.FLOAT32_TERM,
    )


def _agrees(trial: StepTrial) -> bool:
    return trial.error <= _allowance(trial)


def _is_artefact(suspect: StepTrial, trials: list[StepTrial]) -> bool:
    """Whether a disagreement comes from its step, and not from the formula."""
    if suspect.step < thresholds.SHORTEST_STEP * suspect.backward_noise:
        return True  # too short for the precision that the backward shows
    can_move_most = any(trial.moved > thresholds.MOST_MOVED for trial in trials)
    if suspect.moved < thresholds.FEW_MOVED and can_move_most and not suspect.has_slope:
        return True  # too short to get past the rounding
    for other in trials:
        if not (_agrees(other) and thresholds.CLEARLY_BETTER * max(other.error, other.noise) < suspect.error):
            continue
        # A long step may have lost the faulty elements to kinks, so it must show the rounding to blame.
        shows_rounding = thresholds.SHOWS_ROUNDING * other.noise * other.step > suspect.error * suspect.step
        if other.step <= max(suspect.step, thresholds.KINK_FREE_STEP) or shows_rounding:
            return True
    return False


def _rounding(trials: list[StepTrial], unit: float) -> float:
    # Kinks and curvature only add to a residual, so the least is the nearest to the rounding itself.
    forward = min((trial.rounding for trial in trials), default=unit)
    return max(forward, _backward_rounding(trials, unit))


def _backward_rounding(trials: list[StepTrial], unit: float) -> float:
    return max(unit, min((trial.backward_noise for trial in trials if trial.backward_noise), default=unit))


def _precision(rounding: float) -> str:
    return next(name for name in PRECISIONS if rounding <= thresholds.MOST_ROUNDING[name])
