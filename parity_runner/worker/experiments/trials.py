"""Running a suspect call on both sides again, with other data, to see what its error does."""

from __future__ import annotations

import numpy as np
import torch

from ..base.parts import part_of
from ..base.recording import Recording, Writer
from ..base.tensors import holding, on_cpu
from ..passes.pair import Pair, real_shape, statistics_of
from ..passes.recorder import Recorder
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.keys import SUMS_A_BAG, CallId, Key
from ..protocol.measurements import Figures, Place
from ..protocol.messages import ReplayTrial, Trial
from ..protocol.thresholds import RESCALING
from ..step.workload import state_key
from .recurrence import RecordedError, grid_of, is_countable, median_error
from .trial_data import VARIANTS, evenly_spread, varied


def record_trial(scope: SingleCall, trial: Trial) -> None:
    """The candidate's half of a trial: vary the call's data, run it, and record it."""
    generator = np.random.RandomState(trial.seed)
    handed = scope.handed_parameters
    parameters = {**(scope.parameters if VARIANTS[trial.variant].varies_parameters else {}), **handed}
    parameters = {name: p for name, p in parameters.items() if trial.shared is None or name in trial.shared}
    values = {
        name: varied("input" if name in handed else "parameter", on_cpu(parameter), trial, generator)
        for name, parameter in parameters.items()
    }
    # A bag adds one gradient again for each repeat of a token, so zeros alone leave that sum long.
    spreads_tokens = VARIANTS[trial.variant].shortens_sums and SUMS_A_BAG in scope.call.ops

    def change(role: str, given: torch.Tensor) -> torch.Tensor:
        if spreads_tokens and given.dtype in (torch.int32, torch.int64):
            return evenly_spread(given, generator)
        return varied(role, given, trial, generator)

    with Writer(trial.folder) as writer, holding(parameters, values):
        for name, parameter in parameters.items():
            writer.add(state_key(name), parameter)
        seeds = scope.run(Recorder(writer), trial.backward, change=change)
        for name, seed in seeds.items():
            writer.add(scope.call.key("seed", name), seed)


class RecordedErrors:
    """A cache of the original errors of one call, since that call's trials come one after another."""

    def __init__(self) -> None:
        self._scope: tuple[Recording, CallId] | None = None
        self._errors: dict[Key, RecordedError] = {}

    def of(self, scope: SingleCall, keys: list[Key], backward: bool) -> dict[Key, RecordedError]:
        if self._scope != (scope.recording, scope.call_id):
            self._scope, self._errors = (scope.recording, scope.call_id), {}

        def keep(pair: Pair) -> None:
            if pair.key in keys and not pair.problem:
                self._errors[pair.key] = RecordedError(pair)

        if any(key not in self._errors for key in keys):
            scope.run(Replayer(scope.recording, keep), backward)
        return self._errors


def _after_nudge(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    assert pair.recorded is not None
    grid, grid_values = grid_of(pair.recorded)
    return {
        "grid": grid,
        "grid_values": grid_values,
        "persistence": before.persistence(pair),
    }


def _on_integers(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    return {"countable": is_countable(pair), **before.spots_in(pair)}


def _after_rescaling(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    return {"change": before.change_in(pair, RESCALING)}


def _on_ordinary_values(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    return {"median": median_error(pair)}


def _in_parts(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    return {"parts": before.parts_in(pair, places)}


def _in_parts_with_their_digits(pair: Pair, before: RecordedError, places: list[Place]) -> Figures:
    assert pair.recorded is not None
    found, recorded = _in_parts(pair, before, places), pair.recorded.reshape(real_shape(pair.computed))
    for figures, place in zip(found["parts"], places):
        values = part_of(recorded, place)
        figures.update(grid=grid_of(values)[0], present=int((values != 0).sum()))
    return found


# Every trial gives the fields of a Measurement. These also relate its error to the recorded one.
_MORE_FIGURES = {
    "nudged": _after_nudge,
    "integer": _on_integers,
    "rescaled": _after_rescaling,
    "parts_nudged": _in_parts,
    "parts_ordinary": _in_parts,
    "parts_rescaled": _in_parts_with_their_digits,
    "parts_integer": _in_parts,
    "ordinary": _on_ordinary_values,
}


def replay_trial(scope: SingleCall, request: ReplayTrial, recorded: RecordedErrors) -> list[Figures | None]:
    """The reference's half of a trial: replay the candidate's recording of it, and measure each key."""
    trial, keys, places = request.trial, request.keys, dict(zip(request.keys, request.places))
    recording, parameters = Recording(trial.folder), {**scope.parameters, **scope.handed_parameters}
    values = {name: recording[state_key(name)] for name in parameters if state_key(name) in recording.entries}
    more_figures = _MORE_FIGURES.get(trial.variant)
    before = recorded.of(scope, keys, trial.backward) if more_figures else {}
    found: dict[Key, Figures] = {}

    def compare(pair: Pair) -> None:
        statistics = statistics_of(pair) if pair.key in keys else None
        # Without the recorded error, a fault that stays would look as if it were drawn afresh.
        if statistics and not statistics.exact and (pair.key in before or not more_figures):
            more = more_figures(pair, before[pair.key], places[pair.key]) if more_figures else {}
            found[pair.key] = {**vars(statistics), **more}

    with holding(parameters, values):
        scope.run(Replayer(recording, compare), trial.backward, recording=recording)
    return [found.get(key) for key in keys]
