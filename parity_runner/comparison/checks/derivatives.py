"""Backward formulas against finite differences."""

from collections.abc import Iterator
from dataclasses import replace

from ...judge.derivatives import assess_derivative
from ...worker.protocol import probes
from ..findings import Findings
from ..step import Step


def check_derivatives(step: Step) -> Iterator[Findings]:
    layers = step.layers
    if step.job.derivatives == "none" or not step.job.backward or layers.failure:
        return
    # The check runs on the reference, so it cannot ask for more digits than that has.
    own = layers.reference.description.dtype
    asked = layers.candidate.description.dtype if own == "float64" else own
    judged = []
    for check in layers.reference.ask(probes.DERIVATIVES.of(layers.recording)):
        item = step.finding(check.call, "derivative", check.name, "backward", assess_derivative(check, asked))
        judged.append(replace(item, formula=check.formula, exempt=item.exempt or check.exempt))
    yield Findings(judged)
