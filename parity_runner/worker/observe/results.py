"""A step's results: all that its caller can see afterwards."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from ..base.tensors import digest, is_inexact, is_readable
from ..protocol.keys import LOSS, ROOT, STEP, CallId, Key, Role
from .outputs import as_tensor, leaves_of

STATE_ROLES = ("buffer", "parameter", "input")


class Results:
    """One step's results. The tensors are the model's own, and so are valid only until the next pass.

    Their roles are output, text, loss, param_grad, grad_input and STATE_ROLES. A parameter is listed only if
    the step changed it.
    """

    def __init__(
        self,
        output: Any,
        maker_of: Callable[[Any], CallId],
        initial_parameter: Callable[[str], torch.Tensor | None],
    ) -> None:
        self.tensors: dict[Key, torch.Tensor] = {}
        self.unread: dict[str, str] = {}  # the type of each output that cannot be read
        self.loss: torch.Tensor | None = None  # the one that was differentiated, even if it is ours
        self.initial_parameter = initial_parameter
        self.has_backward = True  # as in `Source`
        self._makers: dict[Key, CallId] = {}
        self._parameters: set[str] = set()
        for name, leaf in leaves_of(output):
            tensor = as_tensor(leaf)
            if tensor is None:
                self.unread[name] = type(leaf).__name__
                continue
            key = Key(STEP, 0, "text" if isinstance(leaf, (str, bytes)) else "output", name)
            self.tensors[key], self._makers[key] = tensor, maker_of(leaf)

    def add(self, role: Role, tensors: Mapping[str, torch.Tensor | None]) -> None:
        for name, tensor in tensors.items():
            if tensor is not None and is_readable(tensor):
                self.tensors[Key(STEP, 0, role, name)] = tensor.detach()

    def add_gradients(self, by_parameter: Mapping[str, torch.Tensor | None]) -> None:
        self._parameters = set(by_parameter)
        self.add("param_grad", by_parameter)

    def could_have(self, key: Key) -> bool:
        """False for the gradient of a weight that this side lacks, so that it does not count as missing."""
        return key.role != "param_grad" or key.name in self._parameters

    def has_gradient(self) -> dict[str, bool]:
        """For each parameter, whether it got a gradient at all."""
        return {name: Key(STEP, 0, "param_grad", name) in self.tensors for name in self._parameters}

    def owner_of(self, key: Key) -> CallId:
        """The call that a fault in this result is charged to."""
        if key.role in ("param_grad", "buffer", "parameter"):
            return CallId(key.name.rpartition(".")[0], 0)
        return self._makers.get(key, CallId(LOSS if key.role == "loss" else ROOT, 0))

    @property
    def could_have_gradients(self) -> bool:
        has_floats = any(key.role in ("output", "loss") and is_inexact(t) for key, t in self.tensors.items())
        return has_floats and self.has_backward

    def digests(self) -> dict[Key, str]:
        return {key: f"{tuple(tensor.shape)} {digest(tensor)}" for key, tensor in self.tensors.items()}

    def for_end_to_end(self) -> dict[Key, torch.Tensor]:
        """The outputs, the loss and the gradients, under the keys that a trace's plain run has."""
        left_out = (*STATE_ROLES, "text")
        return {key._replace(module=ROOT): t for key, t in self.tensors.items() if key.role not in left_out}


def chain_end(result: Key) -> Key | None:
    """The key of the recorded tensor that a result should equal, unless it changed after the last call."""
    return {
        "output": result._replace(module=ROOT),
        "input": result._replace(module=ROOT),
        "loss": Key(LOSS, 0, "output", "0"),
        "param_grad": Key(ROOT, 0, "parameter", result.name).total_gradient,
        "grad_input": Key(ROOT, 0, "input", result.name).total_gradient,
    }.get(result.role)
