"""Where a model's batch lies in its inputs and outputs. It is found once, and every side goes by it."""

from dataclasses import dataclass, field
from typing import Dict, List, NamedTuple, Optional

ALONG, SUM, MEAN, SHARED = "along", "sum", "mean", "shared"


class Join(NamedTuple):
    """How to combine one output's values from the micro-batches into the whole batch's value."""

    how: str
    dim: int = 0  # for ALONG. A list has only dimension 0.
    # If samples are interleaved along `dim`, as in a flattened [time, batch]: the length of each one's run.
    turn: int = 0


@dataclass
class BatchLayout:
    lead: str = ""  # the input whose length is the number of samples
    inputs: Dict[str, int] = field(default_factory=dict)  # each split input's batch dimension
    outputs: Dict[str, Join] = field(default_factory=dict)
    notes: List[str] = field(default_factory=list)  # on batch dimensions other than 0
    problem: Optional[str] = None  # why it was not found. The batch then runs whole.
    model_raises: bool = False  # the model raises even on the whole batch
