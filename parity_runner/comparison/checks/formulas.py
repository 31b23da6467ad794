"""Whether two implementations are the same function, and if not, where they part."""

from collections.abc import Iterator
from dataclasses import replace

from ...candidates.live import Live
from ...judge.combine import Judged
from ...judge.formulas import assess_kept_gradient, assess_other_draw, is_same
from ...judge.gaps import gap
from ...sides.sides import Side
from ...verdicts import PASSES
from ...wording import number
from ...worker.protocol.messages import Pairing
from ...worker.protocol.records import Runs
from ..examine import Examination
from ..findings import Findings
from ..inquiry import judge_formulas
from ..pairing.calls import PairedUp
from ..report.notes import on_small_differences
from ..step import Step
from .dropouts import judge_dropout_rates
from .other_forms import without_other_forms
from .renamed_layers import placed_by_value
from .wiped_out import with_wiped_out

# The roles of findings that lie in the model itself, so that no device or compiler would change them.
FORMULA_ROLES = ("formula", "draw", "state")
_NO_FLOAT64 = (
    "The two formulas could not be compared in float64, so a difference between them shows only if it is "
    "beyond the candidate's round-off."
)
_APART_IN_FLOAT64 = (
    "In float64 the two models' results differ by {}. In its own dtype, the candidate agrees with the "
    "reference to within round-off."
)
_TRY_EVAL = "The formulas were compared only up to the first draw that could not be shared. Try mode=eval."


def check_formulas(step: Step) -> Iterator[Findings]:
    """Report where the formulas differ. If unrelated weights or dropout may be why, it is inconclusive."""
    formulas, doubt = placed_by_value(step, _compared(step)), step.bench.correspondence.doubt
    step.of_formulas = formulas.shown_in
    dropouts = (
        [] if step.crash or step.result.error else judge_dropout_rates(step, [*step.judged, *formulas.judged])
    )
    is_up_to_budget = step.may_be_excused([*step.judged, *formulas.judged])  # which then has this doubt
    doubts = [gap("forward", "other_weights", doubt)] if doubt and not is_up_to_budget else []
    if step.candidate.runs.dropouts is not None:  # dropout may have stayed on for one side
        doubts += [item for item in dropouts if item.finding.verdict == "inconclusive"]
    differences = (
        [] if step.insides.is_judged_by_own_model else [item for item in step.judged if item.is_fault]
    )
    if doubts and (differences or any(item.is_fault for item in formulas.judged)):
        yield Findings(doubts[:1], revised=dict.fromkeys(differences), goes_first=True)
    else:
        yield formulas
    yield Findings(dropouts, shown_in=step.by_reference)


def _compared(step: Step) -> Findings:
    insides = step.insides
    if insides.widened is None or insides.paired is None:
        return Findings(notes=[_NO_FLOAT64] if insides.lacks_float64 else [])
    pairing = insides.paired.reply
    if drawn := _other_draws(step, pairing):
        return Findings(drawn, shown_in=insides.layers)
    distance, gradients = pairing.distance, _kept_gradients(step, pairing)
    if is_same(distance) and gradients:
        return Findings(gradients, shown_in=insides.layers)
    if is_same(distance):
        how = f"to {number(distance)}" if distance else "exactly"
        note = f"The formulas are the same: in float64 the results agree {how}."
        if any(each.is_parameter for each in insides.direct.candidate.summary.loaded.unmatched):
            note += " That is with the present values of the weights that have no partner."
        return Findings(lead_note=note)
    replay = _replay_of_widened(insides.direct, insides.widened, insides.paired)
    judged = [replace(item, role="formula") for item in with_wiped_out(replay, judge_formulas(replay))]
    judged = without_other_forms(step, judged)
    if replay.failure:
        detail = f"In float64 the results differ by {number(distance)}, and that could not be placed."
        judged.append(gap("forward", "unplaced", detail))
    passes = all(item.finding.verdict in PASSES for item in judged if item.counts)
    if passes:
        return Findings(
            [*judged, *gradients], lead_note=on_small_differences(replay, judged), shown_in=replay
        )
    if insides.passes_directly:  # the candidate itself agrees, so only its float64 form is wrong
        return Findings(notes=[_APART_IN_FLOAT64.format(number(distance))])
    is_random = any(item.finding.cause == "unshared_draw" for item in judged)
    return Findings(judged, lead_note=_TRY_EVAL if is_random else None, shown_in=replay)


def _other_draws(step: Step, pairing: Pairing) -> list[Judged]:
    judged = (
        step.finding(draw.key.call, "draw", draw.key.name, "forward", assess_other_draw(draw, pairing))
        for draw in pairing.other_draws
    )
    return [item for item in judged if not item.exempt]


def _kept_gradients(step: Step, pairing: Pairing) -> list[Judged]:
    found = {name: assess_kept_gradient(error, pairing) for name, error in pairing.kept_gradients.items()}
    return [step.finding_of_weight(name, "backward", finding) for name, finding in found.items() if finding]


def _replay_of_widened(direct: Examination, widened: Side, paired: PairedUp) -> Examination:
    """The reference's replay of the candidate's model in float64, judged at the candidate's precision."""
    candidate = direct.candidate.summary
    # A script could not give a weight with no partner the values that it had.
    recipe = None if candidate.loaded.unmatched else widened.description.recipe
    recorded = Live.of(widened, direct.candidate.job, direct.scratch)
    recorded.stored = candidate._replace(
        side=replace(widened.description, recipe=recipe), runs=Runs(candidate.runs.input_gradients)
    )
    return paired.replayed(
        lambda aligned: replace(
            direct, candidate=recorded, recording=aligned, keep_in=None, judged_as=candidate.side
        ),
        as_units=False,
    )
