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
from ..base.parts import Parts, in_chunks, part_of, relative_errors
from ..base.statistics import LARGEST_ORDINARY, factor_in
from ..base.tensors import copy_in_float64, is_inexact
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
        """It takes over `truth`, which is contiguous."""
        self.target, self.floor, self._unit = target, FORMATS[target.dtype].floor, unit
        self.truth, self.error = truth, torch.empty_like(truth).copy_(recorded).sub_(truth)
        largest = min(FORMATS[target.dtype].largest, LARGEST_ORDINARY)
        self._is_ignored = truth != truth
        for is_ignored, true, error in in_chunks(self._is_ignored, self.truth, self.error):
            is_ignored.copy_(~((error.abs() <= largest) & (true.abs() <= largest)))  # NaNs too
            true.masked_fill_(is_ignored, 0)
            error.masked_fill_(is_ignored, 0)
        self._squares, self.draws = torch.zeros_like(truth), 0
        self._sharing: float | None = None
        self.has_cells = False  # a kernel of the call sorts points into cells or bins

    @property
    def is_as_recorded(self) -> bool:
        """Whether this is the error that the tensor had in the step."""
        rms = float(self.error.norm()) / math.sqrt(self.error.numel()) / self.target.scales[0]
        return self.target.rms / t.REDONE_TIMES <= rms <= t.REDONE_TIMES * self.target.rms + t.NO_ERROR

    @property
    def sharing(self) -> float:
        """How many elements have each true value, on average. Equal values are rounded alike."""
        if self._sharing is None:
            values = self.truth.cpu().numpy()  # numpy sorts ten times as fast
            self._sharing = max(int(np.count_nonzero(values)), 1) / len(np.unique(values))
        return self._sharing

    def add(self, once: torch.Tensor, other: torch.Tensor, gain: float) -> None:
        """A draw of the noise is the difference of two runs, times `gain`."""
        for squares, is_ignored, first, second in in_chunks(self._squares, self._is_ignored, once, other):
            noise = (first - second).mul_(gain)
            squares.add_(noise.masked_fill_(is_ignored | (noise != noise), 0).square_())
        self.draws += 1

    def chunks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """The errors, the true values and the deviations."""
        for error, truth, squares in in_chunks(self.error, self.truth, self._squares):
            own_rounding = truth.abs().add_(self.floor).mul_(self._unit * t.ONE_ROUNDING)
            yield error, truth, torch.max((squares / self.draws).sqrt_(), own_rounding)

    @property
    def each(self) -> torch.Tensor:
        each = torch.empty_like(self.truth)
        for (chunk,), (_, _, deviation) in zip(in_chunks(each), self.chunks()):
            chunk.copy_(deviation)
        return each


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
                values[pair.key] = copy_in_float64(pair.computed)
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
        other = run(jitter_of(2 * size, draws)) if spares_ties else dict(plain)
        for key, each in found.items():
            each.add(once.pop(key), other.pop(key), precision.unit / size)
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
    (size, _, typical), screen, count = found.target.scales, found.target.screen, found.error.numel()
    worst = t.ELEMENT_DEVIATIONS if count <= t.MANY_ELEMENTS else t.RARE_DEVIATIONS
    overall = t.MARGIN + (t.PART_DEVIATIONS - t.MARGIN) / math.sqrt(count)
    peaks, products = [], []
    for error, truth, deviation in found.chunks():
        limit = torch.max(deviation * worst, truth.abs().add_(typical).mul_(screen["bulk"]))
        peaks.append(error.abs().div_(limit).max())
        scale = deviation.clamp(min=size * screen["rms"] / overall)
        error, truth = error / scale, truth / scale
        products.append([error.dot(truth), *(each.dot(each) for each in (error, truth, deviation, scale))])
    along, *energies = (float(sum(each)) for each in zip(*products))
    of_errors, of_truth, of_deviations, of_scales = map(math.sqrt, energies)  # their norms
    figures = {
        "peak": float(torch.stack(peaks).max()),
        "rms": of_errors / math.sqrt(count) / overall,
        "factor": abs(along) / of_truth / of_truth if of_truth else 0.0,
        "chance_factor": t.PART_DEVIATIONS * math.sqrt(found.sharing) / max(of_truth, t.NO_ERROR),
        "deviation": of_deviations / math.sqrt(count) / size,
        "has_cells": found.has_cells,
    }
    is_hopeless = found.draws > 1 and float(found.error.norm()) > t.BEYOND_CHANCE * of_scales
    is_sure = found.draws >= t.FEWEST_NOISE_DRAWS or count > t.MANY
    return figures, is_hopeless or (is_sure and max(figures["peak"], figures["rms"]) <= 1)
