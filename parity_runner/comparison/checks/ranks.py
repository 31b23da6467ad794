"""A model on several ranks: whether all together compute what one device does, and on which a fault shows."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.formulas import OTHER_FORMULA
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...judge.ranks import assess_clipping, assess_parting, assess_rates, on_ranks, parted_update
from ...wording import number, some_names
from ...worker.protocol.keys import CallId, Key, module_of
from ...worker.protocol.messages import OpAtFault
from ...worker.protocol.ranks import SCALED, Assembled, Parting
from ..explain.culprits import Culprit
from ..explain.names import named_tensor, path_of
from ..findings import Findings
from ..step import Step

_SAME_ERROR = 1e-4
_DRAWS = (
    "The ranks' results differ from one device's, but the model draws random numbers that may be the cause."
)
_NO_FLOAT64 = (
    "The ranks did not run wholly in float64, so a wrong collective shows only if it is beyond the "
    "candidate's round-off."
)
_OWN_SHARE = "Each rank sees only its own share of the batch there."
_BUFFERS = "The ranks leave other values than one device in {}. A further step shows whether that matters."
_UNDIVIDED = "Every rank held the whole model and ran the whole batch, so nothing had to be put together."


def check_ranks_together(step: Step) -> Iterator[Findings]:
    found = step.candidate.assembled
    if found is None:
        return
    step.result.gradient_factor = found.gradient_factor
    faults = [item for item in step.judged if item.is_fault]
    # At the candidate's own precision, the judge has the last word on any result that it could compare.
    is_wrong = found.in_float64 or any(item.finding.verdict == "mismatch" for item in faults)
    partings = [each for each in found.partings if is_wrong or each.error is None]
    withdrawn = {} if found.in_float64 else dict.fromkeys(faults)
    if partings and found.has_draws:
        yield Findings([gap("forward", "unshared_draw", _DRAWS)], revised=withdrawn, goes_first=True)
    elif partings:
        yield _faults(step, found, partings, withdrawn)
    else:
        yield Findings(list(_gaps(step, found)), lead_note=_on_formulas(found))
        yield Findings(lead_note=None if found.is_divided else _UNDIVIDED)
        yield Findings(
            lead_note=_BUFFERS.format(some_names(found.other_buffers)) if found.other_buffers else None
        )


def _faults(
    step: Step, found: Assembled, partings: list[Parting], withdrawn: dict[Judged, Judged | None]
) -> Findings:
    """Layers that are wrong in one way share a row, whatever their classes: they have one cause."""
    partings = [_with_factor_among(partings, each) for each in partings]
    judged = [_judged(step, found, each) for each in partings]
    firsts: dict[str | None, Culprit] = {}
    rows = {}
    for item, parting in zip(judged, partings, strict=True):
        call = step.layers.call(parting.owner)
        row = Culprit.of(item, call.kind, call.own_source)
        for exchange in parting.collectives[:1]:
            row.blame(OpAtFault(exchange.op, None, exchange.source))
        row.pattern = item.finding.detail if firsts else None  # the summary has the first
        rows[item] = replace(firsts.setdefault(item.finding.cause, row), modules=row.modules)
    last = sorted(rows, key=lambda item: item.finding.cause == judged[0].finding.cause)  # which then leads
    return Findings(judged, revised=withdrawn, culprits={item: rows[item] for item in last}, goes_first=True)


def _with_factor_among(partings: list[Parting], parting: Parting) -> Parting:
    """A tensor of a few values shows no factor by itself. It gets that of another that is just as far off."""
    for other in partings if parting.error and not parting.symptom else ():
        is_alike = other.symptom == SCALED and (other.phase, other.ranks) == (parting.phase, parting.ranks)
        if is_alike and math.isclose(other.error or 0, parting.error or 0, rel_tol=_SAME_ERROR):
            return replace(parting, symptom=SCALED, factors=other.factors)
    return parting


def _judged(step: Step, found: Assembled, parting: Parting) -> Judged:
    later, named = parting.shows_in, None
    if later and later.is_result:
        named = f"the {'gradient of' if later.role == 'param_grad' else later.role} `{later.name}`"
    elif later:
        named = named_tensor(step.layers.calls, later, parting.owner, [])
    finding = assess_parting(parting, step.job.ranks, found.in_float64, named)
    if step.candidate.batch_parts.parts > 1 and finding.cause == OTHER_FORMULA and parting.phase == "forward":
        finding = replace(finding, detail=f"{finding.detail} {_OWN_SHARE}")
    return Judged(
        parting.key, parting.owner, parting.phase, finding, role="formula", ranks=tuple(parting.ranks)
    )


def _gaps(step: Step, found: Assembled) -> Iterator[Judged]:
    def counts(weight: str) -> bool:
        return not is_exempt(step.job.tolerance, CallId(module_of(weight), 0))

    if unplaced := list(filter(counts, found.unplaced)):
        detail = (
            f"The values of {some_names(unplaced)} are not found on both sides, so that gradient was not "
            "checked. parallelize() must leave the values of the weights as they are."
        )
        yield gap("backward", "unpaired", detail)
    if idle := list(filter(counts, found.idle_copies)):
        detail = (
            f"Rank {found.idle_copies[idle[0]]} holds a copy of {some_names(idle)} that it never uses, "
            "and that gets no gradient. If it is not meant to train that copy, leave it out of the module "
            "that parallelize() returns."
        )
        yield gap("backward", "unpaired", detail)


def _on_formulas(found: Assembled) -> str:
    if not found.in_float64:
        return _NO_FLOAT64
    how = f"to {number(found.formula_distance)}" if found.formula_distance else "exactly"
    return f"The ranks together compute what one device does: in float64 the results agree {how}."


def check_dropout_on_ranks(step: Step) -> Iterator[Findings]:
    """Dropout was off in the comparison. Its rates must agree, and copies must draw the same masks."""
    found = step.candidate.assembled
    if found is None or not found.dropouts:
        return
    others = {rank: assess_rates(each.theirs, each.ours, rank) for rank, each in enumerate(found.dropouts)}
    for rank, (module, finding) in [(rank, other) for rank, other in others.items() if other][:1]:
        item = step.finding(CallId(module, 0), "draw", "dropout", "forward", finding)
        yield Findings([replace(item, ranks=(rank,))], shown_in=step.layers)
    detail = (
        "With dropout on, the ranks' copies of `{}.grad` differ. Ranks that share a tensor must seed alike."
    )
    for each in found.parted_by_dropout[-1:]:
        finding = Finding("mismatch", "copies_differ", detail.format(each.key.name))
        item = step.finding(CallId(module_of(each.key.name), 0), "masks", "dropout", "backward", finding)
        yield Findings([replace(item, ranks=tuple(each.ranks))], shown_in=step.layers)


def check_clipping_on_ranks(step: Step) -> Iterator[Findings]:
    found = step.candidate.assembled
    if found and found.clipping and (item := assess_clipping(found.clipping)):
        yield Findings([item], culprits={item: Culprit.of(item, None, None, "clip_grad_norm_")})


def check_copies_after_update(step: Step) -> Iterator[Findings]:
    found = step.candidate.assembled
    judged = [
        parted_update(each.key.module, each.ranks, step.job.ranks)
        for each in (found.parted_updates if found else ())
    ]
    exempt = [replace(item, exempt=is_exempt(step.job.tolerance, item.owner)) for item in judged]
    yield Findings(exempt, shown_in=step.layers)


def name_ranks(step: Step) -> Iterator[Findings]:
    """Give each fault that the judge found the ranks on which it shows."""
    found = step.candidate.assembled
    worst: dict[Key, list[int]] = {each.key: each.ranks for each in found.worst_ranks} if found else {}
    faults = (item for item in step.judged if item.is_fault and not item.ranks and item.key in worst)
    yield Findings(
        revised={item: replace(item, ranks=tuple(worst[item.key]), owner=_holder(item)) for item in faults}
    )


def _holder(item: Judged) -> CallId:
    """A weight's gradient is not known call by call on the ranks, so its layer answers for the sum."""
    return (
        CallId(module_of(item.key.differentiated.name), 0) if item.key.is_total_of_parameter else item.owner
    )


def explain_by_layouts(step: Step) -> None:
    """Fill the table of pairs with each rank's layouts, and say of a layer's fault where it shows."""
    found, result = step.candidate.assembled, step.result
    if found is None:
        return
    result.pairs = [
        {
            "kind": each.kind,
            "reference": path_of(each.key),
            "candidate": each.local,
            "view": each.view,
            "distance": each.distance,
            "rank": each.rank,
        }
        for each in found.placed
    ]
    culprit = result.outcome.culprit
    if culprit and culprit.ranks and culprit.observation:
        right = " In float64 the ranks compute it rightly." if found.in_float64 else ""
        result.conclusion = (
            f"It shows {on_ranks(culprit.ranks, step.job.ranks)}.{right} {result.conclusion}".strip()
        )
