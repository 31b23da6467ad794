"""Finding modules that fail or change when observed. They then run unwatched, and are judged whole."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Iterable

from ..base.recording import Recording
from ..base.tensors import on_cpu
from ..observe.observer import Listener
from ..protocol import thresholds
from ..protocol.keys import ROOT
from ..protocol.measurements import Measurement
from ..step.failure import failure_of, try_observed_step
from ..step.placed_model import PlacedModel
from ..step.step import Stepper
from .pair import Pair, statistics_of
from .replayer import Replayer


def is_upset(placed: PlacedModel, found: Measurement | None) -> bool:
    """Whether two runs of one side are further apart than two kernels would be."""
    if found is None or found.non_finite or found.differing:
        return True
    return found.rms > min(thresholds.UPSET_UNITS * placed.unit, thresholds.UPSET_AT_MOST)


def leave_raising_modules_alone(stepper: Stepper, observed_run: Callable[[], Any]) -> bool:
    """Stop watching each module that raises only when observed. Returns whether the run then works."""
    placed, before = stepper.placed, set(stepper.placed.unwatched)
    failure = failure_of(stepper, observed_run)
    while failure and ROOT not in placed.unwatched:
        module = failure.call.module
        while module in placed.unwatched:  # it may be the tensors at its boundary that cannot be read
            module = module.rpartition(".")[0]
        _leave_alone(placed, [module])
        failure = failure_of(stepper, observed_run)
    if failure:
        placed.unwatched = before
    return placed.unwatched != before


def leave_alone_as_reference(stepper: Stepper) -> bool:
    """The same after a replay has raised, if observing was the cause and not the recorded values."""

    def observed_run() -> None:
        stepper.run_step(stepper.observer(Listener(), ()))

    if not (stepper.placed.execution.sees_ops and failure_of(stepper, observed_run)):
        return False
    unwatching = replace(stepper, watches_ops=False)
    runs_plainly = not failure_of(unwatching, lambda: unwatching.run_step(None))
    return runs_plainly and leave_raising_modules_alone(stepper, observed_run)


def leave_changed_modules_alone(stepper: Stepper, recording: Recording) -> None:
    """Stop watching modules that always give the recorded values when watched, and never otherwise.

    A fault that strikes in some runs, watched or not, is the model's own.
    """
    unwatching = replace(stepper, watches_ops=False)
    changed = _changed_modules(unwatching, recording)
    if (
        changed
        and _changed_modules(stepper, recording) == []
        and _changed_modules(unwatching, recording) == changed
    ):
        _leave_alone(stepper.placed, changed)


def _changed_modules(stepper: Stepper, recording: Recording) -> list[str] | None:
    """The modules whose results differ in one more run on the recorded inputs. None if that raises."""
    changed: dict[str, None] = {}

    def compare(pair: Pair) -> None:
        if not (pair.problem or pair.key.is_result or pair.owner.module in stepper.placed.unwatched):
            found = statistics_of(pair._replace(computed=on_cpu(pair.computed)))
            changed.update({pair.owner.module: None} if is_upset(stepper.placed, found) else {})

    _, failure = try_observed_step(stepper, Replayer(recording, compare, is_reference=False))
    return None if failure else list(changed)


def _leave_alone(placed: PlacedModel, names: Iterable[str]) -> None:
    """Stop watching these modules and all of their classes, since finding each one would cost a run."""
    kinds = {type(placed.modules[name]) for name in names if name in placed.modules and name != ROOT}
    alike = (name for name, module in placed.modules.items() if type(module) in kinds and name != ROOT)
    placed.unwatched = placed.unwatched.union(names, alike)
