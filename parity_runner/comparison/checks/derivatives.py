"""Backward formulas against finite differences."""

from collections.abc import Iterator
from dataclasses import replace

from ...judge.derivatives import assess_derivative
from ...sides.sides import Side, arbiter_for
from ...worker.protocol import probes
from ..findings import Findings
from ..step import Step


def check_derivatives(step: Step) -> Iterator[Findings]:
    layers = step.layers
    if step.job.derivatives == "none" or not step.job.backward or layers.failure:
        return
    side = step.of_derivatives = _with_candidates_formulas(step) or layers.reference
    # The check cannot ask for more digits than its side has.
    own = side.description.dtype
    asked = layers.candidate.description.dtype if own == "float64" else own
    judged = []
    for check in side.ask(probes.DERIVATIVES.of(layers.recording)):
        item = step.finding(check.call, "derivative", check.name, "backward", assess_derivative(check, asked))
        judged.append(replace(item, formula=check.formula, exempt=item.exempt or check.exempt))
    yield Findings(judged)


def _with_candidates_formulas(step: Step) -> Side | None:
    """The candidate's model in the widest dtype that it takes, if the reference may have other formulas."""
    insides, candidate = step.insides, step.candidate
    if insides.widened or not (insides.lacks_float64 and step.job.reference.model):
        return insides.widened
    if not (candidate.is_rebuildable and candidate.is_the_jobs_model) or step.layers.header.quantized:
        return None
    setup = replace(arbiter_for(step.job.setup), device=step.job.setup.device, dtype="float32")
    return step.bench.start("eager", setup, repeats=1)
