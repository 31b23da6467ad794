"""`check_overwrites` and `check_nans`: faults that show in no difference between the sides."""

from collections.abc import Iterator

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.gaps import gap
from ...worker.protocol import probes
from ...worker.protocol.kernel_checks import MADE, OUTSIDE_DOMAIN, STAGE
from ...worker.protocol.keys import ROOT, CallId
from ..findings import Findings
from ..step import Step


def check_kernel(step: Step) -> Iterator[Findings]:
    yield Findings([*_overwrites(step), *(_nans(step) if step.job.check_nans else ())], shown_in=step.layers)


def _overwrites(step: Step) -> Iterator[Judged]:
    runs = step.candidate.runs
    if failure := runs.failures.get(STAGE):
        detail = f"The model cannot be called twice, to see what it overwrites. {failure.error}"
        yield gap(failure.phase or "forward", "untried", detail)
    for cause, phase, detail in runs.overwrites:
        yield step.finding(CallId(ROOT, 0), "overwrite", cause, phase, Finding("mismatch", cause, detail))


def _nans(step: Step) -> Iterator[Judged]:
    examined = step.layers if step.layers.reply.shared_nan else step.examined[-1]
    nan = examined.reply.shared_nan
    if not (nan and (nan.share_of_outputs or nan.share_of_gradients)):
        return
    source = step.reference.ask(probes.NAN_SOURCE.of(examined.recording))
    if source.kind == OUTSIDE_DOMAIN:
        detail = f"Some inputs lie outside the domain of {source.op}, so both sides have NaNs."
        yield gap(nan.phase, "shared_nan", detail)
    elif source.kind == MADE:
        place = f", first in {source.op}" if source.op else ""
        detail = f"It makes NaNs from finite inputs{place}. That float64 has them too is no excuse."
        yield step.finding(nan.owner, "nan", "results", nan.phase, Finding("mismatch", "made_nan", detail))
