"""A side's own step, recorded with nothing anchored, and held against another implementation's."""

from __future__ import annotations

import functools
import math
import os
import random
from collections import defaultdict
from dataclasses import replace
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from ..base import devices
from ..base.recording import Recording, Writer
from ..base.tensors import dense, digest, flat_float64, is_real, on_cpu
from ..observe.calls import Call
from ..protocol import thresholds
from ..protocol.formats import STATISTICS
from ..protocol.keys import GRADIENT_ROLES, STEP, Key, module_of
from ..protocol.measurements import Counterpart, Measurement
from ..protocol.messages import OtherDraw, Pairing, PairUp
from ..protocol.partners import Partners
from ..protocol.records import Failure
from ..step import workload
from ..step.constants import is_statistic
from ..step.failure import failure_of
from ..step.placed_model import PlacedModel
from ..step.step import Stepper
from .aligned import Alignment
from .capture import record
from .counterparts import Counterparts
from .ledger import recorded_result_pairs
from .pair import statistics_of
from .permuted_draws import Reordering, Subjects, subjects_folder
from .recorder import Recorder
from .replayer import recorded_epsilon_dtype, take_draw


class Follower(Recorder):
    """Records a step that takes only the candidate's epsilons and the given draws, with no anchoring."""

    def __init__(
        self, candidate: Recording, draws: Recording | None, subjects: Subjects | None, writer: Writer
    ) -> None:
        super().__init__(writer)
        self._candidate, self._draws, self._subjects = candidate, draws, subjects
        self._outside_state: object = None
        self._first_draws: dict[object, Key] = {}

    def started(self, call: Call) -> None:
        self._note_outside_draws(call.parent)
        super().started(call)

    def finished(self, call: Call) -> None:
        self._note_outside_draws(call)
        if self._subjects:
            self._subjects.note_end(call.id)
        super().finished(call)

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        if self._subjects and key.role == "input":
            self._subjects.note_input(call.id, tensor)
        super().value(key, tensor, owner, call, seen_as)

    def _note_outside_draws(self, running: Call | None) -> None:
        """Mark the running call if it drew from Python's or numpy's generator, which cannot be shared."""
        numpys: Any = np.random.get_state()
        state = random.getstate(), numpys[1].tobytes(), numpys[2:]
        if running and state != self._outside_state:
            self._writer.note(call=running.id, draws_outside=True)
        self._outside_state = state

    def epsilon_dtype(self, call: Call) -> str | None:
        return recorded_epsilon_dtype(self._candidate, call)

    def operand(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        if self._subjects:
            self._subjects.note_operand(tensor)
        super().operand(key, tensor, owner)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        # A checkpoint draws the same again, from the same state.
        origin = hash(devices.of(tensor.device).random_state()), digest(tensor)
        first = self._first_draws.setdefault(origin, key)
        if self._draws:
            take_draw(self._draws, key, tensor)
        if self._subjects:
            self._subjects.note_draw(key, tensor)
        self._add_draw(key, tensor, first_drawn_as=first)


def record_following(stepper: Stepper, folder: str, keeps_subjects: bool) -> Failure | None:
    """Record a step with the candidate's draws. With their subjects, a third side can reorder those."""
    if not keeps_subjects:
        return _record(stepper, folder, stepper.followed)
    with Writer(subjects_folder(folder)) as writer:
        subjects = Subjects(lambda key, draw, subject: writer.add(key, subject))
        return _record(stepper, folder, stepper.followed, subjects)


def _record(
    stepper: Stepper, folder: str, draws: Recording | None, subjects: Subjects | None = None
) -> Failure | None:
    assert stepper.followed
    follower = functools.partial(Follower, stepper.followed, draws, subjects)
    units, handlers = stepper.placed.layer_units(), [subjects] if subjects else []
    return failure_of(stepper, lambda: record(stepper, folder, units, {}, follower, handlers))


def pair_up(stepper: Stepper, request: PairUp) -> Pairing:
    assert stepper.followed
    theirs, placed = Recording(request.theirs), stepper.placed
    failure = _record(stepper, request.own, None)
    if failure:
        return Pairing(failure)
    ours = Recording(request.own)
    # Which draw goes where shows only once this side has run, so it then runs again.
    draws = Counterparts(theirs, ours).of_draws(request.micro_batches, placed.micro_batches)
    has_draws = any(key.role == "draw" for key in ours.entries)
    if has_draws:
        Alignment(stepper.followed, theirs, ours, draws).write(request.draws)
    if draws:
        folder = subjects_folder(request.theirs)
        reordering = Reordering(Recording(folder), draws) if os.path.isdir(folder) else None
        subjects = Subjects(reordering) if reordering else None
        failure = _record(stepper, request.own, Recording(request.draws), subjects)
        if failure:
            return Pairing(failure)
        ours = Recording(request.own)
        if reordering and reordering.changed:
            draws = [replace(each, is_reordered=each.key in reordering.changed) for each in draws]
            Alignment(stepper.followed, theirs, ours, draws).write(request.draws)
    found, unfit = Counterparts(theirs, ours).at_boundaries()
    operands, numbers = Counterparts(theirs, ours).of_operands(draws)
    modules = {module_of(name) for name in placed.partners.derived}
    made = {e["offset"] for key, e in ours.entries.items() if key.role == "output" and key.module in modules}
    found = [replace(each, is_derived=ours.entries[each.key]["offset"] in made) for each in found]
    results = dict(_results_in(theirs, ours, placed.partners))
    forward = {key: each for key, each in results.items() if key.role not in GRADIENT_ROLES}
    in_operands = max((each.error for each in operands), default=0.0)  # shared draws would hide these
    return Pairing(
        None,
        distance=max(_distance(results, STATISTICS), in_operands),
        forward_distance=max(_distance(forward, ["rms"]), in_operands),
        shapes_differ=any(key.role == "output" and each is None for key, each in results.items()),
        counterparts=[*found, *operands],
        has_draws=has_draws,
        has_other_weights=bool(placed.partners.derived),
        draws=draws,
        other_draws=list(_other_draws(theirs, ours, numbers)),
        kept_gradients=dict(_kept_gradients(theirs, placed)),
        other_statistics=sorted(set(_other_statistics(theirs, ours)) & set(placed.changed_statistics())),
        unfit=unfit,
        calls=list(ours.calls.values()),
    )


def _other_draws(theirs: Recording, ours: Recording, numbers: list[Counterpart]) -> Iterator[OtherDraw]:
    for each in numbers:
        source = each.parts[0]
        first, second = float(theirs[source]), float(ours[each.key])
        if not math.isclose(first, second, rel_tol=thresholds.SAME_PROBABILITY):
            yield OtherDraw(source, first, second)


def _other_statistics(theirs: Recording, ours: Recording) -> Iterator[str]:
    """Our running statistics with no namesake, whose values after the step are not among those of theirs."""

    def lone(side: Recording, other: Recording) -> dict[str, np.ndarray]:
        keys = (
            key for key in side.entries if key.is_result and key.role == "buffer" and key not in other.entries
        )
        return {
            key.name: flat_float64(side[key]).numpy()
            for key in keys
            if is_statistic(key.name) and is_real(side[key])
        }

    pool = np.sort(np.concatenate([np.zeros(0), *lone(theirs, ours).values()]))
    for name, values in lone(ours, theirs).items() if len(pool) else ():
        slack = thresholds.LAST_DIGITS * float(np.abs(values).max(initial=0))
        if (np.searchsorted(pool, values - slack) == np.searchsorted(pool, values + slack, "right")).any():
            yield name


def _kept_gradients(theirs: Recording, placed: PlacedModel) -> Iterator[tuple[str, float]]:
    """The gradient's error for each weight that the sides do not share.

    A reordered weight's gradient must be reordered too, and a scaled one's divided by the factor. Any other
    must only be nonzero on both sides or neither.
    """
    partners = placed.partners
    groups = partners.grouped(dict(placed.model.named_parameters()))
    sides = {
        name: (theirs.get(Key(STEP, 0, "param_grad", name)), workload.gradient_of(name, groups[name], theirs))
        for name in partners.uncompared
        if name in groups
    }
    sizes = {
        name: [0.0 if g is None else float(dense(g).norm()) for g in pair] for name, pair in sides.items()
    }
    least = thresholds.LEAST_SIZE * max((max(pair) for pair in sizes.values()), default=0.0)
    for name, (first, second) in sides.items():
        if name in partners.reordered and first is not None and second is not None:
            first, second = (on_cpu(side).double().reshape(-1).sort()[0] for side in (first, second))
            yield name, float((first - second).norm()) / (max(*sizes[name], least) or 1.0)
        elif partners.scaled.get(name) and first is not None and second is not None:
            first, second = (on_cpu(side).double().reshape(-1) for side in (first, second))
            error = float((first * partners.scaled[name] - second).norm()) / (
                max(sizes[name][1], least) or 1.0
            )
            yield name, error if error > thresholds.ROUNDED_FACTOR else 0.0
        elif not min(sizes[name]) and max(sizes[name]) > least:
            yield name, 1.0


def _results_in(
    theirs: Recording, ours: Recording, partners: Partners
) -> Iterator[tuple[Key, Measurement | None]]:
    """Measure each result. None for one that a side lacks, or that has another shape or dtype there."""
    compared = partners.compared_among(key.name for key in {**theirs.entries, **ours.entries})
    for pair in recorded_result_pairs(theirs, ours):
        key, first = pair.key, pair.recorded
        if key.role == "param_grad" and key.name not in compared:
            continue
        if key.role == "buffer" and first is None:
            continue  # a buffer that one side lacks gets a note, and is no difference
        is_retyped = (
            first is not None and first.dtype != pair.computed.dtype and not first.is_floating_point()
        )
        yield key, None if is_retyped else statistics_of(pair)


def _distance(results: dict[Key, Measurement | None], statistics: Sequence[str]) -> float:
    """The largest relative error among the results. One that is tiny for its role counts less."""
    by_role = defaultdict(list)
    for key, found in results.items():
        if found is None or found.has_one_sided_extremes or found.differing:
            return math.inf
        if not found.exact:
            by_role[key.role].append(found)
    errors = [0.0]
    for kind in by_role.values():
        least = thresholds.LEAST_SIZE * max(found.scales[0] for found in kind)
        errors += [
            each.errors[name] * min(1.0, each.scales[0] / least) for each in kind for name in statistics
        ]
    return max(errors)
