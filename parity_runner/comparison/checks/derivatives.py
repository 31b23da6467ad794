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
    side = step.insides.widened or layers.reference  # a `reference.model` has other formulas
    # The check cannot ask for more digits than its side has.
    own = side.description.dtype
    asked = layers.candidate.description.dtype if own == "float64" else own
    judged = []
    for check in side.ask(probes.DERIVATIVES.of(layers.recording)):
        item = step.finding(check.call, "derivative", check.name, "backward", assess_derivative(check, asked))
        judged.append(replace(item, formula=check.formula, exempt=item.exempt or check.exempt))
    yield Findings(judged)
