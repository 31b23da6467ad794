"""How far round-off moves each element of a tensor, and how the recorded error compares with that.

The call runs under a jitter that includes the roundings inside its kernels. Each element's deviation is the
root mean square of its moves. Draws go on only while some error is beyond what they show.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Callable, Dict, Iterator, Optional, Tuple

import numpy as np
import torch

from ..arithmetic.jitter import Jitter
from ..arithmetic.kernel_jitter import KernelJitter, Spreads
from ..arithmetic.kernel_rules import WITH_CELLS
from ..base.parts import Parts, part_of, relative_errors
from ..base.statistics import LARGEST_ORDINARY, factor_in
from ..base.tensors import dense, is_inexact
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol import thresholds as t
from ..protocol.formats import FORMATS
from ..protocol.keys import Key
from ..protocol.measurements import Figures
from ..protocol.messages import RunExperiment, Target
from .noise import alone_or_in_the_model, sum_of_shares
from .registry import experiment


class Deviations:
    """One tensor's true values and recorded error, and the noise that was drawn for it so far."""

    def __init__(self, target: Target, recorded: torch.Tensor, truth: torch.Tensor, unit: float) -> None:
        self.target, self.floor = target, FORMATS[target.dtype].floor
        error = recorded.to(truth.device).double() - truth
        largest = min(FORMATS[target.dtype].largest, LARGEST_ORDINARY)
        self._is_ignored = ~((error.abs() <= largest) & (truth.abs() <= largest))  # NaNs too
        self.truth, self.error = (each.masked_fill(self._is_ignored, 0) for each in (truth, error))
        self._own_rounding = (self.truth.abs() + self.floor) * (unit * t.ONE_ROUNDING)
        self._squares, self.draws = torch.zeros_like(truth), 0
        self.has_cells = False  # a kernel of the call sorts points into cells or bins

    @property
    def is_as_recorded(self) -> bool:
        """Whether this is the error that the tensor had in the step."""
        rms = float(self.error.norm()) / math.sqrt(self.error.numel()) / self.target.scales[0]
        return self.target.rms / t.REDONE_TIMES <= rms <= t.REDONE_TIMES * self.target.rms + t.NO_ERROR

    def add(self, noise: torch.Tensor) -> None:
        self._squares.add_(noise.masked_fill_(self._is_ignored | (noise != noise), 0).square_())
        self.draws += 1

    @property
    def each(self) -> torch.Tensor:
        return torch.max((self._squares / self.draws).sqrt_(), self._own_rounding)


Run = Callable[[Optional[Jitter]], Dict[Key, torch.Tensor]]  # gives the targets' values
Weigh = Callable[[Deviations], Tuple[Figures, bool]]  # gives the figures so far, and whether they are final


class _AllSeen(BaseException):
    """Ends a pass early. A model's own handlers do not catch it."""


def _calling(scope: SingleCall, request: RunExperiment) -> Run:
    may_stop = scope.recording.header.is_by_value and not request.backward  # the call is the whole model

    def run(jitter: Jitter | None) -> dict[Key, torch.Tensor]:
        values = {}

        def keep(pair: Pair) -> None:
            if pair.key in request.keys and not pair.problem and is_inexact(pair.computed):
                values[pair.key] = dense(pair.computed).double().clone()
                if may_stop and len(values) == len(request.keys):
                    raise _AllSeen

        replayer = Replayer(scope.recording, keep, jitter.at_boundary if jitter else None)
        with suppress(_AllSeen):
            scope.run(replayer, request.backward, jitter.within if jitter else None)
        return values

    return run


def _adding(scope: SingleCall, request: RunExperiment) -> Run:
    def run(jitter: Jitter | None) -> dict[Key, torch.Tensor]:
        sums = {key: sum_of_shares(scope, key, jitter) for key in request.keys}
        return {key: total for key, total in sums.items() if total is not None}

    return run


def _drawing(
    scope: SingleCall, request: RunExperiment, run: Run, spares_ties: bool
) -> Iterator[dict[Key, Deviations]]:
    """Yields after 1, 2, 4 and more draws. A target that `run` does not repeat is left out.

    With `spares_ties`, a draw is the difference of two runs that break exact ties alike.
    """
    targets, precision = {target.key: target for target in request.targets}, request.precision
    size, plain = scope.stepper.placed.gentle_jitter, run(None)
    is_aligned = scope.recording.header.is_aligned
    call = None if is_aligned else request.jittered_call
    found = {key: Deviations(targets[key], scope.recording[key], plain[key], precision.unit) for key in plain}
    found = {key: each for key, each in found.items() if each.is_as_recorded}
    spreads: Spreads = {}

    def jitter_of(size: float, seed: int) -> Jitter:
        return KernelJitter(call, precision, size, seed, spreads).sparing(is_aligned)

    for draws in range(1, t.MOST_NOISE_DRAWS + 1 if found else 0):
        once = run(jitter_of(size, draws))
        other = run(jitter_of(2 * size, draws)) if spares_ties else plain
        for key, each in found.items():
            each.add((once[key] - other[key]).mul_(precision.unit / size))
            each.has_cells = any(family in WITH_CELLS for family, _ in spreads)
        if not draws & (draws - 1):
            yield found


