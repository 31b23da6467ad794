"""The driver's requests about one call of a recording. All values are JSON."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any, Callable, Iterator, Sequence

from .base.frames import is_our_failure
from .derivatives import targets
from .diagnosis import blame, isolate
from .experiments import near_ties, noise, rounded, ties, trials
from .passes.single_call import SingleCall
from .protocol.errors import NotRecorded, SetupError
from .protocol.keys import LOSS, ROOT, STEP, CallId, Key


class Experiments:
    def __init__(self, scope: Callable[[str, Sequence[Any]], SingleCall]) -> None:
        """`scope(folder, call)` finds a call in the recording in that folder."""
        self._scope = scope
        self._trial_judge = trials.TrialJudge()

    def noise(self, folder: str, call: list[Any], targets: list[Any], **request: Any) -> list[Any]:
        found: list[Any] = [None] * len(targets)
        with attempt():
            if not request["amplitude"]:
                scope, precision = self._scope(folder, call), request["precision"]
                found = [noise.noise_of_sum(scope, target, precision, request["seed"]) for target in targets]
        # A call that keeps state in objects of its own may repeat only as part of the whole model.
        for outer in dict.fromkeys([tuple(call), (ROOT, 0)] if call[0] != LOSS else [tuple(call)]):
            if None in found:
                with attempt():
                    samples = noise.sample_noise(
                        self._scope(folder, outer), _jittered(call, targets[0]["key"]), targets, **request
                    )
                    found = [earlier or sample for earlier, sample in zip(found, samples)]
        return found

    def near_ties(self, folder: str, call: list[Any], keys: Any, **request: Any) -> list[Any]:
        with attempt():
            scope, wanted = self._scope(folder, call), [Key(*key) for key in keys]
            return near_ties.count_unexplained(scope, _jittered(call, keys[0]), wanted, **request)
        return [None] * len(keys)

    def unconserved_error(self, folder: str, call: list[Any]) -> float | None:
        with attempt():
            return ties.unconserved_error(self._scope(folder, call))
        return None

    def compare_with_rounded(self, folder: str, call: list[Any], keys: Any, **request: Any) -> list[Any]:
        with attempt():
            return rounded.compare_with_rounded(self._scope(folder, call), [Key(*k) for k in keys], **request)
        return [None] * len(keys)

    def record_trial(self, folder: str, call: list[Any], trial: dict[str, Any], into: str) -> bool:
        with attempt():
            trials.record_trial(self._scope(folder, call), trial, into)
            return True
        return False

    def replay_trial(
        self, folder: str, call: list[Any], trial: dict[str, Any], into: str, keys: Any
    ) -> list[Any]:
        with attempt():
            return self._trial_judge.replay(
                self._scope(folder, call), trial, into, [Key(*key) for key in keys]
            )
        return [None] * len(keys)

    def blame_op(self, folder: str, call: list[Any], **request: Any) -> dict[str, Any]:
        with attempt():
            return blame.blame_op(self._scope(folder, call), **request)
        return {}

    def pattern(self, folder: str, call: list[Any], key: list[Any], **request: Any) -> str | None:
        with attempt():
            return isolate.pattern_of(self._scope(folder, call), Key(*key), **request)
        return None

    def module_specimen(self, folder: str, call: list[Any], **request: Any) -> dict[str, Any] | None:
        with attempt():
            return isolate.module_specimen(self._scope(folder, call), **request)
        return None

    def check_derivative_of(self, folder: str, call: list[Any]) -> list[dict[str, Any]]:
        with attempt():
            scope = self._scope(folder, call)
            return targets.check_module(scope.stepper, scope.call, scope.recording)
        return []


def _jittered(call: list[Any], key: list[Any]) -> CallId | None:
    """Any call's ops may have had the last word on a result of the step."""
    return None if Key(*key).module == STEP else CallId(*call)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """A module may refuse to run alone or on other data. The experiment then has no result."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        if os.environ.get("PARITY_RUNNER_DEBUG"):
            raise
        if is_our_failure(error) and not isinstance(error, NotRecorded):
            warnings.warn(
                f"parity_runner itself failed in an experiment; please report this. {error!r}", stacklevel=1
            )
