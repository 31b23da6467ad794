"""What a `torch.compile` backend from another package may do: decline a layer, or change a weight."""

from collections.abc import Iterator
from dataclasses import replace

from ...judge.evidence import DECLINED, Finding
from ...judge.gaps import gap
from ...wording import some_names
from ...worker.protocol.keys import ROOT
from ..findings import Findings
from ..step import Step

_UNCHECKED = Finding("inconclusive", DECLINED, "The backend never ran it alone: torch's eager kernels did.")
_CHANGED = Finding(
    "mismatch",
    "changed_weight",
    "The backend changed it in place, perhaps to repack it. Eager code and state_dict() see that.",
)


def check_declined(step: Step) -> Iterator[Findings]:
    declined, backend = step.candidate.runs.declined, step.job.compile.backend
    if layers := [name for name in declined if name != ROOT]:
        passed = [i for i in step.judged if i.owner.module in layers and i.observation and not i.is_fault]
        note = (
            f"The backend never ran {some_names(layers)} alone, and left that to torch. "
            "So only a fault that shows in the whole program could be seen there."
        )
        yield Findings(revised={item: replace(item, finding=_UNCHECKED) for item in passed}, lead_note=note)
    if ROOT in declined:
        detail = "ran none of the model: torch's eager kernels did, so it was not checked."
        yield Findings([gap("forward", "not_compiled", f"compile.backend={backend} {detail}")])


def name_changed_weights(step: Step) -> Iterator[Findings]:
    if step.candidate.description.execution.outside_backend(step.job):
        faults = [i for i in step.judged if i.key.is_result and i.key.role == "parameter" and i.is_fault]
        yield Findings(revised={item: replace(item, finding=_CHANGED) for item in faults})
