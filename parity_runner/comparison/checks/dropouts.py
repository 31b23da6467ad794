"""Faults of randomness that no replay shows: another rate of dropout, stuck draws and redrawn masks."""

from collections.abc import Iterator, Sequence

from ...judge.combine import Judged
from ...judge.derivatives import assess_masks
from ...judge.dropouts import assess_draws, assess_dropouts, assess_scatter
from ...judge.evidence import Finding
from ...judge.gaps import gap
from ...worker.protocol import probes, trace
from ...worker.protocol.keys import ROOT, CallId, module_of
from ..findings import Findings
from ..step import Step

_UNLISTED = "Dropout was switched off, and the {} raises with it on, so its rates could not be compared."
_UNTRIED = {
    trace.RECOMPUTATION: "what its checkpoints compute",
    trace.DRAWS: "whether its random numbers change from call to call",
    trace.SCATTER: "the strength of its dropout",
}
_REDRAWN = "then draws other random numbers. A checkpoint must keep the random state."
_RECOMPUTED = "then gives other values. A checkpointed function must compute the same each time."


def judge_dropout_rates(step: Step, earlier: Sequence[Judged]) -> list[Judged]:
    """Compare the sides' dropout rates, if dropout was switched off or a draw could not be shared."""
    direct, runs, theirs = step.by_reference, step.candidate.runs, step.candidate.runs.dropouts
    if trace.DROPOUTS in runs.stages and theirs is None:
        return [gap("forward", "unshared_draw", _UNLISTED.format("candidate"))]
    if theirs is None and any(item.finding.cause == "unshared_draw" for item in earlier):
        theirs = step.candidate.ask(probes.OWN_DROPOUTS.of(direct.recording))
    if theirs is None:
        return []
    ours = direct.reference.ask(probes.DROPOUTS.of(direct.recording))
    if ours is None:
        return [gap("forward", "unshared_draw", _UNLISTED.format("reference"))]
    found = assess_dropouts(theirs, ours)
    if found is None:
        return []
    call, finding = found
    made_by_both = set(direct.calls).difference(direct.reply.only_recorded)
    while call.module and call not in made_by_both:  # blame a caller that both sides have
        call = CallId(module_of(call.module), 0)
    return [step.finding(call, "draw", "dropout", "forward", finding)]


def check_draws(step: Step) -> Iterator[Findings]:
    """Find a side that draws the same random numbers in every call, where the other draws new ones."""
    direct, theirs = step.by_reference, step.candidate.runs.draws
    if theirs is None or not (step.bench.correspondence.is_of_two_builds or theirs.stuck):
        return
    ours = direct.reference.ask(probes.DRAWS.of(direct.recording))
    if ours is None:
        detail = "The reference raises when it is called twice, so its random numbers could not be compared."
        yield Findings([gap("forward", "untried", detail)])
    elif found := assess_draws(theirs, ours):
        key, finding = found
        yield Findings([step.finding(key.call, "draw", key.name, "forward", finding)], shown_in=direct)


def judge_masks(step: Step) -> Findings:
    """Report the candidate's own checks of its randomness: dropout's strength, checkpoints and masks."""
    runs = step.candidate.runs
    found, masks = Findings(shown_in=step.layers), runs.masks
    for stage in (stage for stage in _UNTRIED if stage in runs.failures):
        error = runs.failures[stage].last_line
        found.judged.append(
            gap("forward", "untried", f"The model raised in a check of {_UNTRIED[stage]}: {error}")
        )
    if runs.scatter:
        found.judged.append(
            Judged.of_call(CallId(ROOT, 0), "draw", "dropout", "forward", assess_scatter(runs.scatter))
        )
    if runs.recomputed:
        call, op, is_draw = runs.recomputed
        detail = (
            f"It computes part of its forward pass again, and {op} {_REDRAWN if is_draw else _RECOMPUTED}"
        )
        found.judged.append(
            step.finding(call, "masks", op, "backward", Finding("mismatch", "redrawn", detail))
        )
    if masks is not None:
        finding = assess_masks(masks)
        found.judged.append(Judged.of_call(CallId(ROOT, 0), "masks", "dropout", "backward", finding))
        unknown = (
            f"Whether the backward pass uses the forward pass's dropout masks is unknown. {finding.detail}"
        )
        found.notes += [unknown] if finding.is_blind else []
    return found
