"""What a pass of the reference found for each of its tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ..protocol.keys import PART, CallId, Key
from .layout import Layout
from .symptoms import Symptom


@dataclass(eq=False)
class Row:
    key: Key
    owner: CallId
    position: float  # in the order of computing
    node: int | None = None  # in the forward pass's `Flow`: the tensor, or the one that it is the gradient of
    layout: Layout | None = None
    distance: float = math.inf
    by_rank: dict[int, float] = field(default_factory=dict)
    is_near: bool = False
    is_telling: bool = True  # a single number or an integer may be near by chance
    symptom: Symptom = field(default_factory=Symptom)

    @property
    def is_result(self) -> bool:
        return self.key.is_result or (self.key.module == PART and self.key.role == "output")

    @property
    def worst_ranks(self) -> list[int]:
        worst = max(self.by_rank.values(), default=0.0)
        return sorted(rank for rank, distance in self.by_rank.items() if distance >= worst / _AS_WRONG)


_AS_WRONG = 3  # a rank with this much less error than the worst is as wrong
