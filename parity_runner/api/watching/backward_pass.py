"""One backward pass of the loop: which calls it reaches, and the gradients that go into and out of each."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...worker.base import compat
from .seen_call import SeenCall


class BackwardPass:
    """A context around it. It only reads: each hook leaves the gradients as they are."""

    def __init__(self, watch: object, tensors: Any, seeds: Any, oldest: int) -> None:
        """To save time, it may be told the `oldest` node to look behind. Parameters then go unwatched."""
        self._mark, self._undo = id(watch), contextlib.ExitStack()
        self.losses = [root for root in _as_list(tensors) if isinstance(root, torch.Tensor)]
        edges = list(_edges_behind(self.losses, oldest))
        targets = {root.grad_fn for root in self.losses if root.grad_fn} | {
            target for _, _, target, _ in edges
        }
        calls = {call for target in targets for call, _ in self._outputs_at(target).values()}
        self.calls: list[SeenCall] = sorted(calls, key=lambda call: call.nodes.start)
        for call in self.calls:
            call.seeds, call.gradients = {}, {}
        for root, seed in zip(self.losses, _as_list(seeds) or [None] * len(self.losses), strict=False):
            if output := self._outputs_at(root.grad_fn).get(root.output_nr):
                _add(output[0].seeds, output[1], torch.ones_like(root) if seed is None else seed)
        self.bypassed: list[SeenCall] = []  # calls whose outputs are not all that the loss takes from them
        self._watch_outputs(edges)
        if not oldest:
            self._watch_parameters(edges)

    def __enter__(self) -> "BackwardPass":
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _outputs_at(self, node: Any) -> dict[int, tuple[SeenCall, str]]:
        return {} if node is None else node.metadata.get(self._mark, {})

    def _maker_of(self, node: Any) -> SeenCall | None:
        return next((call for call in self.calls if compat.node_number(node) in call.nodes), None)

    def _watch_outputs(self, edges: list[tuple[Any, int, Any, int]]) -> None:
        """Only the shares from outside the call count: a model's own loss also sends one to its logits."""

        def take(call: SeenCall, name: str, position: int, produced: Any, received: Any) -> None:
            _add(call.seeds, name, produced[position])

        for node, position, target, number in edges:
            output = self._outputs_at(target).get(number)
            if output and compat.node_number(node) not in output[0].nodes:
                self._undo.callback(node.register_hook(functools.partial(take, *output, position)).remove)

    def _watch_parameters(self, edges: list[tuple[Any, int, Any, int]]) -> None:
        """Those whose whole gradient comes through one call's outputs, which a call made again can match."""
        users: dict[torch.Tensor, set[SeenCall | None]] = defaultdict(set)
        entered_sideways = {
            self._maker_of(root.grad_fn)
            for root in self.losses
            if root.grad_fn and not self._outputs_at(root.grad_fn)
        }
        by_the_loss = set(entered_sideways)
        for node, _, target, number in edges:
            if hasattr(target, "variable"):
                users[target.variable].add(self._maker_of(node))
            elif self._maker_of(node) is not self._maker_of(target) and number not in self._outputs_at(
                target
            ):
                entered_sideways.add(self._maker_of(target))
                if not self._maker_of(node):  # and not by another call, which shares autocast's weights
                    by_the_loss.add(self._maker_of(target))
        self.bypassed = [call for call in self.calls if call in by_the_loss]
        for parameter, (call, *others) in users.items():
            if call and not others and call not in entered_sideways:
                keep = functools.partial(_add, call.gradients, id(parameter))
                self._undo.callback(parameter.register_hook(keep).remove)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


def _edges_behind(roots: list[torch.Tensor], oldest: int) -> Iterator[tuple[Any, int, Any, int]]:
    """Each as a node and which of its results, and the node that gets this and as which of its gradients."""
    found = {root.grad_fn for root in roots if root.grad_fn}
    pending = list(found)
    while pending:
        node = pending.pop()
        for position, (target, number) in enumerate(
            node.next_functions if compat.node_number(node) >= oldest else ()
        ):
            if target is not None:
                yield node, position, target, number
                if target not in found:
                    found.add(target)
                    pending.append(target)


def _add(totals: dict[Any, torch.Tensor], name: Any, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        with torch.no_grad():
            totals[name] = totals[name] + gradient if name in totals else gradient.detach().clone()
