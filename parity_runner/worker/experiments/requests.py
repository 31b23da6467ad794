"""The driver's requests about one call of a recording. All values are JSON."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, Iterator, Sequence

from ..errors import SetupError
from ..keys import LOSS, ROOT, CallId, Key
from . import blame, formulas, isolate, noise, rounded, ties, trials
from .scope import Scope


class Experiments:
    def __init__(self, scope: Callable[[str, Sequence[Any]], Scope]) -> None:
        """`scope(folder, call)` finds a call in the recording in that folder."""
        self._scope = scope
        self._trial_judge = trials.TrialJudge()

    def noise(self, folder: str, call: list[Any], targets: list[Any], **request: Any) -> list[Any]:
        found: list[Any] = [None] * len(targets)
        with _attempt():
            if not request["amplitude"]:
                scope, precision = self._scope(folder, call), request["precision"]
                found = [noise.noise_of_sum(scope, target, precision, request["seed"]) for target in targets]
        # A call that keeps state in objects of its own may repeat only as part of the whole model.
        for outer in dict.fromkeys([tuple(call), (ROOT, 0)] if call[0] != LOSS else [tuple(call)]):
            if None in found:
                with _attempt():
                    samples = noise.sample_noise(
                        self._scope(folder, outer), CallId(*call), targets, **request
                    )
                    found = [earlier or sample for earlier, sample in zip(found, samples)]
        return found

    def unconserved_error(self, folder: str, call: list[Any]) -> float | None:
        with _attempt():
            return ties.unconserved_error(self._scope(folder, call))
        return None

    def compare_with_rounded(self, folder: str, call: list[Any], keys: Any, **request: Any) -> list[Any]:
        with _attempt():
            return rounded.compare_with_rounded(self._scope(folder, call), [Key(*k) for k in keys], **request)
        return [None] * len(keys)

    def record_trial(self, folder: str, call: list[Any], trial: dict[str, Any], into: str) -> bool:
        with _attempt():
            trials.record_trial(self._scope(folder, call), trial, into)
            return True
        return False

    def replay_trial(
        self, folder: str, call: list[Any], trial: dict[str, Any], into: str, keys: Any
    ) -> list[Any]:
        with _attempt():
            return self._trial_judge.replay(
                self._scope(folder, call), trial, into, [Key(*key) for key in keys]
            )
        return [None] * len(keys)

    def blame_op(self, folder: str, call: list[Any], **request: Any) -> dict[str, Any]:
        with _attempt():
            return blame.blame_op(self._scope(folder, call), **request)
        return {}

    def pattern(self, folder: str, call: list[Any], key: list[Any], **request: Any) -> str | None:
        with _attempt():
            return isolate.pattern_of(self._scope(folder, call), Key(*key), **request)
        return None

    def module_specimen(self, folder: str, call: list[Any], **request: Any) -> dict[str, Any] | None:
        with _attempt():
            return isolate.module_specimen(self._scope(folder, call), **request)
        return None

    def check_derivative_of(self, folder: str, call: list[Any]) -> list[dict[str, Any]]:
        with _attempt():
            scope = self._scope(folder, call)
            return formulas.check_module(scope.stepper, scope.call, scope.recording)
        return []


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    """A module may refuse to run alone or on other data. The experiment then has no result."""
    try:
        yield
    except SetupError:
        raise
    except Exception:
        if os.environ.get("PARITY_RUNNER_DEBUG"):
            raise
