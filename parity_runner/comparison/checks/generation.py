"""Generation: whether decoding gives a plain pass's scores, and at which prompt and token it first fails."""

import math
from collections.abc import Iterator

from ...judge.combine import Judged
from ...judge.evidence import Finding
from ...judge.formulas import OTHER_FORMULA
from ...wording import number
from ...worker.protocol.generation import Slip
from ..explain.culprits import Culprit
from ..findings import Findings
from ..step import Step

_NO_FLOAT64 = (
    "Decoding was not compared in float64, so a wrong position, mask or cache shows only if it is beyond the "
    "candidate's round-off."
)


def check_decoding(step: Step) -> Iterator[Findings]:
    if step.candidate.stitched is None:
        return
    wide = step.candidate.stitched.in_float64
    if wide is None:
        yield Findings(lead_note=_NO_FLOAT64)
    elif slip := wide.slip:
        finding = Finding("mismatch", OTHER_FORMULA, _in_words(slip), "rms", slip.error)
        item = Judged(slip.key, slip.owner, "forward", finding, role="formula")
        step.result.calls = {**step.result.calls, **{each.call: each for each in slip.calls}}
        call = step.result.calls[slip.owner]
        row = Culprit.of(
            item, call.kind, call.source if slip.key.call == slip.owner and slip.integers else call.own_source
        )
        yield Findings([item], culprits={item: row}, goes_first=True)
    else:
        yield Findings(lead_note="In float64, decoding gives the scores of a plain pass.")


def _in_words(slip: Slip) -> str:
    if slip.integers:
        how = "Decoding has {} there, and a plain pass has {}.".format(*slip.integers)
    elif math.isinf(slip.error):
        how = "Decoding and a plain pass have NaNs or infinities in different places."
    else:
        how = f"Decoding differs from a plain pass by {number(slip.error)}, even in float64."
    if slip.is_padded_on_the_right:
        return f"{how} The prompts are padded on the right, and generate() needs that on the left."
    return f"{how} Only prompts with padding go wrong." if slip.needs_padding else how


def name_spot(step: Step) -> None:
    stitched, result, culprit = step.candidate.stitched, step.result, step.result.outcome.culprit
    if stitched is None or culprit is None or not culprit.is_fault:
        return
    slip = stitched.in_float64 and stitched.in_float64.slip
    result.spot = slip.spot if slip and culprit.role == "formula" else dict(stitched.spots).get(culprit.key)
    if result.spot:
        place = "It first goes wrong in prompt {}, at generated token {}.".format(*result.spot)
        result.conclusion = f"{place} {result.conclusion}".strip()
