"""What a `torch.compile` backend from another package may do: decline a layer, or change a weight."""

from collections.abc import Sequence
from dataclasses import replace

from ...judge.combine import Judged
from ...judge.evidence import DECLINED, Finding
from ...judge.gaps import gap
from ...wording import some_names
from ...worker.protocol.keys import ROOT
from ..sides.recorded_side import RecordedSide
from .findings import Findings

_UNCHECKED = Finding("inconclusive", DECLINED, "The backend never ran it alone: torch's eager kernels did.")
_CHANGED = Finding(
    "mismatch",
    "changed_weight",
    "The backend changed it in place, perhaps to repack it. Eager code and state_dict() see that.",
)


def check_declined_layers(candidate: RecordedSide, earlier: Sequence[Judged]) -> Findings:
    """The findings are to replace the earlier ones."""
    layers = [name for name in candidate.runs.declined if name != ROOT]
    passed = [i for i in earlier if i.owner.module in layers and i.observation and not i.is_fault]
    note = (
        f"The backend never ran {some_names(layers)} alone, and left that to torch. "
        "So only a fault that shows in the whole program could be seen there."
    )
    return Findings(
        [replace(item, finding=_UNCHECKED) for item in passed], lead_note=note if layers else None
    )


def name_changed_weights(candidate: RecordedSide, earlier: Sequence[Judged]) -> Findings:
    """The findings are to replace the earlier ones."""
    side = candidate.description
    faults = [i for i in earlier if i.key.is_result and i.key.role == "parameter" and i.is_fault]
    changed = faults if side.execution.outside_backend(side.setup) else []
    return Findings([replace(item, finding=_CHANGED) for item in changed])


def check_declined_program(candidate: RecordedSide) -> Findings:
    backend = candidate.description.setup.compile.backend
    detail = (
        f"compile.backend={backend} ran none of the model: torch's eager kernels did, so it was not checked."
    )
    return Findings([gap("forward", "not_compiled", detail)] if ROOT in candidate.runs.declined else [])
