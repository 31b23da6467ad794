"""Running a suspect call on both sides again, with other data, to see what its error does.

same     the recorded data: does the error show when the call is made alone?
nudged   every value moved by a few percent: round-off is then drawn afresh, while a wrong formula
         stays wrong in the same way
sparse   mostly zeros: sums become short, and so does the error of their order
balanced sparse inputs with a mean of zero, so that a variance is a short sum too; a backward pass may
         reuse such sums
integer  only -1, 0 and 1: a sum is then exact in any order, unless it loses terms
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Mapping

import numpy as np
import torch

from ..formats import FORMATS
from ..keys import CallId, Key
from ..record import Recorder
from ..replay import Pair, Replayer
from ..store import Recording, Writer
from ..survey import statistics_of
from ..tensors import dense, on_cpu, overwrite, random_like
from ..workload import state_key
from .scope import Scope

_NUDGE = 2.0**-5  # several steps even of bfloat16
_SHORT_SUM = 8
_EXACT_SUM = 1024  # of random signs stays below 256, up to which bfloat16 counts exactly


def _varied(
    role: str, values: torch.Tensor, trial: dict[str, Any], generator: np.random.RandomState
) -> torch.Tensor:
    if trial["variant"] == "same" or not values.is_floating_point():
        return values
    values, draw = values.double(), random_like(values, generator).double()
    drives_sum = role == ("gradient" if trial["backward"] and trial["variant"] != "balanced" else "input")
    if trial["variant"] == "nudged":
        sizes = values.abs().masked_fill(~(values.abs() < 1e30), 0)
        spread = float((sizes * values.sign()).std()) if values.numel() > 1 else 0.0
        # Moving by more than the spread would wash a large offset out.
        return values + _NUDGE * draw * (sizes.clamp(max=2 * spread) if spread > 0 else sizes)
    if trial["variant"] == "integer":
        whole = (draw * 1.5).round()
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


def _thinned(values: torch.Tensor, share: float, generator: np.random.RandomState) -> torch.Tensor:
    count = values.numel()
    if share >= 1 or count < 2:
        return values
    kept = np.zeros(count)
    kept[generator.randint(0, count, max(int(count * share), min(count // 2, 8)))] = 1
    return values * torch.from_numpy(kept).view(values.shape)


@contextlib.contextmanager
def _parameters_set(
    parameters: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]
) -> Iterator[None]:
    originals = {name: on_cpu(parameters[name]).clone() for name in values}
    try:
        for name, value in values.items():
            overwrite(parameters[name], value)
        yield
    finally:
        for name, value in originals.items():
            overwrite(parameters[name], value)


def record_trial(scope: Scope, trial: dict[str, Any], folder: str) -> None:
    """The candidate's half."""
    generator = np.random.RandomState(trial["seed"])
    parameters = scope.parameters if trial["variant"] in ("nudged", "integer") else {}
    values = {name: _varied("parameter", on_cpu(p), trial, generator) for name, p in parameters.items()}
    with Writer(folder) as writer, _parameters_set(parameters, values):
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
    """The reference's half. It remembers the errors of `same`, to compare those of `nudged` with."""

    def __init__(self) -> None:
        self._call: CallId | None = None
        self._baseline: dict[Key, torch.Tensor] = {}

    def replay(self, scope: Scope, trial: dict[str, Any], folder: str, keys: list[Key]) -> list[Any]:
        recording, parameters = Recording(folder), scope.parameters
        values = {
            name: recording[state_key(name)] for name in parameters if state_key(name) in recording.entries
        }
        found: dict[Key, dict[str, Any]] = {}
        if scope.call_id != self._call:
            self._call, self._baseline = scope.call_id, {}

        def compare(pair: Pair) -> None:
            statistics = statistics_of(pair) if pair.key in keys else None
            if statistics and "rms" in statistics and pair.recorded is not None:
                found[pair.key] = {
                    **statistics,
                    **self._traits(pair, pair.recorded, statistics, trial["variant"]),
                }

        with _parameters_set(parameters, values):
            scope.run(Replayer(recording, compare), trial["backward"], recording=recording)
        return [found.get(key) for key in keys]

    def _traits(
        self, pair: Pair, recorded: torch.Tensor, statistics: dict[str, Any], variant: str
    ) -> dict[str, Any]:
        expected = dense(pair.computed).cpu().double()
        if variant == "integer":
            limit = 1 / FORMATS[str(recorded.dtype).split(".")[-1]].unit
            whole = bool(((expected - expected.round()).abs() < 1e-9).all())
            return {"countable": whole and 0.5 < float(expected.abs().max()) <= limit}
        if variant in ("sparse", "balanced"):
            return {}
        error = (recorded.double() - expected).reshape(-1) / statistics["scales"][2]
        error.masked_fill_(~(error.abs() < 1e60), 0)
        # Errors of masked values are huge and say nothing.
        error.masked_fill_(expected.reshape(-1).abs() > 1e3 * statistics["scales"][2], 0)
        if variant == "same":
            self._baseline[pair.key] = error
            return {}
        before = self._baseline.get(pair.key)
        if before is None or before.shape != error.shape or not float(before.abs().max()):
            return {"persistence": 0.0}
        # Weighted toward the largest errors, since a fault may sit in a few elements among honest noise.
        weighted = (before / float(before.abs().max())) ** 3
        return {"persistence": float(torch.dot(weighted, error)) / float(torch.dot(weighted, before))}
