"""The answer to each probe in `protocol/probes.py`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, TypeVar

from .base.recording import Recording
from .derivatives import targets
from .passes import capture
from .passes.dropouts import list_dropouts
from .passes.effect import effects_on_outputs, inherited_errors
from .passes.fresh_draws import list_draws
from .passes.nan_source import source_of_nans
from .passes.other_choices import explained_by_choice
from .passes.overflows import calls_that_overflow
from .passes.shares import shares_of_divergence
from .protocol import probes as p
from .protocol.kernel_checks import NanSource
from .protocol.keys import CallId, Key
from .protocol.measurements import Draws, Dropout, InheritedError
from .protocol.messages import DerivativeCheck
from .protocol.probes import RunProbe
from .protocol.schema import Determinism
from .protocol.tokens import LayerShare
from .session import Session
from .setup import switches
from .step.failure import attempt

Reply = TypeVar("Reply")
Answer = Callable[[Session, RunProbe[Any]], Reply]
ANSWERS: dict[str, Answer[Any]] = {}


def _answers(probe: p.Probe[Reply]) -> Callable[[Answer[Reply]], None]:
    return lambda answer: ANSWERS.update({probe.activity: answer})


def _attempts(probe: p.Probe[Reply | None]) -> Callable[[Answer[Reply]], None]:
    """Register an answer that gives None if the model raises."""

    def register(answer: Answer[Reply]) -> None:
        def attempted(session: Session, request: RunProbe[Any]) -> Reply | None:
            with attempt():
                return answer(session, request)
            return None

        _answers(probe)(attempted)

    return register


@_attempts(p.VARIES_WHEN_STRICT)
def _varies_when_strict(session: Session, request: RunProbe[Any]) -> bool:
    with switches.applied(replace(session.placed.setup, determinism=Determinism())):
        return capture.varies(session.stepper(request.recording.input_gradients))


@_answers(p.CALLS_WITH_USUAL_KERNELS)
def _calls_with_usual_kernels(session: Session, request: RunProbe[Any]) -> list[CallId]:
    recorded = session.own_call(request.recording, request.call)
    with switches.applied(session.placed.setup.with_usual_kernels):
        return capture.calls_with_other_ops(recorded.stepper, recorded.calls)


@_answers(p.OVERFLOWS)
def _overflows(session: Session, request: RunProbe[Any]) -> list[CallId]:
    truth = request.recording
    return calls_that_overflow(session.stepper(truth.input_gradients), Recording(truth.folder))


@_answers(p.OWN_DROPOUTS)
def _own_dropouts(session: Session, request: RunProbe[Any]) -> list[Dropout] | None:
    return list_dropouts(session.stepper())


@_answers(p.DROPOUTS)
def _dropouts(session: Session, request: RunProbe[Any]) -> list[Dropout] | None:
    return list_dropouts(session.finished_replay(request.recording).stepper)


@_attempts(p.DRAWS)
def _draws(session: Session, request: RunProbe[Any]) -> Draws:
    return list_draws(session.finished_replay(request.recording).stepper)


@_answers(p.NAN_SOURCE)
def _nan_source(session: Session, request: RunProbe[Any]) -> NanSource:
    return source_of_nans(session.stepper(request.recording.input_gradients))


@_attempts(p.OWN_GRADIENTS)
def _own_gradients(session: Session, request: RunProbe[Any]) -> list[str]:
    stepper = replace(session.finished_replay(request.recording).stepper, input_gradients=False)
    stepper.run_step(None, with_state=False)
    weights = session.placed.model.named_parameters()
    return [session.placed.partners.name_of(name) for name, weight in weights if weight.grad is not None]


@_attempts(p.EFFECTS)
def _effects(session: Session, request: RunProbe[Any]) -> list[float]:
    replay = session.finished_replay(request.recording)
    return effects_on_outputs(replay.stepper, replay.recording, request.keys)


@_attempts(p.INHERITED_ERRORS)
def _inherited_errors(session: Session, request: RunProbe[Any]) -> list[InheritedError]:
    replay = session.finished_replay(request.recording)
    return inherited_errors(replay.stepper, replay.recording)


@_attempts(p.SHARES)
def _shares(session: Session, request: RunProbe[Any]) -> list[LayerShare]:
    replay = session.finished_replay(request.recording)
    return shares_of_divergence(replay.stepper, replay.recording)


@_attempts(p.OTHER_CHOICES)
def _other_choices(session: Session, request: RunProbe[Any]) -> list[Key]:
    return explained_by_choice(session.replayed_call(request.recording, request.call), request.keys)


@_answers(p.DERIVATIVES)
def _derivatives(session: Session, request: RunProbe[Any]) -> list[DerivativeCheck]:
    replay, exempt = session.finished_replay(request.recording), session.placed.job.derivatives_exempt
    checks = targets.check_custom_functions(replay.stepper, replay.custom_uses, exempt)
    if session.placed.job.derivatives == "all":
        checks += targets.check_modules(replay.stepper, replay.calls.calls, replay.recording, exempt, checks)
    return checks


@_attempts(p.DERIVATIVES_OF_CALL)
def _derivatives_of_call(session: Session, request: RunProbe[Any]) -> list[DerivativeCheck]:
    scope = session.replayed_call(request.recording, request.call)
    return targets.check_module(scope.stepper, scope.call, scope.recording)
