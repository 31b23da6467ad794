"""Our tensors and their arrays as rows of the table of pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from ..protocol.ports import PairRow
from .stored import is_float, label_of
from .tensors import TensorPairs


def tensor_rows(tensors: TensorPairs) -> Iterator[PairRow]:
    outputs, places = set(tensors.flow.outputs.values()), tensors.places
    # A program says which its outputs are, so those pairs hold however far off they are.
    proven = tensors.pairs.keys() - (tensors.doubtful() - (outputs if tensors.results else set()))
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
