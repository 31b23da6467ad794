"""The values of `input_layout`: where in memory an input's elements lie."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    stride: tuple[int, ...]
    offset: int = 0


def layout_of(tensor: torch.Tensor, name: str) -> Layout:
    shape, stride = tuple(tensor.shape), tensor.stride()
    if name == "offset":  # which no vector load finds aligned
        return Layout(stride, 1)
    if name == "transposed" and len(shape) > 1:
        swapped = _row_major((*shape[:-2], shape[-1], shape[-2]))
        return Layout((*swapped[:-2], swapped[-1], swapped[-2]))
    if name == "sliced" and shape:  # every other element of longer rows, so that no reshape is a view of it
        wider = _row_major((*shape[:-1], 2 * shape[-1] + 1))
        return Layout((*wider[:-1], 2))
    return Layout(stride)


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape).stride()
