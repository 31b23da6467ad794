"""Which parts of the model's weights a rank holds, found from their values.

The parts are exact copies, so a weight may be sliced, transposed, fused, flattened or renamed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Iterator, Mapping, Sequence

import numpy as np
import torch

from ..base.tensors import on_cpu
from ..protocol.ranks import Holding
from .boxes import as_json, from_json, sizes_of
from .layout import PieceId
from .samples import Alike, Listed, views_for

_MOST_RECALLED = 4
_MOST_MISSES = 64  # values or rows in one tensor that are neither zeros nor part of a weight
_FEWEST_IN_RUN = 8  # a shorter run may be chance, unless it reaches the end of either tensor


def part_in(tensor: torch.Tensor, holding: Holding) -> torch.Tensor:
    """The values that `holding` describes, from the rank's tensor or from any of its shape."""
    values, sizes = on_cpu(tensor), sizes_of(from_json(holding.box))
    flat = (values.t() if holding.is_transposed else values).reshape(-1)
    return flat[holding.start : holding.start + int(np.prod(sizes))].reshape(sizes)


def holdings_of(
    local: str,
    tensor: torch.Tensor,
    weights: Mapping[str, torch.Tensor],
    rank: int,
    earlier: Sequence[Holding] = (),
) -> list[Holding]:
    """`local` is the rank's name for the tensor, which says only where to look first.

    The indices of `earlier` holdings are tried too, since a bias lies as its weight's rows do.
    """
    listed: Listed = defaultdict(list)
    for each in earlier[-_MOST_RECALLED:]:
        for size, indices in zip(each.shape, from_json(each.box)):
            listed[size, len(indices)] += [] if isinstance(indices, range) else [indices]
    values = on_cpu(tensor)
    if not values.numel():
        return []
    for name in _likely(local, values, weights):
        whole = weights[name].to(values.dtype)
        # Runs come before a search row by row, in which a vector's equal values could change places.
        found = (
            _as_box(local, values, name, whole, rank, listed)
            or _as_runs(local, values, name, whole)
            or _as_box(local, values, name, whole, rank, None)
        )
        if found:
            return found
    return list(_runs_in(local, values, weights)) if values.is_floating_point() else []


def _likely(local: str, values: torch.Tensor, weights: Mapping[str, torch.Tensor]) -> Iterator[str]:
    if local in weights:
        yield local
    if values.is_floating_point():
        mark = values.reshape(-1)[values.reshape(-1).abs().argmax()]
        for name, weight in weights.items():
            if name != local and weight.numel() >= values.numel() and (weight.to(mark.dtype) == mark).any():
                yield name


def _as_box(
    local: str, values: torch.Tensor, name: str, whole: torch.Tensor, rank: int, listed: Listed | None
) -> list[Holding]:
    """Among the usual boxes and those `listed`, or with None row by row."""
    for is_transposed in (False, True)[: 1 + (values.dim() == 2)]:
        own = values.t() if is_transposed else values
        for view in views_for(tuple(whole.shape), tuple(own.shape)):
            alike = Alike(whole.double(), {PieceId(rank, 0): own}, view, may_scale=False, tolerance=0.0)
            boxes = alike.boxes(listed or defaultdict(list))
            turn = rank % len(boxes)  # a constant fits any box, and then most likely lies in the rank's own
            boxes = [*boxes[turn:], *boxes[:turn]]
            for group, _, _ in (
                alike.singly(boxes, Counter()) if listed is not None else alike.by_rows(defaultdict(list))
            ):
                if torch.equal(group.part_of(whole), own.reshape(view[1])):
                    return [Holding(local, name, list(group.shape), as_json(group.box), 0, is_transposed)]
    return []


def _as_runs(local: str, values: torch.Tensor, name: str, whole: torch.Tensor) -> list[Holding]:
    """Only for a vector: a matrix's rows are told apart by their values."""
    runs = (
        list(_runs_in(local, values, {name: whole}))
        if values.dim() == 1 and whole.is_floating_point()
        else []
    )
    return runs if sum(len(from_json(run.box)[0]) for run in runs) == values.numel() else []


def _runs_in(local: str, values: torch.Tensor, weights: Mapping[str, torch.Tensor]) -> Iterator[Holding]:
    """Cut the tensor into runs that each lie in some weight. A matrix's runs are whole rows."""
    own, row = values.reshape(-1).double().numpy(), values.size(-1) if values.dim() > 1 else 1
    flat = {
        name: weight.to(values.dtype).reshape(-1).double().numpy()
        for name, weight in sorted(weights.items(), key=lambda item: item[0] != local)
        if weight.is_floating_point()
    }
    start = misses = 0
    while start < len(own) and misses < _MOST_MISSES:
        runs = ((name, *_longest_run(own, start, whole, row)) for name, whole in flat.items())
        name, at, length = max(runs, key=lambda run: run[2])
        if length:
            yield Holding(local, name, [len(flat[name])], as_json((range(at, at + length),)), start)
        else:  # padding is made of zeros
            later = np.flatnonzero(own[start:])
            zeros = (later[0] if len(later) else len(own) - start) // row * row
            length, misses = int(zeros) or row, misses + (not zeros)
        start += length


def _longest_run(own: np.ndarray, start: int, whole: np.ndarray, row: int) -> tuple[int, int]:
    """Where the values from `start` on lie in `whole`, and how many of them."""
    places = (
        np.flatnonzero(whole == own[start]) if own[start : start + max(row, 2)].any() else np.zeros(0, int)
    )
    for ahead in range(1, min(_FEWEST_IN_RUN, len(own) - start)):
        later = np.minimum(places + ahead, len(whole) - 1)
        places = places[(places + ahead >= len(whole)) | (whole[later] == own[start + ahead])]
    best = 0, 0
    for at in map(int, places[:_MOST_MISSES]):
        most = min(len(own) - start, len(whole) - at)
        differing = np.flatnonzero(own[start : start + most] != whole[at : at + most])
        # The value after a run may be equal by chance, and runs in a vector of even length are even too.
        unit = row if row > 1 or not len(differing) else 2 - len(own) % 2
        length = (int(differing[0]) if len(differing) else most) // unit * unit
        is_cut_short = length == most and (at == 0 or start == 0)
        if length > best[1] and (length >= _FEWEST_IN_RUN or is_cut_short):
            best = at, length
    return best
