"""A side's own step, recorded with nothing anchored, and held against another implementation's."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace

import torch

from ..base.recording import Recording, Writer
from ..base.statistics import measure, measure_exact
from ..base.tensors import dtype_name
from ..observe.calls import Call
from ..protocol.keys import STEP, Key
from ..protocol.measurements import Measurement
from ..protocol.messages import Pairing, PairUp
from ..protocol.records import Failure
from ..step.failure import failure_of
from ..step.step import Stepper
from .aligned import Alignment
from .capture import record
from .counterparts import Counterparts
from .pair import problem_between
from .recorder import Recorder
from .replayer import recorded_epsilon_dtype, take_draw

# Next to the largest result of its kind. A gradient whose true value is zero is all error, on its own scale.
_LEAST_SIZE = 1e-3


class _Follower(Recorder):
    """Takes the candidate's constants and the given draws, and nothing else."""

    def __init__(self, candidate: Recording, draws: Recording | None, writer: Writer) -> None:
        super().__init__(writer)
        self._candidate, self._draws = candidate, draws

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self._candidate, call)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        if self._draws:
            take_draw(self._draws, key, tensor)
        super().draw(key, tensor, owner)


def record_own_step(stepper: Stepper, folder: str, draws: Recording | None) -> Failure | None:
    assert stepper.followed
    follower = functools.partial(_Follower, stepper.followed, draws)
    return failure_of(stepper, lambda: record(stepper, folder, stepper.placed.layer_units(), {}, follower))


def pair_up(stepper: Stepper, request: PairUp) -> Pairing:
    assert stepper.followed
    theirs, placed = Recording(request.theirs), stepper.placed
    failure = record_own_step(stepper, request.own, None)
    if failure:
        return Pairing(failure)
    ours = Recording(request.own)
    # Which draw goes where shows only once this side has run, so it then runs again.
    draws = Counterparts(theirs, ours).of_draws(request.micro_batches, placed.micro_batches)
    if draws:
        Alignment(stepper.followed, theirs, ours, draws).write(request.draws)
        failure = record_own_step(stepper, request.own, Recording(request.draws))
        if failure:
            return Pairing(failure)
        ours = Recording(request.own)
    found, unfit = Counterparts(theirs, ours).at_boundaries()
    modules = {name.rpartition(".")[0] for name in placed.partners.derived}
    made = {e["offset"] for key, e in ours.entries.items() if key.role == "output" and key.module in modules}
    found = [replace(each, is_derived=ours.entries[each.key]["offset"] in made) for each in found]
    results = _results_in(theirs, ours, set(placed.partners.compared))
    shapes_differ = any(key.role == "output" and not measured for key, measured in results.items())
    return Pairing(None, _distance(results), shapes_differ, found, draws, unfit, list(ours.calls.values()))


def _results_in(theirs: Recording, ours: Recording, compared: set[str]) -> dict[Key, Measurement | None]:
    """None for a result that one side lacks, or that has another shape there."""
    found: dict[Key, Measurement | None] = {}
    for key in (key for key in {**theirs.entries, **ours.entries} if key.module == STEP):
        first, second = theirs.get(key), ours.get(key)
        if key.role == "param_grad" and key.name not in compared:
            continue
        if first is None or second is None:
            present = second if first is None else first
            is_zero = (
                key.role in ("param_grad", "grad_input")
                and present is not None
                and not bool((present != 0).any())
            )
            if key.role != "buffer" and not is_zero:
                found[key] = None
        elif problem_between(first, second) or (
            key.role == "output" and first.dtype != second.dtype and not first.is_floating_point()
        ):
            found[key] = None
        elif first.is_floating_point():
            found[key] = measure(first, second, dtype_name(first))
        else:
            found[key] = measure_exact(first, second)
    return found


def _distance(results: dict[Key, Measurement | None]) -> float:
    """The largest relative error among them."""
    by_role = defaultdict(list)
    for key, found in results.items():
        if found is None or found.non_finite or found.overflow or found.differing:
            return math.inf
        if not found.exact:
            by_role[key.role].append(found)
    errors = [0.0]
    for kind in by_role.values():
        least = _LEAST_SIZE * max(found.scales[0] for found in kind)
        errors += [max(found.errors.values()) * min(1.0, found.scales[0] / least) for found in kind]
    return max(errors)
