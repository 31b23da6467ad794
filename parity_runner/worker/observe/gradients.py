"""Which call made each node of the backward graph, and which call each gradient comes from.

The graph is only read and hooked, never changed: an inserted clone or view would alter strides and
in-place effects, and hide faults. A tensor that several calls use gets a share of its gradient from
each, and the shares are kept apart so that an error is charged to the call that made it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Sequence, Tuple

import torch

from ..base import compat
from ..base.tensors import is_strided
from ..protocol.keys import INNER_GRADIENT, ROOT, Key
from .calls import Call

Edge = Tuple[Any, int]  # a node and which of its gradients, or a parameter's id and 0
# "own", or "base" for an overwritten view. Hooks carry this, since a node whose hook holds it is never freed.
Route = str


class Share(NamedTuple):
    owner: Call
    parts: list[torch.Tensor]  # to be added: one for each use of the tensor


@dataclass(eq=False)
class Site:
    """A parameter, or one value that crossed a module's boundary."""

    keys: list[Key]  # each boundary that it crossed, in order
    enclosing: Call | None  # the call that adds its shares up; None for a parameter
    shape: tuple[int, ...]
    edge: Edge
    base_edge: Edge | None = None  # if it is a view
    fills_base: bool = False  # the base's gradient, reshaped, is its own
    route: Route | None = "own"  # which hook brings its gradient; None once the pass is over
    slots: dict[Call, str] = field(default_factory=dict)  # its name among each receiver's inputs
    hooked_by: Call | None = None  # the call that put a gradient hook of its own on it
    users: list[Call] = field(default_factory=list)
    parts: dict[int, dict[Call, list[torch.Tensor]]] = field(default_factory=dict)  # by backward pass
    arrivals: list[int] = field(default_factory=list)  # the number of each, with the present one last
    is_nested: bool = False  # the present one is in a backward pass within the backward pass
    inner_arrivals: int = 0

    @property
    def is_parameter(self) -> bool:
        return self.enclosing is None

    def total_keys(self) -> list[Key]:
        return [key.total_gradient.at_arrival(self.arrivals[-1]) for key in self.keys]

    def share_key(self, owner: Call) -> Key:
        first = self.keys[0]
        if self.is_parameter:
            prefix = owner.id.module + "."
            name = first.name[len(prefix) :] if first.name.startswith(prefix) else first.name
            return owner.key("param_grad", name)
        name = self.slots.get(owner) or f"{first.module}[{first.number}].{first.role}.{first.name}"
        return owner.key("grad_input", name)


OnGradient = Callable[[Site, "dict[Key, Share]", torch.Tensor], "torch.Tensor | None"]


