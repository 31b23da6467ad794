"""Whether an error may come of another right decomposition, where the candidate's own could not be seen."""

from __future__ import annotations

from typing import Sequence

import torch

from ..algebra.decomposition import Decomposition
from ..algebra.stored import has_stored
from ..base.recording import Recording
from ..base.statistics import measure
from ..base.tensors import dense
from ..observe.calls import Call
from ..protocol import thresholds
from ..protocol.keys import Key, Phase
from .pair import Pair
from .replayer import Replayer
from .single_call import SingleCall

CHOICES = (0, 1)  # between them, they change the sign of every vector


def may_come_of_choice(recorded: torch.Tensor, ours: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    """Whether the recorded tensor is about as far from ours as the `others`, which other choices gave."""
    error = measure(recorded, ours, "float64")
    moved = [measure(other, ours, "float64", scales=error.scales) for other in others]
    is_within = 0 < error.rms <= thresholds.MARGIN * sum(each.rms for each in moved)
    is_gross = error.peak >= thresholds.LEAST_OF_CHOICE * max(each.peak for each in moved)
    return is_within and is_gross and not error.non_finite


class _ChoosingOtherwise(Replayer):
    def __init__(self, recording: Recording, keys: Sequence[Key], which: int | None) -> None:
        super().__init__(recording, self._keep)
        self._keys, self._which = keys, which
        self.found: dict[Key, torch.Tensor] = {}

    def _keep(self, pair: Pair) -> None:
        if pair.key in self._keys and not pair.problem:
            self.found[pair.key] = dense(pair.computed).double().clone()

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        super().decomposition(key, op, owner, phase)
        if self._which is not None and not has_stored(self._recording, key):
            op.choose_otherwise(self._which)


def explained_by_choice(scope: SingleCall, keys: Sequence[Key]) -> list[Key]:
    """Those of a call's tensors whose error another choice could have made."""
    runs = [_ChoosingOtherwise(scope.recording, keys, which) for which in (None, *CHOICES)]
    for run in runs:
        scope.run(run, any(key.phase == "backward" for key in keys))
    ours, *others = (run.found for run in runs)
    return [
        key
        for key in ours
        if key in scope.recording.entries
        and all(key in other for other in others)
        and may_come_of_choice(scope.recording[key], ours[key], [other[key] for other in others])
    ]
