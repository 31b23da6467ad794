"""Tensors that share elements, as a flat buffer and its views do. Their copies have to share them too."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from ...worker.base import compat
from ...worker.base.tensors import dense, is_strided, overwrite


def overlapping(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Groups of two or more, each in the order in which its tensors start."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        if is_strided(tensor) and tensor.numel() and (storage := compat.storage_key(tensor)):
            by_storage[storage, tensor.dtype].append(tensor)
    for views in by_storage.values():
        groups: list[list[torch.Tensor]] = []
        end = 0
        for view in sorted(views, key=_start_of):
            if _start_of(view) >= end:
                groups.append([])
            groups[-1].append(view)
            end = max(end, _end_of(view))
        yield from (group for group in groups if len(group) > 1)


def in_one_memory(views: list[torch.Tensor], copies: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """The copies of such a group, laid out as it is. Both are by the id of the original."""
    start, largest = _start_of(views[0]), max(views, key=torch.numel)
    memory = copies[id(largest)].new_zeros(max(map(_end_of, views)) - start)
    placed = {
        id(view): memory.as_strided(view.shape, view.stride(), _start_of(view) - start) for view in views
    }
    for key, view in placed.items():
        overwrite(view, dense(copies[key]))
    return placed


def _start_of(view: torch.Tensor) -> int:
    return int(view.storage_offset())


def _end_of(view: torch.Tensor) -> int:
    return (
        _start_of(view)
        + 1
        + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    )
