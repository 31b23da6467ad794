"""One tensor from two runs, and how far apart they are."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch

from ..base.statistics import measure, measure_exact
from ..base.tensors import dtype_name, is_all_zero, is_complex, is_inexact
from ..protocol.keys import CallId, Key, Phase
from ..protocol.measurements import Measurement


class Pair(NamedTuple):
    """One tensor, as recorded and as computed now."""

    key: Key
    owner: CallId  # the call whose code made it
    phase: Phase
    recorded: torch.Tensor | None
    computed: torch.Tensor
    problem: str | None = None  # why the values cannot be compared


def real_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if is_complex(tensor) else tuple(tensor.shape)


def problem_between(recorded: torch.Tensor, computed: torch.Tensor) -> str | None:
    if recorded.shape != real_shape(computed):
        return "shape"
    return "dtype" if recorded.is_floating_point() != is_inexact(computed) else None


def pair_of_results(
    key: Key, owner: CallId, recorded: torch.Tensor | None, computed: torch.Tensor | None
) -> Pair | None:
    """Pair one result of two runs. It is "missing" if the recording lacks it, "extra" if only that has it.

    None if there is nothing to compare. An absent gradient equals a gradient of zeros.
    """
    if recorded is not None and computed is not None:
        return Pair(key, owner, key.phase, recorded, computed, problem_between(recorded, computed))
    present = computed if recorded is None else recorded
    if present is None or (key.phase == "backward" and is_all_zero(present)):
        return None
    return Pair(key, owner, key.phase, None, present, "missing" if recorded is None else "extra")


def statistics_of(
    pair: Pair, closeness: Sequence[Sequence[float]] = (), with_parts: bool = False
) -> Measurement | None:
    if pair.problem or pair.recorded is None:
        return None
    if not pair.recorded.is_floating_point():
        return measure_exact(pair.recorded, pair.computed)
    return measure(pair.recorded, pair.computed, dtype_name(pair.recorded), closeness, with_parts=with_parts)
