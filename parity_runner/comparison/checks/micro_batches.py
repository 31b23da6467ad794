"""Having one side find where the batch lies, for all that run it in parts."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...judge.gaps import gap
from ...worker.protocol.batch_layout import BatchLayout
from ...worker.protocol.errors import SetupError
from ...worker.protocol.messages import FindBatch, TakeBatchLayout
from ..sides.sides import Side
from .cross_checks import CrossChecks
from .findings import Findings


def share_batch_layout(cross: CrossChecks, reference: Side) -> Findings:
    """Once the sides have loaded. If the batch is not found, the job runs it whole, and cannot pass."""
    job, candidate = cross.job, cross.candidate
    if job.micro_batches == job.reference.micro_batches == 1:
        return Findings()
    stored = None if candidate.side else candidate.summary.loaded.batch_layout
    layout = stored or _found(cross, reference)
    if layout.problem and not (candidate.side or stored or job.micro_batches == 1):
        raise SetupError(f"The trace does not say how its batch was split. {layout.problem} Record it again.")
    cross.batch_layout = TakeBatchLayout(layout)
    for side in filter(None, [candidate.side, reference, *cross.followers]):
        side.keep(cross.batch_layout)
    if not layout.problem:
        return Findings(notes=layout.notes)
    cross.job = replace(job, micro_batches=1, reference=replace(job.reference, micro_batches=1))
    detail = f"micro_batches cannot tell how to split this batch, so it ran whole. {layout.problem}"
    return Findings([gap("forward", "unsplit", detail)])


def _found(cross: CrossChecks, reference: Side) -> BatchLayout:
    job = cross.job
    request = FindBatch(job.micro_batches if job.micro_batches > 1 else job.reference.micro_batches)
    for side in _searchers(cross, reference):
        layout = side.ask(request)
        if not layout.model_raises:
            break
    return layout


def _searchers(cross: CrossChecks, reference: Side) -> Iterator[Side]:
    """The model that is split, in float64 if it can be. The candidate's own kernels are on trial."""
    job = cross.job
    with contextlib.suppress(SetupError):
        if job.reference.model and job.micro_batches > 1:
            yield cross.twin
        elif not reference.description.takes_experiments:
            yield cross.arbiter_of(reference)
    yield reference
