"""Sides whose insides differ, which is no fault while their results agree.

Two questions take the place of one replay. Does the candidate compute its own formula well? Its own model in
float64, its *twin*, answers that. Are the two formulas the same? The twin and the reference answer that.
"""

from dataclasses import dataclass, replace

from ...judge.combine import Judged, combine
from ...judge.wiped_out import is_wiped_out
from ...launch.workers import WorkerLost
from ...verdicts import PASSES
from ...worker.protocol.errors import SetupError
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.messages import RecordOwnStep
from ..sides.sides import Side
from .cross_checks import CrossChecks
from .findings import Findings
from .inquiry import judge
from .one_sided import one_sided_calls
from .pairing import PairedUp
from .replay import Replay


@dataclass
class Insides:
    direct: Replay  # of the candidate's recording, as it is, by the reference's model
    layers: Replay  # the one that judges the candidate's layers
    paired: PairedUp | None = None
    twin: Side | None = None  # if it is the twin's step that was paired up
    lacks_float64: bool = False
    passes_directly: bool = False

    @property
    def draws(self) -> str | None:
        return self.paired.draws if self.paired else None

    def check_pairing(self) -> Findings:
        return self.paired.report() if self.paired else one_sided_calls(self.direct)


def look_inside(cross: CrossChecks, direct: Replay) -> Insides:
    """Where the direct replay passes, it has shown that the candidate computes well."""
    job, as_it_is = cross.job, Insides(direct, direct)
    if not direct.header.complete:
        return as_it_is
    differ, has_other_bits = (
        cross.insides_may_differ,
        not all(s.has_equal_values for s in direct.observations),
    )
    if (
        differ
        and job.tolerance.policy == "calibrated"
        and (has_other_bits or direct.reference.description.is_arbiter)
    ):
        if by_twin := _by_twin(cross, direct):
            return by_twin
        as_it_is.lacks_float64 = not direct.failure
    if not (differ or _has_other_shapes(direct)) or _passes(direct):
        return as_it_is
    paired = PairedUp(direct, direct.recording.folder, job.micro_batches)
    keeps_own = cross.partners and cross.partners.kept  # buffers, which the direct replay compares
    if paired.reply.failure or (paired.is_one_to_one and not (paired.draws or keeps_own)):
        return as_it_is
    aligned = paired.replayed(direct.of, as_units=True)
    # In one model, the first changed shape is the place to look.
    is_better = not aligned.failure if differ else _passes(aligned)
    return replace(as_it_is, layers=aligned, paired=paired) if is_better else as_it_is


def _by_twin(cross: CrossChecks, direct: Replay) -> Insides | None:
    """None if either model has no float64 form. An old release cannot be kept in float64."""
    candidate, reference = direct.recorded.description, direct.reference.description
    if (
        not (reference.is_arbiter and reference.can_watch_ops and candidate.can_watch_ops)
        or direct.header.quantized
    ):
        return None
    recorded_args = direct.recorded.summary.origin.job.model.args
    if cross.job.load_trace and recorded_args != cross.job.model.args:
        return None  # it would be another model, and arguments from a trace could name code to run
    folder = str(cross.scratch / "twin")
    try:
        twin = cross.twin
        step = twin.ask(RecordOwnStep(direct.recording, folder))
    except (SetupError, WorkerLost):
        return None
    # A kernel that keeps to the candidate's dtype would only be compared with itself.
    is_wider = step.narrowest == "float64" or FORMATS[step.narrowest].unit < direct.coarsest_precision.unit
    if step.failure or not is_wider:
        return None
    paired = PairedUp(direct, folder, cross.job.micro_batches)
    if paired.reply.failure:
        return None
    # The reference has no gradient to hold against that of a weight which it does not share.
    is_covered = not (
        cross.job.backward and cross.partners and set(candidate.trained) - set(cross.partners.compared)
    )
    passes = _passes(direct)
    layers = direct if passes and is_covered else direct.by(twin)
    if layers.failure and not passes:
        return None
    # A pass in which a tensor was too coarse to judge says nothing against a difference in float64.
    is_sharp = (
        not any(is_wiped_out(i.observation, i.finding) for i in _judged(direct) if i.observation)
        if passes
        else False
    )
    return Insides(direct, direct if layers.failure else layers, paired, twin, passes_directly=is_sharp)


def _has_other_shapes(replay: Replay) -> bool:
    return any(seen.problem in ("shape", "dtype") for seen in replay.observations)


def _passes(replay: Replay) -> bool:
    is_whole = not (replay.failure or _has_other_shapes(replay))
    return is_whole and combine(_judged(replay)).verdict in PASSES


def _judged(replay: Replay) -> list[Judged]:
    """The observations keep their experiments, so judging them again costs nothing."""
    return judge(replay, replay.observations)
