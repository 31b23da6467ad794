"""Sides whose insides differ, which is no fault while their results agree.

Two questions take the place of one replay. Does the candidate compute its own formula well? Its own model in
float64 answers that. Are the two formulas the same? The two models in float64 answer that.
"""

from dataclasses import replace
from functools import cached_property

from ...config.schema import Job
from ...judge.combine import Judged, combine
from ...judge.formulas import OTHER_FORMULA, is_same
from ...judge.gaps import gap
from ...launch.workers import WorkerLost
from ...wording import counted, number
from ...worker.protocol.errors import SetupError
from ...worker.protocol.formats import FORMATS
from ...worker.protocol.messages import RecordOwnStep
from ...worker.protocol.records import Runs
from ..names import named_call
from ..sides.recorded_side import RecordedSide
from ..sides.sides import Side
from .cross_checks import CrossChecks
from .findings import Findings
from .inquiry import judge, judge_formulas
from .one_sided import one_sided_calls
from .pairing import PairedUp
from .replay import Replay

_NO_FLOAT64 = (
    "The two formulas could not be compared in float64, so a difference between them shows only if it is "
    "beyond the candidate's round-off."
)


def implementations_differ(job: Job) -> bool:
    return job.reference.model is not None or job.micro_batches != job.reference.micro_batches


class Insides:
    def __init__(self, cross: CrossChecks, direct: Replay) -> None:
        """`direct` is the replay of the candidate's recording by the reference's model."""
        self._cross, self._job, self._direct = cross, cross.job, direct
        self._wants_float64 = implementations_differ(self._job) and self._job.tolerance.policy == "calibrated"
        self._paired: PairedUp | None = None
        self._twin: Side | None = None  # the candidate's model in float64, once its step is paired up
        self.layers = direct  # the replay that judges the candidate's layers
        self.formulas: Replay | None = None  # the one that placed a difference between the formulas

    def settle(self) -> None:
        """Where the direct replay passes, it has shown that the candidate computes well."""
        differ = implementations_differ(self._job)
        if self._wants_float64:
            self._pair_in_float64()
        is_unfit = any(seen.problem in ("shape", "dtype") for seen in self._direct.observations)
        if not (differ or is_unfit) or _passes(self._direct):
            return
        own = self._direct.by(self._twin) if self._twin else None
        if own and not own.failure:
            self.layers = own
            return
        self._twin, self._paired = None, self._pair_with(self._direct.recording.folder)
        if self._paired and (not self._paired.is_one_to_one or self._paired.draws):
            aligned = self._direct.of(self._paired.aligned(as_units=True))
            # In one model, the first changed shape is the place to look.
            if (differ and not aligned.failure) or _passes(aligned):
                self.layers = aligned
                return
        self._paired = None

    @property
    def is_by_own_float64(self) -> bool:
        return self.layers.reference is self._twin

    @property
    def draws(self) -> str | None:
        return self._paired.draws if self._paired else None

    def _pair_with(self, theirs: str) -> PairedUp | None:
        paired = PairedUp(self._direct, theirs, self._job.micro_batches)
        return None if paired.reply.failure else paired

    def _pair_in_float64(self) -> None:
        """Unless either model has no float64 form. An old release cannot be kept in float64."""
        candidate, reference = self._direct.recorded.description, self._direct.reference.description
        is_watched = candidate.can_watch_ops and reference.can_watch_ops
        if not (reference.is_arbiter and is_watched) or self._direct.header.quantized:
            return
        try:
            twin = self._cross.own_float64
            step = twin.ask(RecordOwnStep(self._direct.recording, self._twins_step))
        except (SetupError, WorkerLost):
            return
        # A kernel that keeps to the candidate's dtype would only be compared with itself.
        is_wider = FORMATS[step.narrowest].unit < self._direct.coarsest_precision.unit
        if not step.failure and (is_wider or step.narrowest == "float64"):
            self._paired = self._pair_with(self._twins_step)
            self._twin = twin if self._paired else None

    @cached_property
    def _twins_step(self) -> str:
        return str(self._cross.scratch / "own_float64")

    def check_pairing(self) -> Findings:
        return self._paired.report() if self._paired else one_sided_calls(self._direct)

    def check_formulas(self) -> Findings:
        if self._twin is None or self._paired is None:
            differs = any(not seen.has_equal_values for seen in self._direct.observations)
            return Findings(notes=[_NO_FLOAT64] if self._wants_float64 and differs else [])
        distance = self._paired.reply.distance
        if is_same(distance):
            return Findings(
                lead_note=f"The formulas are the same: in float64 the results agree to {number(distance)}."
            )
        replay = self._replay_of_twin(self._twin, self._paired)
        judged = [replace(item, role="formula") for item in judge_formulas(replay)]
        if replay.failure:
            detail = f"In float64 the results differ by {number(distance)}, and that could not be placed."
            judged.append(gap("forward", "unplaced", detail))
        if self.layers is self._direct and any(item.is_fault for item in judged):
            return Findings()  # the candidate itself agrees, so it is its float64 form that is wrong
        self.formulas = replay
        return Findings(judged, lead_note=_on_small_differences(replay, judged), replay=replay)

    def _replay_of_twin(self, twin: Side, paired: PairedUp) -> Replay:
        direct, candidate = self._direct, self._direct.recorded.summary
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


def _passes(replay: Replay) -> bool:
    if replay.failure or any(seen.problem in ("shape", "dtype") for seen in replay.observations):
        return False
    return combine(judge(replay, replay.observations)).verdict in (
        "identical",
        "round_off",
        "nondeterministic",
    )


def _on_small_differences(replay: Replay, judged: list[Judged]) -> str | None:
    small = [
        item for item in judged if (item.finding.verdict, item.finding.cause) == ("round_off", OTHER_FORMULA)
    ]
    if not small or any(item.is_fault for item in judged):
        return None
    first = small[0]
    others = {item.owner.module for item in small if item.phase == first.phase} - {first.owner.module}
    assert first.observation
    size, dtype = first.observation.statistics.rms, first.observation.precision.dtype
    return (
        f"The formulas differ by {number(size)} in the {first.phase} pass of "
        f"{named_call(replay.calls, first.owner)}, which is below {dtype} round-off."
        + (f" They differ in {counted(len(others), 'other module')} too." if others else "")
    )
