"""The reference's own run, with nothing anchored. It may overlap the candidate's recording."""

from collections.abc import Callable

from ..candidates.candidate import Candidate
from ..sides.sides import Side
from ..worker.protocol.messages import CompareEndToEnd, Differences, FreeRunSetting, RunAhead
from .replay import Replay

# The sizes of the forward pass's trace, in bytes, at which the reference runs during the recording. A smaller
# job would save no time, and a larger one needs the memory.
_OVERLAPS = range(100_000_000, 2_000_000_000)


class FreeRun:
    def __init__(self, candidate: Candidate, reference: Side) -> None:
        self._candidate, self._reference = candidate, reference
        self._usual = FreeRunSetting(str(candidate.folder), True, widens=reference.setup.dtype == "float64")
        self._run_ahead: Callable[[], bool] | None = None
        self._found: Differences | None = None

    def begin(self, forward_bytes: int) -> None:
        """Start the run early, if it pays: writing the trace uses one core, and leaves the others idle."""
        if forward_bytes in _OVERLAPS and self._reference.setup.device == "cpu":
            self._run_ahead = self._reference.worker.send(RunAhead(self._usual))

    def finish_early_run(self) -> bool:
        """Wait for the early run, if there is one. Returns whether its results can be used."""
        reply, self._run_ahead = self._run_ahead, None
        return bool(reply and reply())

    def collect(self) -> None:
        """Compare the early run once the candidate has finished, to free its memory before the replay."""
        runs = self._candidate.runs
        if self.finish_early_run() and not (runs.failures or runs.unwatched):
            self._found = self._reference.ask(CompareEndToEnd(self._usual))

    def forget(self) -> None:
        """The early run no longer holds."""
        self._found = None

    def setting(self, replay: Replay, draws: str | None) -> FreeRunSetting:
        return FreeRunSetting(
            self._usual.trace, replay.recording.input_gradients, replay.reply.widened, draws
        )

    def differences(self, replay: Replay, draws: str | None) -> Differences:
        """The reference's early run is reused, unless the replay needed other conditions."""
        needed = self.setting(replay, draws)
        if self._found and needed == self._usual:
            return self._found
        return self._reference.ask(CompareEndToEnd(needed))
