"""Listing all layers that overflow in float16. A normal step shows only the first: NaNs hide the rest."""

from collections.abc import Iterator

from ...judge.combine import observations_in
from ...worker.protocol import probes
from ...worker.protocol.keys import module_name
from ...worker.protocol.messages import RecordStep
from ..findings import Findings
from ..step import Step


def list_overflows(step: Step) -> Iterator[Findings]:
    """The candidate replays the reference's step, so that one overflow spoils no later layer's inputs."""
    layers = step.layers
    first = observations_in(
        item for item in step.judged if item.is_fault and item.finding.cause == "overflow"
    )
    is_float16 = any(seen.precision.dtype == "float16" for seen in first)
    if not (is_float16 and layers.candidate.can_run and layers.reference.description.is_arbiter):
        return
    truth = layers.recording._replace(folder=str(layers.scratch / "truth"))
    if layers.reference.ask(RecordStep(truth, follows=layers.recording)).failure:
        return
    calls = [*(seen.owner for seen in first), *(layers.candidate.ask(probes.OVERFLOWS.of(truth)) or ())]
    names = [
        f"`{name}`" if name else "the model's own code" for name in dict.fromkeys(map(module_name, calls))
    ]
    yield Findings(lead_note=f"To keep in float32, as they overflow in float16: {', '.join(names)}.")
