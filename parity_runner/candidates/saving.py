"""A live candidate whose trace is kept, for `save_trace`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ..scratch import scratch_folder
from ..worker.protocol import trace
from ..worker.protocol.codec import encoded
from ..worker.protocol.errors import SetupError
from ..worker.protocol.schema import Job
from ..worker.protocol.trace import MANIFEST
from .live import Live


class Saving(Live):
    _saved_bytes = 0

    @classmethod
    def takes(cls, job: Job) -> bool:
        return bool(job.save_trace)

    @classmethod
    def opened(cls, job: Job, scratch: Path, cleanup: contextlib.ExitStack) -> Self:
        candidate = cls(job, cleanup.enter_context(_destination(Path(job.save_trace or ""))))
        cleanup.callback(candidate._seal)
        return candidate

    def _load_alone(self) -> None:
        self.built_weights()  # unused in this job, but a job that loads the trace needs them
        super()._load_alone()

    def finish_step(self) -> None:
        if self.stored:
            trace.save_summary(str(self.folder), self.stored)
            (self.folder / trace.EXPERIMENTS).write_text(encoded(self.answers))

    def _leave(self, earlier: Path) -> None:
        self._saved_bytes += sum(file.stat().st_size for file in earlier.glob("*/*") if file.is_file())
        if self._saved_bytes > self.job.max_trace_gb * 1e9:
            raise SetupError(
                f"The trace passed max_trace_gb={self.job.max_trace_gb:g}. Lower steps or raise the limit."
            )

    def _seal(self) -> None:
        if (self.first_folder / trace.EXPERIMENTS).exists():
            trace.seal(str(self.first_folder))


@contextlib.contextmanager
def _destination(target: Path) -> Iterator[Path]:
    """A folder to record in, which becomes `target` if it is sealed."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SetupError(f"save_trace={target} already exists. Remove it or name another folder.")
    with contextlib.ExitStack() as stack:
        try:
            recorded = stack.enter_context(scratch_folder(target.parent)) / "trace"
        except OSError as error:
            raise SetupError(f"save_trace={target} cannot be written: {error.strerror}.") from None
        try:
            yield recorded
        finally:
            if (recorded / MANIFEST).exists():
                recorded.replace(target)
