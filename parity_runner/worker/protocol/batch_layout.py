"""Where a model's batch lies in its inputs and outputs. It is found once, and every side goes by it."""

from dataclasses import dataclass, field
from typing import Dict, List, NamedTuple, Optional

ALONG, SUM, MEAN, SHARED = "along", "sum", "mean", "shared"


class Join(NamedTuple):
    """How the parts' values of one output become the whole batch's."""

    how: str
    dim: int = 0  # for ALONG. A list has only dimension 0.
    # If the samples take turns along it, as in a flattened [time, batch]: the length of one sample's turn.
    turn: int = 0


@dataclass
class BatchLayout:
    lead: str = ""  # the input whose length is the number of samples
    inputs: Dict[str, int] = field(default_factory=dict)  # the batch's dimension. All others stay whole.
    outputs: Dict[str, Join] = field(default_factory=dict)
    notes: List[str] = field(default_factory=list)  # on all that is not along the first dimension
    problem: Optional[str] = None  # why it was not found. The batch then runs whole.
    model_raises: bool = False  # on the whole batch already
