"""One call that the loop made, with all that it takes to make it again on a copy."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...worker.base import compat, devices, nest
from ...worker.base.tensors import is_strided
from ...worker.models.source import SeenStep
from ...worker.protocol.keys import STEP, Key
from ...worker.step.snapshot import Snapshot


class RandomState:
    def __init__(self, device: torch.device) -> None:
        owners = [owner for owner in (torch, devices.of(device).module) if hasattr(owner, "get_rng_state")]
        self._of_torch = [(owner, owner.get_rng_state()) for owner in owners]
        self._of_python, self._of_numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for owner, state in self._of_torch:
            owner.set_rng_state(state)
        random.setstate(self._of_python)
        np.random.set_state(self._of_numpy)


class SeenCall:
    """Only its outputs' graph holds it, so one that no backward pass follows is freed with that."""

    def __init__(
        self, watch: object, name: str, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._mark, self.name, self.module = id(watch), name, module
        self.inputs = nest.mapped(
            (args, kwargs), lambda _, t: t.detach().clone().requires_grad_(t.requires_grad)
        )
        tensors = (
            t for group in (module.parameters(), dict(nest.tensors_in(self.inputs)).values()) for t in group
        )
        self.device = next(tensors, torch.empty(0)).device
        self.autocast = compat.autocast_dtype(self.device)
        self._snapshots = [Snapshot(each) for each in module.modules()]
        self._random_state = RandomState(self.device)
        self.seeds: dict[str, torch.Tensor] = {}  # the gradient that the loop's loss gave each output
        self.gradients: dict[int, torch.Tensor] = {}  # by the parameter's id, if this call's alone
        self._first_node = compat.newest_node_number() + 1

    def finish(self, output: Any) -> None:
        self.nodes = range(self._first_node, compat.newest_node_number() + 1)
        self._random_after = devices.of(self.device).random_state()
        outputs = [(name, tensor) for name, tensor in nest.tensors_in(output) if is_strided(tensor)]
        self._outputs = [(name, tensor.detach(), compat.version(tensor)) for name, tensor in outputs]
        for name, tensor in outputs:
            if tensor.grad_fn is not None and compat.node_number(tensor.grad_fn) in self.nodes:
                metadata: Any = tensor.grad_fn.metadata
                metadata.setdefault(self._mark, {}).setdefault(tensor.output_nr, (self, name))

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
        """For a while, the user's module has the buffers and attributes that this call found."""
        present = [Snapshot(each) for each in self.module.modules()]
        gradients = [(parameter, parameter.grad) for parameter in self.module.parameters()]
        try:
            for snapshot in self._snapshots:
                snapshot.restore()
            yield
        finally:
            for snapshot in present:
                snapshot.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient
