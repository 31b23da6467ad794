"""How each output joins, read from its value on the whole batch and its values on the parts."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from ...base import nest
from ...base.micro_batches import ARRAYS, VALUES, can_join, joined, shape_of
from ...base.tensors import flat_float64, is_inexact
from ...observe.outputs import as_tensor, leaves_of
from ...protocol import thresholds
from ...protocol.batch_layout import ALONG, MEAN, SHARED, SUM, Join


class CannotJoin(Exception):
    """Its message completes a sentence such as "Split along dimension 0 of the input `x`, ..."."""


class Joined(NamedTuple):
    join: Join
    agrees: bool  # the joined parts equal the whole batch's output
    is_scalar: bool


def joins_of(whole: Any, parts: Sequence[Any], sizes: Sequence[int], closeness: float) -> dict[str, Joined]:
    """How to join each output. If no join gives the whole batch's value, the nearest is taken."""
    found: dict[str, Joined] = {}

    def fit(name: str, values: Sequence[Any]) -> Any:
        own, others = values[0], values[1:]
        is_value = isinstance(own, (*VALUES, str, bytes)) and as_tensor(own) is not None
        if is_value or any(leaves_of(each) and type(each) in (list, tuple, dict) for each in values):
            found[name] = _best_join(name, own, others, sizes, closeness)
        return own

    nest.merged([whole, *parts], fit)
    return found


def _best_join(name: str, whole: Any, parts: Sequence[Any], sizes: Sequence[int], closeness: float) -> Joined:
    is_scalar = isinstance(whole, VALUES) and all(length == 1 for length in shape_of(whole))
    is_alike = all(isinstance(part, type(whole)) for part in parts) and not isinstance(whole, dict)
    if is_alike and 0 not in shape_of(whole) and all(_distance(whole, part) <= closeness for part in parts):
        return Joined(Join(SHARED), True, is_scalar)
    errors: dict[Join, float] = {}
    for join in _possible_joins(whole, parts, sizes) if is_alike else ():
        errors[join] = _distance(whole, joined(join, sizes, parts))
        if errors[join] <= closeness and join.how == ALONG:
            break
    if not errors:
        shapes = " and ".join(map(str, dict.fromkeys(map(shape_of, parts))))
        differs = any(shape_of(part) != shape_of(whole) for part in parts)
        why = (
            f": they have the shapes {shapes}, and the whole batch's has {shape_of(whole)}" if differs else ""
        )
        raise CannotJoin(f"the parts of the output `{name or 0}` cannot be joined{why}")
    best = min(errors, key=errors.__getitem__)
    return Joined(best, errors[best] <= closeness, is_scalar)


def _possible_joins(whole: Any, parts: Sequence[Any], sizes: Sequence[int]) -> Iterator[Join]:
    """The joins that give the right shape, the most usual first."""
    shape, shapes = shape_of(whole), [shape_of(part) for part in parts]
    for dim, length in enumerate(shape):
        if not can_join(Join(ALONG, dim), [whole, *parts]) or sum(each[dim] for each in shapes) != length:
            continue
        yield Join(ALONG, dim)
        rows = length // sum(sizes)
        if isinstance(whole, ARRAYS) and [each[dim] for each in shapes] == [rows * size for size in sizes]:
            yield from (Join(ALONG, dim, turn) for turn in range(1, rows) if rows % turn == 0)
    values = as_tensor(whole) if isinstance(whole, VALUES) else None
    if values is not None and set(shapes) == {shape} and not _is_flag(whole):
        yield from [Join(MEAN), Join(SUM)] if is_inexact(values) else [Join(SUM)]


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))


def _distance(first: Any, second: Any) -> float:
    """The largest relative error among the tensors in two nested values. Whole numbers must be equal."""
    ours, theirs = ([as_tensor(leaf) for _, leaf in leaves_of(each)] for each in (first, second))
    if shape_of(first) != shape_of(second) or len(ours) != len(theirs):
        return math.inf
    errors = [_tensor_distance(a, b) for a, b in zip(ours, theirs) if a is not None and b is not None]
    return max(errors, default=0.0)


def _tensor_distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    ours, theirs = (flat_float64(each).numpy() for each in (first, second))
    if not is_inexact(first):
        return float((ours != theirs).any()) + float((ours != theirs).sum()) / max(ours.size, 1)
    # A mask's huge values would drown the rest.
    ordinary, also_ordinary = (np.abs(np.nan_to_num(each)) < thresholds.HUGE for each in (ours, theirs))
    if (ordinary != also_ordinary).any() or (np.isnan(ours) != np.isnan(theirs)).any():
        return math.inf
    ours, theirs = np.nan_to_num(ours[ordinary]), np.nan_to_num(theirs[ordinary])
    error = float(np.linalg.norm(ours - theirs))
    return error and error / (float(np.linalg.norm(ours)) or error)
