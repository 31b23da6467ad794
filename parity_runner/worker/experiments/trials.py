"""Running a suspect call on both sides again, with other data, to see what its error does.

same     the recorded data: does the error show when the call is made alone?
nudged   every value moved by a few percent: round-off is then drawn afresh, while a wrong formula
         stays wrong in the same way
sparse   mostly zeros: sums become short, and so does the error of their order
balanced sparse inputs with a mean of zero, so that a variance is a short sum too; a backward pass may
         reuse such sums
coarse   every value cut to three bits, which no narrowing of operands can harm
integer  only -1, 0 and 1: a sum is then exact in any order, unless it loses terms
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..base.recording import Recording, Writer
from ..base.tensors import holding, on_cpu, random_like
from ..passes.pair import Pair, statistics_of
from ..passes.recorder import Recorder
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.keys import CallId, Key
from ..step.workload import state_key
from .recurrence import RecordedError, grid_of, is_countable

_NUDGE = 2.0**-5  # several steps even of bfloat16
_SHORT_SUM = 8
_EXACT_SUM = 1024  # of random signs stays below 256, up to which bfloat16 counts exactly


def _varied(
    role: str, values: torch.Tensor, trial: dict[str, Any], generator: np.random.RandomState
) -> torch.Tensor:
    if trial["variant"] == "same" or not values.is_floating_point():
        return values
    values = values if values.dtype == torch.float64 else values.float()
    drives_sum = role == ("gradient" if trial["backward"] and trial["variant"] != "balanced" else "input")
    if trial["variant"] == "nudged":
        return _nudged(values, generator)
    if trial["variant"] == "coarse":
        mantissa, exponent = np.frexp(values.numpy())
        return torch.from_numpy(np.asarray(np.ldexp(np.trunc(mantissa * 8) / 8, exponent))).view(values.shape)
    if trial["variant"] == "integer":
        whole = random_like(values, generator).mul_(1.5).round_()
        return (
            _thinned(whole, _EXACT_SUM / trial["terms"], generator)
            if drives_sum and trial["narrow"]
            else whole
        )
    share = min(0.25, _SHORT_SUM / trial["terms"])
    boost = 2.0 ** min(6, round(-math.log2(share) / 2))  # so that a bias does not swamp what is left
    if not drives_sum:
        return values
    thinned = _thinned(values, share, generator) * boost
    if trial["variant"] == "sparse" or not values.dim():
        return thinned
    return thinned - torch.from_numpy(np.roll(thinned.numpy(), 1, int(np.argmax(tuple(values.shape)))))


def _nudged(values: torch.Tensor, generator: np.random.RandomState) -> torch.Tensor:
    sample = values.reshape(-1)[:: values.numel() // 4093 | 1].double().numpy()
    ordinary = sample[np.abs(sample) < 1e30]
    # Moving by more than the spread would wash a large offset out.
    reach = 2 * float(ordinary.std()) if len(ordinary) else 0.0
    steps = values.abs().clamp_(max=reach or 1e30).mul_(random_like(values, generator).to(values.dtype))
    return steps.mul_(_NUDGE).add_(values)


def _thinned(values: torch.Tensor, share: float, generator: np.random.RandomState) -> torch.Tensor:
    count = values.numel()
    if share >= 1 or count < 2:
        return values
    kept = np.zeros(count, np.float32)
    kept[generator.randint(0, count, max(int(count * share), min(count // 2, 8)))] = 1
    return values * torch.from_numpy(kept).view(values.shape).to(values.dtype)


def record_trial(scope: SingleCall, trial: dict[str, Any], folder: str) -> None:
    """The candidate's half."""
    generator = np.random.RandomState(trial["seed"])
    parameters = scope.parameters if trial["variant"] in ("nudged", "coarse", "integer") else {}
    values = {name: _varied("parameter", on_cpu(p), trial, generator) for name, p in parameters.items()}
    with Writer(folder) as writer, holding(parameters, values):
        for name, parameter in parameters.items():
            writer.add(state_key(name), parameter)
        seeds = scope.run(
            Recorder(writer),
            trial["backward"],
            change=lambda role, given: _varied(role, given, trial, generator),
        )
        for name, seed in seeds.items():
            writer.add(scope.call.key("seed", name), seed)


class TrialJudge:
    """The reference's half. It keeps one call's recorded errors, to compare those of its trials with."""

    def __init__(self) -> None:
        self._scope: tuple[Recording, CallId] | None = None
        self._recorded_errors: dict[Key, RecordedError] = {}

    def replay(self, scope: SingleCall, trial: dict[str, Any], folder: str, keys: list[Key]) -> list[Any]:
        recording, parameters, variant = Recording(folder), scope.parameters, trial["variant"]
        values = {
            name: recording[state_key(name)] for name in parameters if state_key(name) in recording.entries
        }
        if variant in ("nudged", "integer"):
            self._remember(scope, keys, trial["backward"])
        found: dict[Key, dict[str, Any]] = {}

        def compare(pair: Pair) -> None:
            statistics = statistics_of(pair) if pair.key in keys else None
            if not statistics or "rms" not in statistics:
                return
            found[pair.key], before = statistics, self._recorded_errors.get(pair.key)
            if variant == "integer":
                statistics.update(before.spots_in(pair) if before else {}, countable=is_countable(pair))
            if variant == "nudged":
                statistics["grid"], statistics["grid_values"] = grid_of(pair)
                statistics["persistence"] = before.persistence(pair) if before else 0.0

        with holding(parameters, values):
            scope.run(Replayer(recording, compare), trial["backward"], recording=recording)
        return [found.get(key) for key in keys]

    def _remember(self, scope: SingleCall, keys: list[Key], backward: bool) -> None:
        if self._scope != (scope.recording, scope.call_id):
            self._scope, self._recorded_errors = (scope.recording, scope.call_id), {}

        def keep(pair: Pair) -> None:
            if pair.key in keys and not pair.problem:
                self._recorded_errors[pair.key] = RecordedError(pair)

        if any(key not in self._recorded_errors for key in keys):
            scope.run(Replayer(scope.recording, keep), backward)
