"""`check_overwrites` and `check_nans`: faults that show in no difference between the sides."""

from collections.abc import Iterator, Sequence

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...worker.protocol.kernel_checks import MADE, OUTSIDE_DOMAIN, STAGE
from ...worker.protocol.keys import ROOT, CallId
from ...worker.protocol.messages import FindNanSource
from ...worker.protocol.schema import Job
from ..sides.sides import Side
from .findings import Findings
from .replay import Replay

_OVERWRITE, _NAN = "overwrite", "nan"
KERNEL_ROLES = (_OVERWRITE, _NAN)  # of findings that are of no compared tensor, and need no arbiter


def check_kernel(job: Job, replays: Sequence[Replay], reference: Side) -> Findings:
    """`replays` are those of the candidate's recordings, the finest first."""
    judged = [*_overwrites(replays[0]), *(_nans(replays, reference) if job.check_nans else ())]
    return Findings(judged, replay=replays[0])


def _overwrites(layers: Replay) -> Iterator[Judged]:
    runs, model = layers.recorded.runs, CallId(ROOT, 0)
    if failure := runs.failures.get(STAGE):
        detail = f"The model cannot be called twice, to see what it overwrites. {failure.error}"
        yield gap(failure.phase or "forward", "untried", detail)
    for cause, phase, detail in runs.overwrites:
        finding = Finding("mismatch", cause, detail)
        yield Judged.of_call(model, _OVERWRITE, cause, phase, finding, is_exempt(layers.tolerance, model))


def _nans(replays: Sequence[Replay], reference: Side) -> Iterator[Judged]:
    layers, nan = next(
        ((each, each.reply.shared_nan) for each in replays if each.reply.shared_nan), (None, None)
    )
    if not (layers and nan and (nan.share_of_outputs or nan.share_of_gradients)):
        return
    source = reference.ask(FindNanSource(layers.recording))
    if source.kind == OUTSIDE_DOMAIN:
        detail = f"Some inputs lie outside the domain of {source.op}, so both sides have NaNs."
        yield gap(nan.phase, "shared_nan", detail)
    elif source.kind == MADE:
        place = f", first in {source.op}" if source.op else ""
        detail = f"It makes NaNs from finite inputs{place}. That float64 has them too is no excuse."
        finding, exempt = Finding("mismatch", "made_nan", detail), is_exempt(layers.tolerance, nan.owner)
        yield Judged.of_call(nan.owner, _NAN, "results", nan.phase, finding, exempt)
