"""Whether a job has the memory and the disk to finish, and what would fit if it has not.

Each estimate is the least that the job can need if every trained weight gets a gradient. To refuse a job
that could have finished would be worse than to let one run out.
"""

import bisect
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from ..worker.protocol.errors import SetupError
from ..worker.protocol.footprint import can_page
from ..worker.protocol.records import Size
from ..worker.protocol.schema import Job, Setup
from .sides import Sides, interpreters_of

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_BYTES = {"float64": 8, "float32": 4}  # and at least 2 for any other
_ADVISED_SHARE = 0.8  # the share of the free room that an advised job may take
_COPIES_IN_FREE_TRAINING = 4  # the reference, the free one and its twins


class Room(NamedTuple):
    """In bytes. A GPU's own memory is left out: running out of it is a clear error, and ends no process."""

    memory: float
    disk: float

    @classmethod
    def here(cls, folder: Path) -> "Room":
        memory = psutil.virtual_memory().available
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        memory = min(memory, int(limit)) if limit.isdigit() else memory
        return cls(memory + psutil.swap_memory().free, shutil.disk_usage(folder).free)

    def holds(self, need: "Room") -> bool:
        return need.memory <= self.memory and need.disk <= self.disk


def builds_in_turn(job: Job) -> bool:
    """Whether a large reference can store the weights and let go of them before the candidate builds."""
    is_same_build = len(set(interpreters_of(job))) == 1 and job.imports == job.reference.imports
    return is_same_build and not (job.reference.model or job.load_trace) and _pages(job)


def need_of(job: Job, size: Size) -> Room:
    candidate = _Held(0, 0) if job.load_trace else _held(job, job, size, pages=False)
    reference = _held(job.reference, job, size, _pages(job))
    if job.trains_freely:
        reference = reference._replace(always=reference.always * _COPIES_IN_FREE_TRAINING)
    running = candidate.always + reference.always + max(candidate.in_a_pass, reference.in_a_pass)
    building = size.built_bytes * (1 if builds_in_turn(job) or job.load_trace else 2)
    return Room(max(building, running), 0 if job.load_trace else _trace_bytes(job, size))


def refuse_what_cannot_finish(job: Job, size: Size, room: Room) -> None:
    need = need_of(job, size)
    if room.holds(need):
        return
    lacking = [
        f"at least {_in_bytes(needed)} of {name}, where {_in_bytes(free)} is free"
        for name, needed, free in zip(("memory", "disk for its trace"), need, room, strict=True)
        if needed > free
    ]
    ways = list(_what_would_fit(job, size, room))
    advice = f" This may fit: {'; or '.join(ways)}." if ways else ""
    needs = ", and ".join(lacking)
    raise SetupError(f"With {_amount(size.weights)} weights, this job needs {needs}.{advice}")


class RoomCheck:
    def __init__(self, job: Job, sides: Sides, scratch: Path) -> None:
        """Measure the free room, so call this before the sides take any memory."""
        self._job, self._sides, self._room, self._has_rehearsed = job, sides, Room.here(scratch), False

    def check(self, size: Size) -> None:
        refuse_what_cannot_finish(self._job, size, self._room)

    def rehearse(self) -> None:
        """Estimate the job's size on the meta device, once, and check it. That costs a few seconds."""
        size, self._has_rehearsed = None if self._has_rehearsed else self._sides.rehearse(), True
        if size:
            self.check(size)


class _Held(NamedTuple):
    always: float
    in_a_pass: float


def _pages(job: Job) -> bool:
    return can_page(job.reference, job)


def _held(side: Setup, job: Job, size: Size, pages: bool) -> _Held:
    """The bytes that a side holds. Activations are freed as gradients arrive, so only the larger counts."""
    if side.device != "cpu":
        return _Held(0, 0)
    width, paged = _BYTES.get(side.dtype, 2), size.paged * pages
    kept = max((size.trained - paged) * width, size.saved * _activation_bytes(side)) * job.backward
    # The widened weight, its gradient, and the recorded gradient that takes that one's place.
    one_layer = size.largest * width * (3 if job.backward and size.trained else 1) if paged else 0
    return _Held((size.weights - paged) * width, max(kept, one_layer))


def _activation_bytes(side: Setup) -> int:
    return 2 if side.autocast else _BYTES.get(side.dtype, 2)


def _trace_bytes(job: Job, size: Size) -> float:
    """The weights, each output with its gradient, and the gradients of the recorded and the plain run."""
    width = _BYTES.get(job.dtype, 2)
    gradients = size.trained * width * (1 + job.end_to_end) * job.backward
    activations = size.activations * _activation_bytes(job) * (2 if job.backward and size.trained else 1)
    return size.weights * min(width, _BYTES.get(job.reference.dtype, 2)) + gradients + activations


def _what_would_fit(job: Job, size: Size, room: Room) -> Iterator[str]:
    """Yield changes that would make the job fit. The estimates are low, so activations count twice."""

    def fits(job: Job, size: Size) -> bool:
        likely = replace(size, activations=size.activations * 2, saved=size.saved * 2)
        return Room(*(free * _ADVISED_SHARE for free in room)).holds(need_of(job, likely))

    def with_batch(count: int) -> Size:
        activations, saved = (
            each * count // (size.batch_size or 1) for each in (size.activations, size.saved)
        )
        return replace(size, activations=activations, saved=saved)

    def with_share(thousandths: int) -> Size:
        """Fewer layers of the same width."""
        counts = {n: value * thousandths // 1000 for n, value in vars(size).items() if n != "batch_size"}
        return Size(**{**counts, "largest": min(size.largest, counts["weights"])})

    batches = range(1, size.batch_size or 1)
    if batch := bisect.bisect(batches, False, key=lambda count: not fits(job, with_batch(count))):
        yield f"batch_size={batch}"
    for key, value in (("end_to_end", False), ("backward", False), ("dtype", "bfloat16")):
        if fits(replace(job, **{key: value}), size):  # type: ignore[arg-type]
            yield f"{key}={str(value).lower()}"
    if share := bisect.bisect(range(1, 1000), False, key=lambda each: not fits(job, with_share(each))):
        yield f"fewer layers, with up to {_amount(with_share(share).weights)} weights"


def _in_bytes(size: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit / 10:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"


def _amount(count: int) -> str:
    for size, name in ((1e9, "billion"), (1e6, "million")):
        if count >= size:
            return f"{count / size:.1f} {name}"
    return f"{count:,}"
