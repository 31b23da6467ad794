"""Where the ranks part from one device. The results decide whether they do, and the layers say where.

A tensor with no layout nearby may mean something else on the ranks, as a layer's output does whose bias is
added later. It is harmless if what is computed from it comes right again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable, Iterator, Sequence

from ..pairing.flow import Flow
from ..protocol.keys import LOSS, is_within, module_name
from ..protocol.ranks import BIAS_ON_EACH, COPIES_DIFFER, NOT_SUMMED, SCALED, Parting
from .rows import Row

_SAME_FACTOR = 0.02


class Partings:
    def __init__(self, rows: Sequence[Row], flow: Flow) -> None:
        self._rows = sorted((row for row in rows if row.key.role not in ("decision", "picks")), key=_position)
        self._flow = flow
        self._at: dict[tuple[int | None, str], list[Row]] = defaultdict(list)  # by node and phase
        for row in self._rows:
            self._at[row.node, row.key.phase] += [] if row.key.is_result else [row]
        self._children: dict[int | None, list[int]] = defaultdict(list)
        for number, node in enumerate(flow.nodes):
            for parent in node.parents:
                self._children[parent].append(number)
        self._has_right_gradient: dict[int, bool] = {}  # its own, or that of any tensor it was computed from
        for number, node in enumerate(flow.nodes):
            is_right = self._is_right(number, "backward")
            self._has_right_gradient[number] = bool(is_right) or any(
                map(self._has_right_gradient.get, node.parents)
            )
        self._is_used_rightly: dict[int, bool | None] = {}  # None if no tensor after it says either way
        for number in reversed(range(len(flow.nodes))):
            self._is_used_rightly[number] = self._of_uses(number)

    def found(self) -> list[Parting]:
        """The first parting, followed by the weights' gradients that are wrong on their own account."""
        spoilt = [row for row in self._rows if row.is_result and not row.is_near]
        first = next(self._suspects(spoilt), None)
        if first is None:
            return []
        others = (row for row in spoilt if row is not first and row.key.role == "param_grad")
        alone = [row for row in others if first.key.phase == "backward" and self._has_right_sources(row)]
        return [self._traced(first), *(_parting(row) for row in alone if self._origin(row) is None)]

    def _suspects(self, spoilt: Sequence[Row]) -> Iterator[Row]:
        has_outputs = any(row.is_result and row.key.role == "output" for row in self._rows)
        are_outputs_right = has_outputs and all(row.key.phase == "backward" for row in spoilt)
        for row in self._rows:
            if row.is_near:
                continue
            if row.is_result:
                yield row
            elif row.node is None or not (row.is_telling or self._is_given_wrongly(row)):
                continue
            elif row.key.phase == "backward":
                if spoilt and not self._leads_to_a_right_gradient(row):
                    yield row
            elif not (are_outputs_right or self._leads_to_a_right_tensor(row, has_outputs)):
                yield row

    def _is_given_wrongly(self, row: Row) -> bool:
        """Whether it is an integer tensor that a layer takes, such as a rank's share of the tokens."""
        return row.key.role == "input" and row.layout is not None and bool(self._children[row.node])

    def _leads_to_a_right_tensor(self, row: Row, has_outputs: bool) -> bool:
        """With no outputs to go by, a right gradient shows that the forward pass after it was right."""
        assert row.node is not None
        later = any(each.is_near and each.is_telling for each in self._after(row))
        is_used_rightly = later or bool(self._is_used_rightly[row.node])
        return is_used_rightly or (not has_outputs and self._has_right_gradient[row.node])

    def _leads_to_a_right_gradient(self, row: Row) -> bool:
        assert row.node is not None
        maker = self._flow.nodes[row.node].maker
        weights = (each for each in self._rows if each.key.is_result and each.owner == maker)
        return any(
            each.is_near and each.is_telling
            for each in (*self._after(row), *weights)
            if each.key.phase == "backward"
        ) or any(self._has_right_gradient[parent] for parent in self._parents(row.node))

    def _after(self, row: Row) -> list[Row]:
        """The later rows of the same tensor. A gradient's shares are no later forms of each other."""
        same = self._at[row.node, row.key.phase]
        return [each for each in same if each.position > row.position and each.key.role != "grad_input"]

    def _is_right(self, node: int, phase: str) -> bool | None:
        rows = [row for row in self._at[node, phase] if row.is_telling and row.key.role != "grad_input"]
        return any(row.is_near for row in rows) if rows else None

    def _of_uses(self, node: int) -> bool | None:
        """Every use must come right: an expert that got none of the wrong tokens proves nothing.

        One is enough for a mask or a table, which layers behind the true fault use too.
        """
        known = []
        for child in self._children[node]:
            own, later = self._is_right(child, "forward"), self._is_used_rightly[child]
            known += [] if own is None and later is None else [bool(own or later)]
        return (any if self._flow.nodes[node].is_table else all)(known) if known else None

    def _parents(self, node: int) -> list[int]:
        return self._flow.nodes[node].parents

    # Following a wrong form back to where it began

    def _sources(self, row: Row) -> list[Row]:
        """The rows of the tensors that this one was computed from."""
        phase = row.key.phase
        earlier = [each for each in self._at[row.node, phase] if each.position < row.position]
        if row.node is not None and earlier and row.key.role != "grad_input":
            return earlier if phase == "backward" else earlier[-1:]
        if phase == "forward":
            nodes = self._parents(row.node) if row.node is not None else []
        elif row.node is None:
            nodes = [
                n for key, n in self._flow.numbers.items() if key.role == "output" and key.call == row.owner
            ]
        else:
            inner = (
                n
                for n in self._children[row.node]
                if is_within(self._flow.nodes[n].maker.module, module_name(row.owner))
            )
            nodes = list(inner)
        return [self._at[node, phase][-1] for node in nodes if self._at[node, phase]]

    def _has_right_sources(self, row: Row) -> bool:
        sources = self._sources(row)
        return bool(sources) and all(each.is_near for each in sources)

    def _traced(self, row: Row) -> Parting:
        origin = self._origin(row)
        if origin is None:
            return _parting(row)
        start, symptom, factors = origin
        ranks = sorted(start.by_rank)
        return Parting(start.key, start.owner, start.key.phase, _error(row), ranks, symptom, factors, row.key)

    def _origin(self, row: Row) -> tuple[Row, str, list[float]] | None:
        """A partial sum, or a gradient with a new factor, is legal until it is used as if it were whole."""
        if row.symptom.name in (NOT_SUMMED, COPIES_DIFFER):
            start = self._first_with(row, lambda each: bool(each.layout and each.layout.is_summed))
            if start and not is_within(module_name(row.owner), module_name(start.owner)):
                return start, NOT_SUMMED, []
        gradients = [r for r in self._rows if r.key.phase == "backward" and r.is_near and r.is_telling]
        usual = next(
            (each.layout.factor for each in gradients if each.layout and not each.key.is_result), 1.0
        )
        start = self._first_with(row, lambda each: bool(each.layout and each.layout.factor != usual))
        if start is None or start.layout is None or row.key.phase != "backward":
            return None
        change = start.layout.factor / usual
        explains = all(math.isclose(each, change, rel_tol=_SAME_FACTOR) for each in row.symptom.factors)
        is_shown = (
            row.symptom.name == SCALED and explains if row.key.is_result else len(self._sources(row)) > 1
        )
        return (start, SCALED, [change]) if is_shown else None

    def _first_with(self, row: Row, has_form: Callable[[Row], bool]) -> Row | None:
        start = None
        while True:
            sources = [each for each in self._sources(start or row) if each.is_near and has_form(each)]
            if not sources or sources[0].owner.module == LOSS:
                return start
            start = sources[0]


def _position(row: Row) -> float:
    return row.position


def _error(row: Row) -> float | None:
    return row.distance if math.isfinite(row.distance) else None


def _parting(row: Row) -> Parting:
    name, factors = row.symptom
    ranks = sorted(row.by_rank) if name in (NOT_SUMMED, BIAS_ON_EACH) else row.worst_ranks
    return Parting(row.key, row.owner, row.key.phase, _error(row), ranks, name, list(factors))
