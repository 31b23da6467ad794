"""The checks against finite differences: of backward formulas, and of dropout's masks."""

from dataclasses import replace

from ...judge.combine import Judged
from ...judge.derivatives import assess_derivative, assess_masks
from ...judge.policy import is_exempt
from ...worker.protocol.keys import ROOT, CallId
from ...worker.protocol.messages import CheckDerivatives
from .findings import Findings
from .replay import Replay


def check_derivatives(layers: Replay) -> list[Judged]:
    # The check runs on the reference, so it cannot ask for more digits than that has.
    own = layers.reference.description.dtype
    asked = layers.recorded.description.dtype if own == "float64" else own
    judged = []
    for check in layers.reference.ask(CheckDerivatives(layers.recording)):
        exempt = check.exempt or is_exempt(layers.tolerance, check.call)
        item = Judged.of_call(
            check.call, "derivative", check.name, "backward", assess_derivative(check, asked), exempt
        )
        judged.append(replace(item, formula=check.formula))
    return judged


def check_masks(layers: Replay) -> Findings:
    masks = layers.recorded.runs.masks
    if masks is None:
        return Findings()
    finding = assess_masks(masks)
    note = f"Whether the backward pass uses the forward pass's dropout masks is unknown. {finding.detail}"
    judged = Judged.of_call(CallId(ROOT, 0), "masks", "dropout", "backward", finding)
    return Findings([judged], [note] if finding.is_blind else [], replay=layers)
