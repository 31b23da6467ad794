"""Backward formulas against finite differences."""

from dataclasses import replace

from ...judge.combine import Judged
from ...judge.derivatives import assess_derivative
from ...judge.policy import is_exempt
from ...worker.protocol.messages import CheckDerivatives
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