class GradientWatch:
    def __init__(
        self,
        on_gradient: OnGradient,
        on_inner_gradient: Callable[[Key, torch.Tensor, list[Call]], None],
        on_node: Callable[[Call, Any], None],
        in_forward: Callable[[], bool],
        recorded_arrivals: Callable[[Key, bool], Sequence[int]],
    ) -> None:
        """An inner gradient is one that the model takes within its forward pass, by `autograd.grad`."""
        self._recorded_arrivals, self.nested_passes = recorded_arrivals, 0
        self._in_forward, self._on_inner_gradient = in_forward, on_inner_gradient
        self._on_gradient, self._on_node = on_gradient, on_node
        self.owners: dict[Any, Call] = {}
        self.sites: dict[Edge, Site] = {}
        self._consumers: dict[Edge, list[tuple[Any, int]]] = defaultdict(list)
        self._hooked: set[tuple[Any, int]] = set()
        self._parameter_hooks: list[Any] = []
        self._reserved: dict[int, Call] = {}  # by the node's number

    def reserve(self, numbers: range, owner: Call) -> None:
        """Give the nodes with these numbers to `owner`, even those behind a tensor that it only stores.

        A compiled call has one node for all its results, so the other side's must own as much.
        """
        for number in numbers:
            self._reserved.setdefault(number, owner)

    def watch_parameter(self, name: str, parameter: torch.Tensor) -> None:
        edge = (id(parameter), 0)
        site = self.sites[edge] = Site([Key(ROOT, 0, "parameter", name)], None, tuple(parameter.shape), edge)
        # Not a partial: old releases ask a hook that returns a gradient for its name.
        self._parameter_hooks.append(parameter.register_hook(lambda grad: self._arrive(site, "own", grad)))

    def watch(self, key: Key, tensor: torch.Tensor, maker: Call, enclosing: Call) -> Site | None:
        """Note a boundary that `tensor` crosses. The nodes behind it that are new belong to `maker`."""
        if tensor.grad_fn is None:
            return None
        self._claim(tensor.grad_fn, maker)
        if not is_strided(compat.shard_of(tensor)):
            return None
        edge = (tensor.grad_fn, tensor.output_nr)
        if edge not in self.sites:
            site = self.sites[edge] = Site([], enclosing, tuple(tensor.shape), edge)
            site.hooked_by = maker if compat.hooks_of(tensor) else None
            compat.on_gradient(tensor, functools.partial(self._arrive, site, "own"))
            self._watch_base(site, tensor)
        self.sites[edge].keys.append(key)
        return self.sites[edge]

    def _watch_base(self, site: Site, tensor: torch.Tensor) -> None:
        """A view that is overwritten in place drops out of the graph, and its base gets the gradient."""
        base = compat.view_base(tensor)
        if base is None or base.grad_fn is None:
            return
        site.base_edge = (base.grad_fn, base.output_nr)
        is_reshape = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
        site.fills_base = is_reshape and site.base_edge not in self.sites
        if site.fills_base:
            compat.on_gradient(base, functools.partial(self._arrive, site, "base"))

    def _is_overwritten_view(self, site: Site) -> bool:
        via_base = self._consumers.get(site.base_edge, []) if site.base_edge else []
        return any(type(node).__name__ == "CopySlices" for node, _ in via_base)

    def overwritten_views(self) -> list[Key]:
        return [key for site in self.sites.values() if self._is_overwritten_view(site) for key in site.keys]

    def _claim(self, newest: Any, maker: Call) -> None:
        pending, reserved = [newest], self._reserved
        while pending:
            node = pending.pop()
            if node in self.owners:
                continue
            owner = self.owners[node] = reserved.get(compat.node_number(node), maker) if reserved else maker
            owner.hides_ops |= isinstance(node, torch.autograd.function.BackwardCFunction)
            compat.before_node(node, functools.partial(self._on_node, owner, compat.node_name(node)))
            for position, (target, number) in enumerate(node.next_functions):
                if type(target).__name__ == "AccumulateGrad":
                    self._consumers[id(target.variable), 0].append((node, position))
                elif target is not None:
                    self._consumers[target, number].append((node, position))
                    pending.append(target)

    def claim_all(self, results: list[torch.Tensor], maker: Call) -> None:
        """In a backward pass: give `maker` the nodes behind these tensors that have no owner yet."""
        for node in filter(None, (each.grad_fn for each in results)):
            self._claim(node, maker)
        self.arm()

    def arm(self) -> None:
        """Once the users of each site are known, hook their nodes wherever shares must be told apart."""
        self._reserved.clear()  # autograd's own thread numbers its nodes anew
        for site in self.sites.values():
            if site.base_edge and site.fills_base and self._is_overwritten_view(site):
                site.edge, site.route = site.base_edge, "base"
            site.users = self._users_of(site)
            if len(site.users) > 1 or site.hooked_by:
                for node, position in self._consumers.get(site.edge, []):
                    if (node, position) not in self._hooked:
                        self._hooked.add((node, position))
                        node.register_hook(functools.partial(_keep_part, site, self.owners[node], position))

    def _arrive(self, site: Site, route: Route, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if self._in_forward():
            site.parts = {}
            if gradient is not None and route == site.route and not site.is_parameter:
                self._arrive_in_forward(site, gradient)
            return None
        if route != site.route or gradient is None:
            return None
        with compat.unobserved():
            total = _shaped(gradient, site.shape)
            parts = site.parts.pop(compat.running_backward_pass(), None)
            parts = parts or {owner: [total] for owner in site.users[:1]}
            shares = {site.share_key(owner): Share(owner, values) for owner, values in parts.items()}
            site.is_nested = self.nested_passes > 0
            site.arrivals.append(self._number_for(site, list(shares)))
            shares = {key.at_arrival(site.arrivals[-1]): share for key, share in shares.items()}
            replacement = self._on_gradient(site, shares, total)
            if not site.is_parameter:
                self._on_node(self.owners[site.edge[0]], compat.node_name(site.edge[0]))
            return None if replacement is None else _shaped(replacement, tuple(gradient.shape))

    def _number_for(self, site: Site, shares: list[Key]) -> int:
        """That of the recorded arrival from the same calls and kind of pass. Autocast may put one off."""
        recorded = (n for share in reversed(shares) for n in self._recorded_arrivals(share, site.is_nested))
        return next(n for n in itertools.chain(recorded, itertools.count()) if n not in site.arrivals)

    def _arrive_in_forward(self, site: Site, gradient: torch.Tensor) -> None:
        first, site.inner_arrivals = site.keys[0], site.inner_arrivals + 1
        key = first._replace(role=INNER_GRADIENT, name=f"{first.role}.{first.name}#{site.inner_arrivals}")
        self._on_inner_gradient(key, gradient, self._users_of(site))

    def _users_of(self, site: Site) -> list[Call]:
        return list(dict.fromkeys(self.owners[node] for node, _ in self._consumers.get(site.edge, [])))

    def release(self) -> None:
        for hook in self._parameter_hooks:
            hook.remove()
        # Nodes hold hooks that hold nodes, a cycle through C++ that the collector cannot see.
        for site in self.sites.values():
            site.edge, site.base_edge, site.route, site.parts = (None, 0), None, None, {}
        for table in (self.owners, self.sites, self._consumers, self._hooked, self._reserved):
            table.clear()


def _keep_part(site: Site, owner: Call, position: int, produced: Any, received: Any) -> None:
    if produced[position] is not None:
        with compat.unobserved():
            parts = site.parts.setdefault(compat.running_backward_pass(), {})
            parts.setdefault(owner, []).append(_shaped(produced[position], site.shape))


def _shaped(gradient: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return gradient if tuple(gradient.shape) == shape else gradient.reshape(shape)
