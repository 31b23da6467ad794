"""Finding the batch dimension of each input and output, for the sides that run in micro-batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ..judge.gaps import gap
from ..sides.sides import Side
from ..worker.protocol.batch_layout import BatchLayout
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import FindBatch, TakeBatchLayout
from .bench import Bench
from .findings import Findings


def share_batch_layout(bench: Bench) -> Findings:
    """Give the layout to all sides, once loaded. If none is found, the batch runs whole and cannot pass."""
    job, candidate = bench.job, bench.candidate
    if candidate.batch_parts.parts == job.reference.micro_batches == 1:
        return Findings()
    stored = candidate.settled.batch_layout if candidate.settled else None
    layout = stored or _found(bench)
    if layout.problem and candidate.settled and not stored and job.micro_batches > 1:
        raise SetupError(f"The trace does not say how its batch was split. {layout.problem} Record it again.")
    bench.batch_layout = TakeBatchLayout(layout)
    candidate.keep(bench.batch_layout)
    for side in (bench.reference, *bench.followers):
        side.keep(bench.batch_layout)
    if not layout.problem:
        return Findings(notes=layout.notes)
    bench.job = candidate.job = replace(
        job, micro_batches=1, reference=replace(job.reference, micro_batches=1)
    )
    detail = f"{_request(bench).key} cannot tell how to split this batch, so it ran whole. {layout.problem}"
    return Findings([gap("forward", "unsplit", detail)])


def _request(bench: Bench) -> FindBatch:
    key, parts = bench.candidate.batch_parts
    return FindBatch(parts, key) if parts > 1 else FindBatch(bench.job.reference.micro_batches)


def _found(bench: Bench) -> BatchLayout:
    request = _request(bench)
    for side in _searchers(bench):
        layout = side.ask(request)
        if not layout.model_raises:
            break
    return layout


def _searchers(bench: Bench) -> Iterator[Side]:
    """The sides to search on, best first. Never the candidate, whose kernels may be wrong."""
    job = bench.job
    with contextlib.suppress(SetupError):
        if job.reference.model and job.micro_batches > 1:
            yield bench.widened()
        elif not bench.reference.description.takes_experiments:
            yield bench.arbiter()
    yield bench.reference
