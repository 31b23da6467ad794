"""How the error of a trial relates to the error that was recorded."""

from __future__ import annotations

import math

import numpy as np
import torch

from ..base.parts import part_of
from ..base.statistics import factor_in, largest_in_bulk, measure
from ..base.tensors import dense, dtype_name
from ..passes.pair import Pair, real_shape
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.measurements import Place


class RecordedError:
    def __init__(self, pair: Pair) -> None:
        self._error, expected = _error_and_truth(pair)
        # Its spots are its worst elements, each with the factor by which it is off.
        ratio = self._error.abs() / expected.abs().add_(_rms(expected) + 1e-300)
        self._spots = ratio.topk(min(thresholds.MOST_SPOTS, len(ratio)))[1]
        factors = self._error[self._spots] / expected[self._spots]
        is_large = ratio[self._spots] >= ratio[self._spots[:1]] * thresholds.NEAR_THE_WORST
        is_telling = is_large & (factors.abs() < thresholds.SPOT_FACTOR)
        self._spots, self._factors = self._spots[is_telling], factors[is_telling]

    def persistence(self, trial: Pair) -> float:
        """The slope of the trial's error on this one: 1 if it stayed, 0 if it was drawn afresh."""
        before, after = self._error, _error_and_truth(trial)[0]
        largest = max(float(before.max()), -float(before.min()))
        if before.shape != after.shape or not largest:
            return 0.0
        # Weighted toward the largest errors, since a fault may sit in a few elements among honest noise.
        weighted = (before / largest).pow_(3)
        return float(torch.dot(weighted, after)) / float(torch.dot(weighted, before))

    def parts_in(self, trial: Pair, places: list[Place]) -> list[dict[str, float]]:
        """In each of these parts: the trial's relative error, its wrong factor, and its slope on this one."""
        shape, found = real_shape(trial.computed), []
        tensors = [each.view(shape) for each in (self._error, *_error_and_truth(trial))]
        for place in places:
            before, after, truth = (part_of(each, place) for each in tensors)
            found.append(
                {
                    "error": float(after.norm()) / (float(truth.norm()) or math.inf),
                    "factor": factor_in(after, truth),
                    "persistence": factor_in(after, before),
                    "filled": int((truth != 0).sum()),
                }
            )
        return found

    def change_in(self, trial: Pair, factor: float) -> dict[str, float]:
        """How far the trial's error is from this one times `factor`, for each of STATISTICS."""
        assert trial.recorded is not None
        error, expected = _error_and_truth(trial)
        change = error - self._error * factor if error.shape == self._error.shape else error * 0
        return measure(expected + change, expected, dtype_name(trial.recorded)).errors

    def spots_in(self, trial: Pair) -> dict[str, float]:
        """Whether the worst elements are off by the same factors on other data.

        The energy of the error that those factors predict, and the part of it that was found. Both are in
        units of the variance of the error that they leave unexplained.
        """
        error, expected = _error_and_truth(trial)
        if error.shape != self._error.shape or not len(self._spots):
            return {"spots_predicted": 0.0, "spots_found": 0.0}
        predicted, found = self._factors * expected[self._spots], error[self._spots]
        error[self._spots] = 0
        variance = _rms(error) ** 2 + (_rms(expected) * _unit_of(trial) / 4) ** 2 + 1e-200
        return {
            "spots_predicted": float(torch.dot(predicted, predicted)) / variance,
            "spots_found": float(torch.dot(predicted, found)) / variance,
        }


def grid_of(values: torch.Tensor) -> tuple[float, int]:
    """The unit round-off of the narrowest format that holds these values, and how many of them differ."""
    sample = values.reshape(-1)[:: values.numel() // thresholds.SAMPLED | 1].double().numpy()
    mantissas = np.frexp(np.unique(np.abs(sample[np.isfinite(sample)])))[0]
    unit = next(2.0**-bits for bits in range(1, 54) if not (np.ldexp(mantissas, bits) % 1).any())
    return unit, len(mantissas)


def median_error(pair: Pair) -> float:
    """Of the elements whose true values are not zero, relative to the tensor's size."""
    error, expected = _error_and_truth(pair)
    present = error[expected != 0].abs()
    return float(present.median()) / _rms(expected) if len(present) and _rms(expected) else 0.0


def is_countable(pair: Pair) -> bool:
    """Whether the true result is integers, not all zero, that the candidate's dtype holds exactly."""
    expected = dense(pair.computed).double()
    whole = bool(((expected - expected.round()).abs() < thresholds.NO_ERROR).all())
    return whole and 0.5 < float(expected.abs().max()) <= 1 / _unit_of(pair)


def _error_and_truth(pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
    assert pair.recorded is not None
    expected = dense(pair.computed).cpu().double().reshape(-1)
    error = pair.recorded.reshape(-1).double() - expected
    largest = largest_in_bulk(pair.recorded, expected)
    if math.isfinite(float(torch.dot(error, error))) and largest == math.inf:
        return error, expected
    # A mask's rounding errors are huge, and say nothing.
    ignored = (expected.abs() > largest) | ~(error.abs() < 1e60)
    return error.masked_fill_(ignored, 0), expected.masked_fill(ignored, 0)


def _rms(values: torch.Tensor) -> float:
    return math.sqrt(float(torch.dot(values, values)) / max(len(values), 1))


def _unit_of(pair: Pair) -> float:
    assert pair.recorded is not None
    return FORMATS[dtype_name(pair.recorded)].unit
