"""Our tensors and their arrays as rows of the table of pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from ..protocol import thresholds as t
from ..protocol.ports import Break, PairRow
from .stored import is_float, label_of
from .tensors import TensorPairs


def tensor_rows(tensors: TensorPairs, lost: Break | None) -> Iterator[PairRow]:
    outputs, places, proven = set(tensors.flow.outputs.values()), tensors.places, _proven(tensors, lost)
    charged = {n: places.charged_with(end) for end in tensors.pairs for n in (end, *places.stretches[end])}
    for number, node in enumerate(tensors.flow.nodes):
        if number not in outputs and (node.is_given or not tensors.is_float(number)):
            continue
        kind = "output" if number in outputs else "tensor"
        row = PairRow(kind, label_of(node.key), None, key=node.key, charged_to=charged.get(number))
        if number not in proven:
            yield row
        for link in tensors.pairs[number] if number in proven else ():
            theirs = label_of(tensors.keys[link.theirs.number])
            yield replace(row, theirs=theirs, view=link.view, distance=tensors.distances[number])
    for key in (tensors.keys[number] for number in tensors.unclaimed):
        if key.is_result or is_float(tensors.values, key):
            yield PairRow("output" if key.is_result else "tensor", None, label_of(key))


def _proven(tensors: TensorPairs, lost: Break | None) -> set[int]:
    """The pairs to list. Behind a break, and at a dump's output, a far one may be any look-alike."""
    flow = tensors.flow
    first = flow.numbers[lost.before] if lost else len(flow.nodes)
    outputs = set(flow.outputs.values())

    def is_proven(number: int, distance: float) -> bool:
        if number in outputs and (tensors.results or distance >= t.ALIKE):
            return bool(tensors.results)
        return distance < t.MAY_HIDE_A_BREAK or number < first or (number == first and distance < t.ALIKE)

    return {number for number, distance in tensors.distances.items() if is_proven(number, distance)}
