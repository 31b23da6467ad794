"""A port whose tensors are paired by value: what that leaves unchecked, and where a fault lies."""

from collections.abc import Iterator

from ...judge.gaps import gap
from ...judge.policy import is_exempt, matches
from ...verdicts import FAULTS
from ...wording import some_names
from ..explain.names import named_call
from ..findings import Findings
from ..pairing.values import ValuePairs
from ..step import Step

_UNRELATED = (
    "Nothing in the candidate pairs up with the reference. It must have the reference's weights, and get its "
    "batch, which save_batch=FILE.npz writes."
)


def check_foreign_port(step: Step) -> Iterator[Findings]:
    """For a candidate that is only values. Those that pair have been judged as its layers."""
    if step.candidate.by_value is None:
        return
    pairs = step.by_value = ValuePairs(step.candidate.by_value, step.layers)
    step.result.dtype = step.candidate.description.dtype
    if not pairs.has_pairs:
        faults = dict.fromkeys(item for item in step.judged if item.is_fault)
        yield Findings([gap("forward", "unpaired", _UNRELATED)], revised=faults, goes_first=True)
        return
    yield pairs.at_the_break(step.judged)
    yield _unchecked(step, pairs)


def _unchecked(step: Step, pairs: ValuePairs) -> Findings:
    reply, tolerance, found = pairs.reply, step.job.tolerance, Findings()

    def is_named(name: str) -> bool:
        return any(matches(name, pattern) for pattern in tolerance.exempt)

    for name, maker in reply.lacking.items():
        if name in reply.needed and not (is_named(name) or is_exempt(tolerance, maker)):
            detail = f"The reference's output `{name}` is left out of the candidate, or is far off there."
            if reply.first_break:
                place = named_call(pairs.replay.calls, reply.first_break.charged_to)
                detail += f" The first tensor that pairs with nothing is in {place}."
            found.judged.append(gap("forward", "unpaired", detail))
        else:
            found.notes.append(f"The candidate does not give the reference's output `{name}`.")
    outputs, gradients = (
        [name for name in names if not is_named(name)]
        for names in (reply.unchecked_outputs, reply.unchecked_gradients)
    )
    if outputs:
        detail = (
            f"The candidate gives values in {some_names(outputs)} that the reference lacks. "
            "If that is meant, name it in tolerance.exempt."
        )
        found.judged.append(gap("forward", "unpaired", detail))
    if gradients:
        detail = (
            f"The gradient of {some_names(gradients)} has no partner, so it was not checked. "
            "Name it in tolerance.exempt, or set backward=false."
        )
        found.judged.append(gap("backward", "unpaired", detail))
    return found


def explain_by_pairs(step: Step) -> None:
    """Fill the table of pairs, and end a fault's summary with the other side's name for its tensor."""
    pairs, result, culprit = step.by_value, step.result, step.result.outcome.culprit
    outputs, rows = step.bench.correspondence.output_rows, pairs.table() if pairs else []
    result.pairs = [*(row for row in rows if not (outputs and row["kind"] == "output")), *outputs]
    if pairs and culprit and culprit.finding.verdict in FAULTS:
        result.conclusion = f"{pairs.about(culprit)} {result.conclusion}".strip()
