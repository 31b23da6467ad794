"""Under tolerance=budget, the log-probs decide on the layers that lose digits, and rank them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...judge.budget import BUDGET, is_of_digits, left_to_the_ranking, token_columns, within_budget
from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.gaps import gap
from ...judge.policy import is_exempt, rule_for
from ...verdicts import FAULTS, worst
from ...wording import counted
from ...worker.protocol import probes
from ...worker.protocol.keys import ROOT, CallId, module_name
from ...worker.protocol.tokens import LayerShare
from ..examine import Examination
from ..explain.culprits import Culprit
from ..explain.names import named_call
from ..findings import Findings
from ..step import Step

_NO_VOCABULARY = (
    "tolerance=budget needs a model that scores a vocabulary: an output as wide as one of its embeddings has "
    "rows, such as `logits`, for integer inputs. Use tolerance=absolute for any other model."
)
_NOT_RANKED = "The layers could not be ranked, since the reference has no backward pass."


def check_budget(step: Step) -> Iterator[Findings]:
    job, result = step.job, step.result
    if not job.tolerance.is_budget or result.crash or result.error:
        return
    lossy = [item for item in step.judged if item.counts and is_of_digits(item) and _is_budgeted(step, item)]
    if not result.end_to_end.tokens:
        if step.may_pass:  # or else a fault, such as a missing output, is why there are none
            result.error = _NO_VOCABULARY
            yield Findings(revised=dict.fromkeys(step.judged))
        return
    mean, limit = token_columns(result.end_to_end.tokens)["mean_kl"], job.tolerance.max_kl
    replay = _of_the_reference(step)
    shares = replay.reference.ask(probes.SHARES.of(replay.recording))
    result.effects = _effect_rows(step, shares or [], mean)
    figures = f"mean KL divergence is {mean:.2e}, of {limit:.2e} allowed"
    # A layer that the log-probs do not depend on, such as a second head, is beyond the budget's reach.
    reaching = {each.module for each in shares or () if each.share}
    covered = [item for item in lossy if _is_measured(item, reaching, result.end_to_end.scores)]
    notes = [_NOT_RANKED] if shares is None else []
    if mean <= limit:
        result.opening = f"A budget decided: the {figures}.{_on_excused(step, covered)}"
        yield Findings(notes=notes, revised={item: within_budget(item) for item in covered})
    elif any(item.is_fault and item not in lossy for item in step.judged):  # which is then the culprit
        yield Findings(revised={item: left_to_the_ranking(item) for item in lossy})
    elif doubt := step.bench.correspondence.doubt:
        yield Findings(
            [gap("forward", "other_weights", doubt)], revised=dict.fromkeys(lossy), goes_first=True
        )
    else:
        over = Finding("precision_loss", BUDGET, figures, "kl", mean, limit)
        yield Findings(notes=notes, revised={item: left_to_the_ranking(item) for item in covered})
        yield _over_budget(step, shares or [], lossy, over)


def name_unexcused(step: Step) -> None:
    """Add the culprits that `name_culprits` left for the budget, as far as they still stand."""
    if step.job.tolerance.is_budget:
        standing = [item for item in step.judged if item.is_fault and is_of_digits(item)]
        step.result.culprits.add_faults(step.layers, [item for item in standing if item.side == "candidate"])


def _is_budgeted(step: Step, item: Judged) -> bool:
    """A module with a policy of its own keeps that, and the reference has no budget."""
    tolerance = step.job.tolerance
    has_own = rule_for(tolerance, module_name(item.owner)).policy != tolerance.layer_policy
    return item.side == "candidate" and not (has_own or _is_of_decoding(step, item))


def _is_of_decoding(step: Step, item: Judged) -> bool:
    """Lost digits show in the prompt already, unless the call is seen to round what it keeps for later."""
    stitched, seen = step.candidate.stitched, item.observation
    if stitched is None or seen is None or item.finding.verdict != "mismatch":
        return False
    may_round = seen.is_quantized or seen.cast or step.layers.call(item.owner).hides_ops
    return not may_round and any(each.key == item.key and each.spot.token > 1 for each in stitched.spots)


def _is_measured(item: Judged, reaching: set[str], scores: str | None) -> bool:
    """Whether the log-probs vouch for it. They need not for what is known only to lose digits."""
    if item.finding.verdict == "precision_loss":
        return True
    if item.key.is_result or item.key[:3] == (ROOT, 0, "output"):
        return (
            item.key.role == "output"
            and item.key.name == scores
            and not (item.run or "").startswith("repeat")
        )
    return module_name(item.owner) in reaching


def _of_the_reference(step: Step) -> Examination:
    """The replay in which the reference's own model goes on from the candidate's tensors."""
    return (step.of_formulas or step.by_reference) if step.insides.is_judged_by_own_model else step.layers


def _effect_rows(step: Step, shares: Sequence[LayerShare], mean: float) -> list[dict[str, object]]:
    errors: dict[str, float] = {}
    for item in step.judged:
        if item.observation and item.observation.measured and item.phase == "forward":
            module = module_name(item.owner)
            errors[module] = max(errors.get(module, 0.0), item.observation.measured.rms)
    return [
        {
            "module": each.module,
            "module_type": step.layers.call(CallId(each.module, 0)).kind,
            "share": each.share,
            "kl_if_kept_wide": mean * max(0.0, 1 - so_far),
            "error": errors.get(each.module),
        }
        for each, so_far in zip(shares, itertools.accumulate(each.share for each in shares), strict=True)
    ]


def _on_excused(step: Step, excused: Sequence[Judged]) -> str:
    faults = [item for item in excused if item.is_fault]
    if not faults:
        return " No layer needed it."
    verdict = worst(item.finding.verdict for item in faults)
    first = next(item for item in faults if item.finding.verdict == verdict)
    layers = counted(len({item.owner.module for item in faults}), "layer")
    name = named_call(step.layers.calls, first.owner)
    return f" It excuses {layers}; without it, {name} would be a {verdict}."


def _over_budget(
    step: Step, shares: Sequence[LayerShare], lossy: Sequence[Judged], over: Finding
) -> Findings:
    counting = (each for each in shares if not is_exempt(step.job.tolerance, CallId(each.module, 0)))
    first = next(counting, None)
    call = CallId(first.module, 0) if first else next((item.owner for item in lossy), CallId(ROOT, 0))
    own = [
        item.finding for item in lossy if item.owner.module == call.module and item.finding.verdict in FAULTS
    ]
    detail = f"The log-probs are over the budget: the {over.detail}."
    if first:
        detail += f" {min(first.share, 1):.0%} of that comes from {named_call(step.layers.calls, call)}."
    verdict = worst([over.verdict, *(finding.verdict for finding in own)])
    item = Judged.of_call(
        call, "budget", "log-probs", "forward", replace(over, verdict=verdict, detail=detail)
    )
    record = step.layers.call(call)
    row = Culprit.of(item, record.kind, record.own_source)
    row.pattern = next((finding.detail for finding in own), None)
    return Findings([item], culprits={item: row})
