"""Whether two implementations are the same function, and if not, where they part."""

from dataclasses import replace

from ...judge.combine import Judged
from ...judge.formulas import OTHER_FORMULA, assess_kept_gradient, assess_other_draw, is_same
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...verdicts import PASSES
from ...wording import counted, number
from ...worker.protocol.keys import CallId
from ...worker.protocol.messages import Pairing
from ...worker.protocol.records import Runs
from ..names import named_call
from ..sides.recorded_side import RecordedSide
from ..sides.sides import Side
from .findings import Findings
from .inquiry import judge_formulas
from .insides import Insides
from .pairing import PairedUp
from .replay import Replay
from .wiped_out import with_wiped_out

_NO_FLOAT64 = (
    "The two formulas could not be compared in float64, so a difference between them shows only if it is "
    "beyond the candidate's round-off."
)
_TRY_EVAL = "The formulas were compared only up to the first draw that could not be shared. Try mode=eval."


def check_formulas(insides: Insides) -> Findings:
    if insides.twin is None or insides.paired is None:
        return Findings(notes=[_NO_FLOAT64] if insides.lacks_float64 else [])
    pairing = insides.paired.reply
    if drawn := _other_draws(insides.direct, pairing):
        return Findings(drawn, replay=insides.layers)
    distance, gradients = pairing.distance, _kept_gradients(insides.direct, pairing)
    if is_same(distance) and gradients:
        return Findings(gradients, replay=insides.layers)
    if is_same(distance):
        note = f"The formulas are the same: in float64 the results agree to {number(distance)}."
        if any(each.is_parameter for each in insides.direct.recorded.summary.loaded.unmatched):
            note += " That is with the present values of the weights that have no partner."
        return Findings(lead_note=note)
    replay = _replay_of_twin(insides.direct, insides.twin, insides.paired)
    judged = [replace(item, role="formula") for item in with_wiped_out(replay, judge_formulas(replay))]
    if replay.failure:
        detail = f"In float64 the results differ by {number(distance)}, and that could not be placed."
        judged.append(gap("forward", "unplaced", detail))
    passes = all(item.finding.verdict in PASSES for item in judged if item.counts)
    if passes:
        return Findings([*judged, *gradients], lead_note=_on_small_differences(replay, judged), replay=replay)
    if insides.passes_directly:  # the candidate itself agrees, so it is the twin that is wrong
        return Findings(notes=[_NO_FLOAT64])
    is_random = any(item.finding.cause == "unshared_draw" for item in judged)
    return Findings(judged, lead_note=_TRY_EVAL if is_random else None, replay=replay)


def _other_draws(direct: Replay, pairing: Pairing) -> list[Judged]:
    return [
        Judged.of_call(draw.key.call, "draw", draw.key.name, "forward", assess_other_draw(draw, pairing))
        for draw in pairing.other_draws
        if not is_exempt(direct.tolerance, draw.key.call)
    ]


def _kept_gradients(direct: Replay, pairing: Pairing) -> list[Judged]:
    found = []
    for name, error in pairing.kept_gradients.items():
        module, _, own_name = name.rpartition(".")
        call, finding = CallId(module, 0), assess_kept_gradient(error, pairing)
        if finding:
            found.append(
                Judged.of_call(
                    call, "state", own_name, "backward", finding, is_exempt(direct.tolerance, call)
                )
            )
    return found


def _replay_of_twin(direct: Replay, twin: Side, paired: PairedUp) -> Replay:
    candidate = direct.recorded.summary
    # A script could not give a weight with no partner the values that it had.
    recipe = None if candidate.loaded.unmatched else twin.description.recipe
    summary = candidate._replace(
        side=replace(twin.description, recipe=recipe), runs=Runs(candidate.runs.input_gradients)
    )
    recorded = RecordedSide(direct.recorded.folder, twin, summary)
    return paired.replayed(
        lambda aligned: replace(
            direct, recorded=recorded, recording=aligned, keep_in=None, judged_as=candidate.side
        ),
        as_units=False,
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
