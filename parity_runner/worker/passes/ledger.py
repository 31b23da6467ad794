"""Checking that every result of a step (outputs, gradients, state) is a value that has been judged.

A recorded run's results are paired with the reference's at the end of its replay. The reference has gone on
from the recorded values, so they are equal unless something happened after the last comparison. Any other run
has the same results as a recorded one, or is measured against it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Iterator, Mapping

import torch

from ..base.recording import Recording
from ..base.statistics import differing_signs
from ..base.tensors import dense, dtype_name, is_strided, on_cpu
from ..observe.results import Results, chain_end
from ..protocol.formats import FORMATS
from ..protocol.keys import CallId, Key
from ..protocol.measurements import TensorRow
from .pair import Pair, pair_of_results, statistics_of


def result_pairs(recording: Recording, results: Results) -> Iterator[Pair]:
    unread = {**recording.header.unread, **results.unread}
    recorded_keys = [key for key in recording.entries if key.is_result and results.could_have(key)]
    for key in dict.fromkeys([*results.tensors, *recorded_keys]):
        recorded, computed = recording.get(key), results.tensors.get(key)
        if key.role == "parameter":
            initial = results.initial_parameter(key.name)
            recorded, computed = (initial if side is None else side for side in (recorded, computed))
        entry = recording.entries.get(key)
        owner = CallId(*entry["owner"]) if entry else results.owner_of(key)
        pair = pair_of_results(key, owner, recorded, computed)
        # Only a missing gradient or output is reported here. One-sided state is reported on loading.
        absence_matters = key.phase == "backward" or (
            key.role in ("output", "text") and key.name not in unread
        )
        if pair and (pair.recorded is not None or (absence_matters and not recording.header.is_assembled)):
            yield pair


def is_accounted_for(pair: Pair, recording: Recording, tells_zeros_apart: bool) -> bool:
    """Whether both sides still have the value that was judged last, or that both were given."""
    if pair.problem or pair.recorded is None:
        return False
    if pair.key.role in ("output", "text") and chain_end(pair.key) not in recording.entries:
        return False  # an array, a number, or a tensor that no boundary showed
    if not is_strided(pair.computed):  # the reference cannot take a sparse value, and has kept its own
        return bool(recording.entries.get(pair.key, {}).get("alias"))
    recorded, computed = pair.recorded, dense(pair.computed).cpu()
    if recorded.is_floating_point():
        narrower = max(recorded, computed, key=lambda side: FORMATS[dtype_name(side)].unit).dtype
        recorded, computed = recorded.to(narrower), computed.to(narrower)
        if tells_zeros_apart and differing_signs(recorded, computed):
            return False
    else:
        recorded, computed = recorded.long(), computed.long()
    if torch.equal(recorded, computed):
        return True
    return bool(((recorded == computed) | ((recorded != recorded) & (computed != computed))).all())


class Strays:
    """The results of unobserved runs that are not the recorded run's. The worst of each is kept, as a row."""

    def __init__(self, recording: Recording, digests: Mapping[Key, str]) -> None:
        self._recording, self._digests = recording, digests
        self.rows: dict[Key, TensorRow] = {}

    def add(self, run: str, results: Results, digests: Mapping[Key, str], all_gradients: bool) -> None:
        """Add one run's differing results. Without `all_gradients`, it took fewer inputs' gradients."""
        keys = {key for key in {*digests, *self._digests} if digests.get(key) != self._digests.get(key)}
        keys -= {key for key in keys if key.role == "grad_input" and key not in digests and not all_gradients}
        for pair in result_pairs(self._recording, results) if keys else ():
            if pair.key in keys:
                self._keep(row_of_stray(pair, run))

    def _keep(self, row: TensorRow) -> None:
        better, worse = sorted((self.rows.get(row.key, row), row), key=_size)
        if better.statistics and worse.statistics:
            largest: dict[str, Any] = {
                name: max(error, better.statistics.errors[name])
                for name, error in worse.statistics.errors.items()
            }
            worse.statistics = replace(worse.statistics, **largest)
        self.rows[row.key] = worse


def recorded_result_pairs(first: Recording, second: Recording) -> Iterator[Pair]:
    """Pair the results of two recordings. If only one has a result, the pair's `recorded` is None."""
    for key in {**first.entries, **second.entries}:
        if key.is_result:
            owner = CallId(*(first.entries.get(key) or second.entries[key])["owner"])
            pair = pair_of_results(key, owner, first.get(key), second.get(key))
            if pair:
                yield pair


def results_apart(judged: Recording, other: Recording) -> list[TensorRow]:
    """A row for each result that differs between two recorded runs."""
    pairs = recorded_result_pairs(judged, other)
    rows = [row_of_stray(pair, "another recording") for pair in pairs if pair.recorded is not None]
    return [row for row in rows if not (row.statistics and row.statistics.identical)]


def row_of_stray(pair: Pair, run: str) -> TensorRow:
    """A row for a stray result. The recorded run has been judged already, and so acts as the reference."""
    stray = on_cpu(pair.computed)
    judged = stray if pair.recorded is None else pair.recorded
    return TensorRow(
        pair.key,
        pair.owner,
        pair.phase,
        problem="in_some_runs" if pair.recorded is None else pair.problem,
        shape=list(stray.shape),
        reference_shape=list(judged.shape),
        dtype=None if pair.problem == "extra" else dtype_name(stray),  # only the recorded run has it
        reference_dtype=dtype_name(judged),
        statistics=statistics_of(pair._replace(recorded=stray, computed=judged)),
        run=run,
    )


def _size(row: TensorRow) -> float:
    found = row.statistics
    if not found or found.has_one_sided_extremes:
        return math.inf
    return found.differing if found.exact else max(found.errors.values())
