"""The differences between unanchored runs. The reference's run may overlap the candidate's recording."""

from typing import Any

from ..sides.recorded_side import RecordedSide
from ..sides.sides import Side
from .replay import Replay

# Bytes in the forward pass's trace. A smaller job has no time to save. In a larger one, memory is the scarcer
# thing, and the sides take turns.
_OVERLAPS = range(100_000_000, 2_000_000_000)


class EndToEnd:
    def __init__(self, candidate: RecordedSide, reference: Side) -> None:
        self._candidate, self._reference = candidate, reference
        self._is_ahead = False
        self._found: dict[str, Any] | None = None

    def begin(self, forward_bytes: int) -> None:
        """Writing the trace keeps one core busy, and the reference can use the others."""
        if forward_bytes in _OVERLAPS and self._reference.setup.device == "cpu":
            self._reference.worker.send("run_ahead", folder=str(self._candidate.folder))
            self._is_ahead = True

    def collect(self) -> None:
        """Once the candidate has finished. The reference need then keep no results through its replay."""
        facts, was_ahead = self._candidate.facts, self._is_ahead
        self._is_ahead, self._found = False, None
        if was_ahead and self._reference.worker.receive() and not facts["failures"]:
            self._found = self._drift()

    def result(self, replay: Replay) -> dict[str, Any]:
        """A run ahead counts unless the replay found that the model needs other conditions."""
        is_as_usual = replay.reply["widened"] == (self._reference.setup.dtype == "float64")
        return self._found if self._found and is_as_usual else self._drift()

    def _drift(self) -> dict[str, Any]:
        return self._reference.ask("drift", folder=str(self._candidate.folder))
