"""One backward pass of the loop: the code that its loss came from, and the gradients that go in and out."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...worker.base import compat
from ...worker.base.tensors import is_strided
from ...worker.protocol import thresholds
from .entry import CALL, GIVEN, Use
from .excerpt import Excerpt
from .finite import are_equal
from .tape import UNSEEN, Tape

# An edge of the backward graph: (node, index among its results, next node, index among that one's inputs)
Edge = tuple[Any, int, Any, int]

# Nodes that need no entry on the tape. They hand gradients on unchanged, or to ops that have entries.
_GO_BETWEENS = ("AccumulateGrad", "CheckpointFunctionBackward", "_DDPSinkBackward")


class BackwardPass(contextlib.ExitStack):
    """A context around the loop's `backward()`. Its hooks read the gradients, and never change them."""

    def __init__(self, tape: Tape, model: torch.nn.Module, tensors: Any, seeds: Any, only: Any) -> None:
        """`tensors`, `seeds` and `only` are `backward`'s `tensors`, `grad_tensors` and `inputs`."""
        super().__init__()
        self._tape, self._only = tape, _as_list(only)
        self.losses = [root for root in _as_list(tensors) if isinstance(root, torch.Tensor)]
        self.excerpt, self.is_thorough = Excerpt(model), tape.is_thorough
        self.seeding = Excerpt(model)  # the code that computed `seeds`, if the loop gave any
        self.seeds: dict[str, torch.Tensor] = {}
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}  # the sum that this pass sent to each leaf
        self._held: dict[torch.Tensor, torch.Tensor | None] = {}  # each leaf's `.grad` before this pass
        self._blurred: set[torch.Tensor] = set()  # known only as a small change in a rounded sum
        self.obstacles: list[str] = []  # sentences on what the excerpt lacks
        self.leaves: list[torch.Tensor] = []  # empty unless the tape is thorough
        for number, (root, seed) in enumerate(
            zip(self.losses, _as_list(seeds) or [None] * len(self.losses), strict=False)
        ):
            name = f"loss {number + 1}" if number else "loss"
            if (use := tape.use_of(root)).entry.obstacle:
                self.obstacles.append(f"The loss {use.entry.obstacle}")
            else:
                self.excerpt.add(name, use, root.detach().clone())
                _add(self.seeds, name, torch.ones_like(root) if seed is None else seed)
            if seed is not None and tape.knows(seed):
                self.seeding.add(
                    f"the gradient of the {name}",
                    tape.use_of(seed)._replace(has_graph=False),
                    seed.detach().clone(),
                )
        self.obstacles += self.excerpt.obstacles
        oldest, tape.after_first_call = 0 if tape.is_thorough else tape.after_first_call, 0
        if self.obstacles or tape.is_thorough:
            self._account_for(list(_edges_behind(self.losses, oldest)))

    def note_held_gradients(self, copies: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
        """Before the pass. `copies` are those that have been made of each leaf's `.grad` already."""
        for leaf in filter(is_strided, self.leaves):
            if leaf.grad is None:
                self._held[leaf] = None
            elif is_strided(leaf.grad):
                self._held[leaf] = copies[leaf] if leaf in copies else leaf.grad.detach().clone()

    def scales(self) -> set[float]:
        """The GradScaler's factor on each path from the loss back to a call or a weight.

        More than one factor means that only some terms of the loss were scaled.
        """
        found, seen = set(), set()
        pending = [(use, 1.0) for name, use in self.excerpt.roots.items() if name.startswith("loss")]
        while pending:
            use, factor = pending.pop()
            entry = use.makers[-1]
            if use.has_graph and (entry, factor) not in seen:
                seen.add((entry, factor))
                if (
                    entry.kind in (CALL, GIVEN)
                    or entry.takes_gradients
                    or not any(each.has_graph for each in entry.inputs.values())
                ):
                    found.add(factor)
                else:
                    pending += [(each, factor * (entry.scale or 1.0)) for each in entry.inputs.values()]
        return found or {1.0}

    def expected_gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """The loop's own gradients, which the program must give too. A leaf that got none has zeros."""
        wanted = [leaf for leaf in self.leaves if not self._only or any(leaf is each for each in self._only)]
        known = {
            leaf: self.gradients[leaf] if leaf in self.gradients else torch.zeros_like(leaf)
            for leaf in wanted
            if leaf not in self._blurred
        }
        return {} if self.obstacles else known

    def _account_for(self, edges: list[Edge]) -> None:
        """Note an obstacle if a node of the graph belongs to no entry, and hook the leaves."""
        if not self.obstacles and not any(entry.takes_gradients for entry in self.excerpt.entries):
            owned = self._owned()
            stranger = next((node for node, *_ in edges if not _is_accounted_for(node, owned)), None)
            if stranger is not None:
                self.obstacles.append(f"Part of the backward pass, at {compat.node_name(stranger)}, {UNSEEN}")
        if self.obstacles:
            self._add_calls_behind_strangers(edges)
        in_graph = [target.variable for _, _, target, _ in edges if hasattr(target, "variable")]
        self.leaves = list(dict.fromkeys([*self.excerpt.leaves, *in_graph])) if self._tape.is_thorough else []
        for leaf in self.leaves:
            self.callback(leaf.register_hook(functools.partial(self._arrive, leaf)).remove)

    def _arrive(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """Autograd has not added this to `.grad` yet. So a fused kernel has added whatever is new there."""
        held = self._held.pop(leaf, leaf.grad)
        if leaf.grad is not None and held is not leaf.grad and not are_equal(leaf.grad, held):
            added = leaf.grad.detach() - (0 if held is None else held)
            _add(self.gradients, leaf, added)
            if held is not None and added.norm() < thresholds.MOST * held.norm():
                self._blurred.add(leaf)
            # Under reentrant checkpoints, gradients arrive several times.
            self._held[leaf] = leaf.grad.detach() + (0 if gradient is None else gradient.detach())
        _add(self.gradients, leaf, gradient)

    def _owned(self) -> set[int]:
        return {number for entry in self.excerpt.included for number in entry.nodes}

    def _add_calls_behind_strangers(self, edges: list[Edge]) -> None:
        """Check a module's call even if its output went into code that was not recorded.

        That output becomes a root of the excerpt, and the gradient that comes back to it becomes its seed.
        """

        def take(name: str, position: int, produced: Any, received: Any) -> None:
            _add(self.seeds, name, produced[position])

        users: dict[Use, list[tuple[Any, int]]] = defaultdict(list)
        for node, position, target, number in edges:
            if output := self._tape.outputs_at(target).get(number):
                users[output].append((node, position))
        for output in sorted(users, key=lambda use: -use.entry.number):
            owned, name = self._owned().union(output.entry.nodes), f"unseen use {len(self.excerpt.roots)}"
            for node, position in users[output]:
                if compat.node_number(node) not in owned:
                    self.excerpt.add(name, output)
                    self.callback(node.register_hook(functools.partial(take, name, position)).remove)


def _is_accounted_for(node: Any, owned: set[int]) -> bool:
    name = compat.node_name(node)
    # Autocast keeps a weight's cast from one call to the next.
    is_cached = name == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable")
    return compat.node_number(node) in owned or name in _GO_BETWEENS or is_cached


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


def _edges_behind(roots: list[torch.Tensor], oldest: int) -> Iterator[Edge]:
    """Walk the backward graph. To save time, stop at nodes whose number is below `oldest`."""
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
