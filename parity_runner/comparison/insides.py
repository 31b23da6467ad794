"""Comparing sides whose inner tensors differ, such as two implementations. Only the results must agree.

Two questions take the place of one replay. Does the candidate compute its own formula well? Its own model in
float64 answers that. Are the two formulas the same? That widened model and the reference answer that.
"""

from dataclasses import dataclass, replace

from ..judge.combine import combine
from ..judge.formulas import shows_the_difference
from ..judge.wiped_out import is_wiped_out
from ..launch.workers import WorkerLost
from ..sides.sides import Side
from ..verdicts import PASSES
from ..worker.protocol.errors import SetupError
from ..worker.protocol.formats import FORMATS
from ..worker.protocol.messages import RecordStep
from .bench import Bench
from .examine import Examination
from .pairing.calls import PairedUp


@dataclass
class Insides:
    direct: Examination  # the reference's replay of the candidate's recording as it is
    layers: Examination  # the replay chosen to judge the candidate's layers
    paired: PairedUp | None = None
    widened: Side | None = None  # the candidate's model in float64, if its step was the one paired up
    lacks_float64: bool = False
    passes_directly: bool = False

    @property
    def draws(self) -> str | None:
        return self.paired.draws if self.paired else None

    @property
    def is_judged_by_own_model(self) -> bool:
        return self.layers.reference is self.widened


def look_inside(bench: Bench, direct: Examination) -> Insides:
    """Choose the replay that judges the candidate's layers: the direct one, wherever that passes."""
    job, as_it_is = bench.job, Insides(direct, direct)
    if not direct.header.complete or direct.header.is_partial:
        return as_it_is
    differ = bench.insides_may_differ
    can_tell = direct.has_other_values or direct.reference.description.is_arbiter
    if differ and job.tolerance.layer_policy == "calibrated" and can_tell:
        if by_own_model := _by_own_model(bench, direct):
            return by_own_model
        as_it_is.lacks_float64 = not direct.failure
    if not (differ or _has_other_shapes(direct)) or _passes(direct):
        return as_it_is
    paired = bench.correspondence.of_calls(direct, direct.recording.folder)
    keeps_own = bench.correspondence.kept  # unshared buffers, which the direct replay would compare
    if paired.reply.failure or (paired.is_one_to_one and not (paired.draws or keeps_own)):
        return as_it_is
    aligned = paired.replayed(direct.of, as_units=True)
    # With one model on both sides, a changed shape is a fault unless the aligned replay passes.
    is_better = not aligned.failure if differ else _passes(aligned)
    return replace(as_it_is, layers=aligned, paired=paired) if is_better else as_it_is


def _by_own_model(bench: Bench, direct: Examination) -> Insides | None:
    """Bring in the candidate's own model in float64. None if either model cannot run so, or torch is old."""
    candidate, reference = direct.candidate.description, direct.reference.description
    can_widen = reference.is_arbiter and reference.can_watch_ops and candidate.can_watch_ops
    if not can_widen or direct.header.quantized or not direct.candidate.is_the_jobs_model:
        return None
    folder = str(bench.scratch / "widened")
    into = direct.recording._replace(folder=folder)
    may_be_permuted = not bench.correspondence.compares_all_of(candidate.state)
    try:
        widened = bench.widened()
        step = widened.ask(RecordStep(into, follows=direct.recording, keeps_subjects=may_be_permuted))
    except (SetupError, WorkerLost):
        return None
    # A kernel that keeps to the candidate's dtype would only be compared with itself.
    is_wider = step.narrowest == "float64" or FORMATS[step.narrowest].unit < direct.coarsest_precision.unit
    if step.failure or not is_wider:
        return None
    paired = bench.correspondence.of_calls(direct, folder)
    if paired.reply.failure:
        return None
    is_covered = not bench.job.backward or bench.correspondence.compares_all_of(candidate.trained)
    # Where nothing is anchored, each experiment takes a whole step.
    is_plain = bench.correspondence.names_fail and shows_the_difference(paired.reply, direct.observations)
    passes = not is_plain and _passes(direct)
    layers = direct if passes and is_covered else direct.by(widened)
    if layers.failure and not passes:
        return None
    # A direct pass outweighs a difference in float64 only if no tensor was too coarse to judge.
    is_sharp = passes and not any(
        is_wiped_out(i.observation, i.finding) for i in direct.judged if i.observation
    )
    return Insides(direct, direct if layers.failure else layers, paired, widened, passes_directly=is_sharp)


def _has_other_shapes(replay: Examination) -> bool:
    return any(seen.problem in ("shape", "dtype") for seen in replay.observations)


def _passes(replay: Examination) -> bool:
    is_whole = not (replay.failure or _has_other_shapes(replay))
    return is_whole and combine(replay.judged).verdict in PASSES