def _weighed(
    scope: SingleCall, request: RunExperiment, weigh: Weigh, spares_ties: bool
) -> list[Figures | None]:
    def sample(run: Run) -> list[Figures | None]:
        figures = _until_settled(_drawing(scope, request, run, spares_ties), weigh)
        return [figures.get(key) for key in request.keys]

    of_sums = sample(_adding(scope, request))
    return alone_or_in_the_model(scope, lambda outer: sample(_calling(outer, request)), of_sums)


def _until_settled(draws: Iterator[dict[Key, Deviations]], weigh: Weigh) -> dict[Key, Figures]:
    figures: dict[Key, Figures] = {}
    settled: set[Key] = set()
    for found in draws:
        for key in set(found) - settled:
            figures[key], is_settled = weigh(found[key])
            settled.update([key] if is_settled else ())
        if len(settled) == len(found):
            break
    return figures


@experiment("parts")
def weigh_parts(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """The parts whose error is beyond both the screen and their own deviation, the furthest first."""
    return _weighed(scope, request, _of_parts, spares_ties=False)


def _of_parts(found: Deviations) -> tuple[Figures, bool]:
    parts, target = Parts(found.truth.shape), found.target
    sizes, absolute, noise = (parts.rms(each) for each in (found.truth, found.error, found.each))
    errors = relative_errors(absolute, sizes, found.floor)
    deviations = np.where(sizes > t.HAS_TRUE_VALUES * absolute, noise / (sizes + found.floor), 0.0)
    excess = errors / np.maximum(t.PART_SCREEN * target.screen["rms"], t.PART_DEVIATIONS * deviations)
    # A channel goes before its slice in one sample if it is as wrong, and after it if it only dilutes that.
    ranks, beyond = (excess > 1) * excess * parts.counts**0.25, []
    for position in [int(each) for each in np.argsort(-ranks)[: t.MOST_PARTS] if ranks[each]]:
        place = parts.place(position)
        beyond.append(
            {
                "place": place,
                "error": float(errors[position]),
                "deviation": float(deviations[position]),
                "factor": factor_in(part_of(found.error, place), part_of(found.truth, place)),
                "of_whole": float(absolute[position]) / target.scales[0],
            }
        )
    is_clear = found.draws >= t.FEWEST_NOISE_DRAWS and excess.max() > t.PART_DEVIATIONS
    typical = float(np.median(np.where(deviations > 0, deviations, 1.0)))
    return {"beyond": beyond, "noisiest": float(deviations.max()), "typical": typical}, not beyond or is_clear


@experiment("elements")
def weigh_elements(scope: SingleCall, request: RunExperiment) -> list[Figures | None]:
    """The errors in units of each element's own deviation."""
    return _weighed(scope, request, _of_elements, spares_ties=True)


def _of_elements(found: Deviations) -> tuple[Figures, bool]:
    """An error within the screen needs no explaining, so no deviation counts as less than that allows."""
    error, truth, deviation, screen = found.error, found.truth, found.each, found.target.screen
    (size, _, typical), count = found.target.scales, error.numel()
    worst = t.ELEMENT_DEVIATIONS if count <= t.MANY_ELEMENTS else t.RARE_DEVIATIONS
    overall = t.MARGIN + (t.PART_DEVIATIONS - t.MARGIN) / math.sqrt(count)
    peak = error.abs() / torch.max(deviation * worst, (truth.abs() + typical) * screen["bulk"])
    scale = deviation.clamp(min=size * screen["rms"] / overall)
    error, truth = error / scale, truth / scale
    sharing = max(int((truth != 0).sum()), 1) / len(found.truth.unique())  # equal values are rounded alike
    figures = {
        "peak": float(peak.max()),
        "rms": float(error.norm()) / math.sqrt(count) / overall,
        "factor": abs(factor_in(error, truth)),
        "chance_factor": t.PART_DEVIATIONS * math.sqrt(sharing) / max(float(truth.norm()), t.NO_ERROR),
        "deviation": float(deviation.norm()) / math.sqrt(count) / size,
        "has_cells": found.has_cells,
    }
    is_hopeless = found.draws > 1 and float(found.error.norm()) > t.BEYOND_CHANCE * float(scale.norm())
    is_sure = found.draws >= t.FEWEST_NOISE_DRAWS or count > t.MANY
    return figures, is_hopeless or (is_sure and max(figures["peak"], figures["rms"]) <= 1)
