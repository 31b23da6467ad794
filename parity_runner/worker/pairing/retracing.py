"""Telling a wrong layer from one that works on other values.

A norm's output is off both if its epsilon is wrong and if a residual was dropped before it. So our layer is
run on their arrays. If one of them gives their result, the two sides part on the way to that array.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from typing import Collection, Iterator, NamedTuple, Sequence

import numpy as np

from ..protocol import thresholds as t
from ..protocol.keys import CallId
from .fitting import distance
from .forms import MOST_AXES, Arrays, Shape, size_of, squeezed
from .matching import match
from .tensors import TensorPairs, agreement_in


class OtherInput(NamedTuple):
    call: CallId
    ours: int  # the node that it gets on our side
    theirs: int  # the array that it gets on theirs


def retraced(tensors: TensorPairs, node: int) -> OtherInput | None:
    """From a tensor that is off or has no partner, go back through the layers that are right."""
    partners = [link.theirs.number for link in tensors.pairs.get(node, ())]
    found = None
    while True:
        earlier = _other_input(tensors, node, partners)
        if earlier is None or earlier.ours in tensors.pairs:
            return earlier or found
        found, node, partners = earlier, earlier.ours, [earlier.theirs]


def _other_input(tensors: TensorPairs, node: int, partners: Collection[int]) -> OtherInput | None:
    flow, least = tensors.flow, agreement_in(tensors.dtype)
    result = flow.nodes[node].key
    inputs = {
        n for key, n in flow.numbers.items() if key[:3] == (*result.call, "input") and tensors.is_float(n)
    }
    call = tensors.own.call(result.call)
    is_telling = partners or call.largest_parameter  # any block's activation would find some array
    if result.role != "output" or len(inputs) != 1 or not (call.is_leaf and is_telling):
        return None
    (given,) = inputs
    own, wanted = tensors.ours.read(given), partners or tensors.unclaimed
    found: list[tuple[int, np.ndarray]] = []
    for number, values in _likeliest(tensors, node, own):
        made = tensors.passes.result_of(result, values, tensors.own)
        # A layer that passes an array on as it is, as a ReLU may, would find that same array.
        if made is None or (made.size == values.size and distance(values, made) <= least):
            continue
        if _is_among(made, tensors.theirs, wanted, least):
            found.append((number, values))
            if partners:
                break
    # With no partner to aim at, a layer also finds the results of any other with its weights, as new norms
    # have. So all that it finds must be copies of one array, or one for each sample.
    distinct = {values.tobytes() for _, values in found}
    is_clear = found and len(distinct) * len(found[0][1]) <= len(own)
    return OtherInput(result.call, given, found[0][0]) if is_clear else None


def _likeliest(tensors: TensorPairs, node: int, own: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Their arrays that are most like our input, and the latest before it, which a slip would pick up."""
    made_at = {link.theirs.number: n for n, links in tensors.pairs.items() if n < node for link in links}
    others = functools.partial(_others, own, tensors.theirs, agreement_in(tensors.dtype))
    alike = heapq.nlargest(t.MOST_RETRACED, others(range(len(tensors.keys))), key=lambda each: each[0])
    latest = itertools.islice(others(sorted(made_at, key=lambda n: -made_at[n])), t.MOST_RETRACED)
    return [(number, values) for _, number, values in (*alike, *latest)]


def _others(
    own: np.ndarray, theirs: Arrays, least: float, numbers: Sequence[int]
) -> Iterator[tuple[float, int, np.ndarray]]:
    """Their arrays that could stand in for ours, or for one of its samples, each with its likeness."""
    for samples in sorted({1, len(own)}) if own.size >= t.SHORTEST_ROW else ():
        parts = np.split(own, samples)
        for number in (n for n in numbers if size_of(theirs.shapes[n]) == parts[0].size):
            layouts = _layouts(theirs.read(number), parts[0].shape)
            if all(distance(part, values) > least for part in parts for values in layouts):  # or it is ours
                yield from ((max(_cosine(part, each) for part in parts), number, each) for each in layouts)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Not the distance: a branch is far from the sum that it is part of, but points the same way."""
    first, second = ((each - each.mean()).reshape(-1) for each in (first, second))
    return float(first @ second) / (float(np.linalg.norm(first) * np.linalg.norm(second)) or math.inf)


def _layouts(array: np.ndarray, shape: Shape) -> list[np.ndarray]:
    array = array.squeeze()
    orders = itertools.permutations(range(array.ndim)) if array.ndim <= MOST_AXES else ()
    fitting = [each for each in map(array.transpose, orders) if each.shape == squeezed(shape)]
    return [each.reshape(shape) for each in fitting or [array]]


def _is_among(made: np.ndarray, theirs: Arrays, numbers: Collection[int], least: float) -> bool:
    alike = [n for n in numbers if size_of(theirs.shapes[n]) == made.size]
    among = Arrays([theirs.shapes[n] for n in alike], lambda place: theirs.read(alike[place]))
    return bool(alike and match(Arrays([made.shape], lambda _: made), among, least, furthest=least))
