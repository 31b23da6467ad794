"""One call that the loop made, with all that it takes to make it again on a copy."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from ...worker.base import compat, devices, nest
from ...worker.base.tensors import dense, holding, is_real, is_strided
from ...worker.models.source import SeenStep
from ...worker.protocol.keys import STEP, Key
from ...worker.step.snapshot import Snapshot
from .random_state import RandomState, generators_in


class SeenCall:
    """Only its outputs' graph holds it, so one that no backward pass follows is freed with that."""

    def __init__(
        self,
        watch: object,
        name: str,
        module: torch.nn.Module,
        inputs: Any,
        generators: list[torch.Generator],
    ) -> None:
        self._mark, self.name, self.module = id(watch), name, module
        self.inputs = nest.mapped(inputs, lambda _, t: t.detach().clone().requires_grad_(t.requires_grad))
        tensors = (
            t for group in (module.parameters(), dict(nest.tensors_in(self.inputs)).values()) for t in group
        )
        self.device = next(tensors, torch.empty(0)).device
        self.autocast = compat.autocast_dtype(self.device)
        self._snapshots = [Snapshot(each) for each in module.modules()]
        self._generators = [*generators, *generators_in(inputs)]
        self._random_state = RandomState(self.device, self._generators)
        self._weights: dict[torch.Tensor, torch.Tensor] = {}
        self.seeds: dict[str, torch.Tensor] = {}  # the gradient that the loop's loss gave each output
        self.gradients: dict[int, torch.Tensor] = {}  # by the parameter's id, if this call's alone
        self._first_node = compat.newest_node_number() + 1

    def keep_weights(self) -> None:
        """The call or its backward pass may change them, as a codebook or an optimizer in a hook does."""
        self._weights = {p: dense(p).clone() for p in self.module.parameters() if is_strided(p)}

    def finish(self, output: Any) -> None:
        self.nodes = range(self._first_node, compat.newest_node_number() + 1)
        self._random_after = devices.of(self.device).random_state()
        outputs = [(name, tensor) for name, tensor in nest.tensors_in(output) if is_strided(tensor)]
        self._outputs = [(name, tensor.detach(), compat.version(tensor)) for name, tensor in outputs]
        for name, tensor in outputs:
            if tensor.grad_fn is not None and compat.node_number(tensor.grad_fn) in self.nodes:
                metadata: Any = tensor.grad_fn.metadata
                metadata.setdefault(self._mark, {}).setdefault(tensor.output_nr, (self, name))

    @property
    def is_spoilt(self) -> bool:
        """By a NaN or an infinity in its outputs, other than a mask's."""
        return not all(t.max() < math.inf for _, t, _ in self._outputs if is_real(t) and t.numel())

    def as_model(self) -> torch.nn.Module:
        """A part of the model goes inside empty modules, so that its layers keep their names."""
        model = self.module
        for name in reversed(self.name.split(".") if self.name else ()):
            holder = torch.nn.Module()
            holder.add_module(name, model)
            holder.training, model = self.module.training, holder
        if self.name:
            model.forward = functools.partial(self.module)
        return model

    def as_step(self, model: torch.nn.Module, with_gradients: bool) -> SeenStep:
        """An output that the loop has overwritten since is left out."""
        results = {
            Key(STEP, 0, "output", name): tensor
            for name, tensor, version in self._outputs
            if compat.version(tensor) == version
        }
        for name, parameter in model.named_parameters() if with_gradients else ():
            if id(parameter) in self.gradients:
                results[Key(STEP, 0, "param_grad", name)] = self.gradients[id(parameter)]
        return SeenStep(self._random_state.restore, self._random_after, results)

    @contextlib.contextmanager
    def as_it_began(self) -> Iterator[None]:
        """For a while, the user's module has the weights, buffers and attributes that this call found."""
        present: list[Any] = [
            *map(Snapshot, self.module.modules()),
            RandomState(self.device, self._generators),
        ]
        gradients = [(parameter, parameter.grad) for parameter in self.module.parameters()]
        changed = {p: old for p, old in self._weights.items() if not torch.equal(dense(p), old)}
        try:
            for snapshot in self._snapshots:
                snapshot.restore()
            with holding({p: p for p in changed}, changed), contextlib.ExitStack() as stack:
                for parameter, _ in gradients:  # on a copy, these would step the loop's own optimizer
                    stack.enter_context(patch.dict(compat.accumulation_hooks_of(parameter), clear=True))
                yield
        finally:
            for state in present:
                state.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient
