"""Our forward pass as a graph: each tensor at a module's boundary, and those that it was computed from."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Iterator, Sequence

import torch

from ..base import compat
from ..protocol.keys import LOSS, ROOT, CallId, Key

_WEIGHT = -1  # among a tensor's sources


@dataclass
class Node:
    key: Key  # under which it first crossed a boundary
    maker: CallId
    parents: list[int]
    is_table: bool  # it depends on no weight and no float input, as a mask or rotary angles do

    @property
    def is_given(self) -> bool:
        return self.key.module == ROOT and self.key.role == "input"


@dataclass
class Flow:
    """An op handler, which follows where each tensor came from. Nodes are numbered as they are computed."""

    nodes: list[Node] = field(default_factory=list)
    numbers: dict[Key, int] = field(default_factory=dict)  # by each of a node's keys
    callers: dict[CallId, CallId | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sources = importlib.import_module("torch.utils.weak").WeakTensorKeyDictionary()

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        results = proceed(op, args, kwargs)
        sources = frozenset().union(*map(self._sources_of, _tensors_in([*args, *kwargs.values()])))
        for result in _tensors_in([results]):
            self._sources[result] = sources
            base = compat.view_base(result) if compat.op_writes(op) else None
            if base is not None:
                self._sources[base] = sources | self._sources_of(base)
        return results

    def _sources_of(self, tensor: torch.Tensor) -> frozenset[int]:
        own = frozenset([_WEIGHT] if isinstance(tensor, torch.nn.Parameter) else [])
        return self._sources.get(tensor, own)

    def cross(self, key: Key, tensor: torch.Tensor, maker: CallId, seen_as: Key | None) -> None:
        if seen_as in self.numbers:
            self.numbers[key] = self.numbers[seen_as]
        elif LOSS not in (key.module, maker.module):
            sources = self._sources_of(tensor)
            parents = sorted(sources - {_WEIGHT})
            node = Node(
                key, maker, parents, _WEIGHT not in sources and all(self.nodes[n].is_table for n in parents)
            )
            node.is_table &= not (node.is_given and tensor.is_floating_point())
            self.numbers[key] = len(self.nodes)
            self._sources[tensor] = frozenset([len(self.nodes)])
            self.nodes.append(node)

    @property
    def outputs(self) -> dict[Key, int]:
        """The node of each of the model's outputs."""
        return {key: n for key, n in self.numbers.items() if key[:3] == (ROOT, 0, "output")}

    def earlier_pairs(self, paired: Collection[int]) -> dict[int, frozenset[int]]:
        """For each of the paired nodes, those that it was computed from with no other pair between."""
        before: list[frozenset[int]] = []
        for node in self.nodes:
            before.append(frozenset().union(*([n] if n in paired else before[n] for n in node.parents)))
        return {number: before[number] for number in paired}

    def depths(self) -> list[int]:
        """For each node, how deep the outermost call lies that returns it, or else the one that takes it."""
        of_calls = {call: len(list(self._outward(call))) for call in self.callers}
        depths = [of_calls[node.key.call] for node in self.nodes]
        for key, number in self.numbers.items():
            depths[number] = (
                min(depths[number], of_calls[key.call]) if key.role == "output" else depths[number]
            )
        return depths

    def around(self, calls: Collection[CallId]) -> CallId:
        """The smallest call that holds all of these."""
        chains = [list(self._outward(call)) for call in set(calls)]
        return next((call for call in chains[0] if all(call in each for each in chains)), CallId(ROOT, 0))

    def _outward(self, call: CallId | None) -> Iterator[CallId]:
        while call is not None:
            yield call
            call = self.callers.get(call)


def _tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)
