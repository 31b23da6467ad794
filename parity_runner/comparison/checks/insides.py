"""Sides whose insides differ, which is no fault while their results agree.

Two questions take the place of one replay. Does the candidate compute its own formula well? Its own model in
float64, its *twin*, answers that. Are the two formulas the same? The twin and the reference answer that.
"""

from dataclasses import dataclass, replace

from ...judge.combine import Judged, combine
from ...judge.formulas import OTHER_FORMULA, assess_other_draw, is_same
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...launch.workers import WorkerLost
from ...wording import counted, number
from ...worker.protocol.errors import SetupError
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.keys import SIZE_OF
from ...worker.protocol.messages import Pairing, RecordOwnStep
from ...worker.protocol.records import Runs
from ..names import named_call
from ..sides.recorded_side import RecordedSide
from ..sides.sides import Side, implementations_differ
from .cross_checks import CrossChecks
from .findings import Findings
from .inquiry import judge, judge_formulas
from .one_sided import one_sided_calls
from .pairing import PairedUp
from .replay import Replay

_PASSES = ("identical", "round_off", "nondeterministic")
_NO_FLOAT64 = (
    "The two formulas could not be compared in float64, so a difference between them shows only if it is "
    "beyond the candidate's round-off."
)
_TRY_EVAL = "The formulas were compared only up to the first draw that could not be shared. Try mode=eval."


@dataclass
class Insides:
    direct: Replay  # of the candidate's recording, as it is, by the reference's model
    layers: Replay  # the one that judges the candidate's layers
    paired: PairedUp | None = None
    twin: Side | None = None  # if it is the twin's step that was paired up
    lacks_float64: bool = False

    @property
    def draws(self) -> str | None:
        return self.paired.draws if self.paired else None

    def check_pairing(self) -> Findings:
        return self.paired.report() if self.paired else one_sided_calls(self.direct)

    def check_formulas(self) -> Findings:
        if self.twin is None or self.paired is None:
            return Findings(notes=[_NO_FLOAT64] if self.lacks_float64 else [])
        pairing = self.paired.reply
        if drawn := _other_draws(self.direct, pairing):
            return Findings(drawn, replay=self.layers)
        distance = pairing.distance
        if is_same(distance):
            note = f"The formulas are the same: in float64 the results agree to {number(distance)}."
            if any(each.is_parameter for each in self.direct.recorded.summary.loaded.unmatched):
                note += " That is with the present values of the weights that have no partner."
            return Findings(lead_note=note)
        replay = _replay_of_twin(self.direct, self.twin, self.paired)
        judged = [replace(item, role="formula") for item in judge_formulas(replay)]
        if replay.failure:
            detail = f"In float64 the results differ by {number(distance)}, and that could not be placed."
            judged.append(gap("forward", "unplaced", detail))
        passes = all(item.finding.verdict in _PASSES for item in judged if item.counts)
        if passes:
            return Findings(judged, lead_note=_on_small_differences(replay, judged), replay=replay)
        if self.layers is self.direct:  # the candidate itself agrees, so it is the twin that is wrong
            return Findings(notes=[_NO_FLOAT64])
        is_random = any(item.finding.cause == "unshared_draw" for item in judged)
        return Findings(judged, lead_note=_TRY_EVAL if is_random else None, replay=replay)


def look_inside(cross: CrossChecks, direct: Replay) -> Insides:
    """Where the direct replay passes, it has shown that the candidate computes well."""
    job, as_it_is = cross.job, Insides(direct, direct)
    if not direct.header.complete:
        return as_it_is
    differ, has_other_bits = (
        implementations_differ(job),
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
    keeps_constants = cross.partners and cross.partners.constants  # which the direct replay compares
    if paired.reply.failure or (paired.is_one_to_one and not (paired.draws or keeps_constants)):
        return as_it_is
    aligned = direct.of(paired.aligned(as_units=True))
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
    recorded_args = direct.recorded.summary.origin.job["model"]["args"]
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
    layers = direct if _passes(direct) else direct.by(twin)
    return None if layers.failure else Insides(direct, layers, paired, twin)


def _has_other_shapes(replay: Replay) -> bool:
    return any(seen.problem in ("shape", "dtype") for seen in replay.observations)


def _passes(replay: Replay) -> bool:
    """The observations keep their experiments, so judging them again costs nothing."""
    is_whole = not (replay.failure or _has_other_shapes(replay))
    return is_whole and combine(judge(replay, replay.observations)).verdict in _PASSES


def _other_draws(direct: Replay, pairing: Pairing) -> list[Judged]:
    """A tensor's size also differs behind any other difference, which is then the one to look for."""
    return [
        Judged.of_call(draw.key.call, "draw", draw.key.name, "forward", assess_other_draw(draw, pairing))
        for draw in pairing.other_draws
        if (is_same(pairing.distance) or not draw.argument.startswith(SIZE_OF))
        and not is_exempt(direct.tolerance, draw.key.call)
    ]


def _replay_of_twin(direct: Replay, twin: Side, paired: PairedUp) -> Replay:
    candidate = direct.recorded.summary
    # A script could not give a weight with no partner the values that it had.
    recipe = None if candidate.loaded.unmatched else twin.description.recipe
    summary = candidate._replace(
        side=replace(twin.description, recipe=recipe), runs=Runs(candidate.runs.input_gradients)
    )
    return replace(
        direct,
        recorded=RecordedSide(direct.recorded.folder, twin, summary),
        recording=paired.aligned(as_units=False),
        keep_in=None,
        judged_as=candidate.side,
    )


def _on_small_differences(replay: Replay, judged: list[Judged]) -> str | None:
    differing = [item for item in judged if item.finding.cause == OTHER_FORMULA]
    if not differing:
        return "The formulas are the same: in float64 each call agrees to within round-off."
    first = next((item for item in differing if item.finding.verdict == "round_off"), None)
    if first is None or first.observation is None:  # they are all exempt, and noted as such
        return None
    others = {item.owner.module for item in differing if item.phase == first.phase} - {first.owner.module}
    size, dtype = first.observation.statistics.rms, first.observation.precision.dtype
    return (
        f"The formulas differ by {number(size)} in the {first.phase} pass of "
        f"{named_call(replay.calls, first.owner)}, which is below {dtype} round-off."
        + (f" They differ in {counted(len(others), 'other module')} too." if others else "")
    )
