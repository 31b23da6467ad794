"""One thing that a loop did, and the tensors that it took."""

import functools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...worker.base import compat, nest
from .holders import Place, functions_of
from .module_state import ModuleState, Weights
from .outside_state import OutsideState
from .program import Op

GIVEN, OP, FUNCTION, CALL = "given", "op", "function", "call"  # the kinds of entry
Name = str | Place  # of an entry's output


class Use(NamedTuple):
    """A tensor, as an entry took it."""

    entry: "Entry"
    name: Name
    has_graph: bool = False
    writer: "Entry | None" = None  # the last to have overwritten its memory

    @property
    def makers(self) -> list["Entry"]:
        """The entries that the tensor's values depend on directly, the latest last."""
        return [self.entry, self.writer] if self.writer else [self.entry]


@dataclass(eq=False)
class Entry:
    kind: str
    number: int
    step: int
    is_thorough: bool  # its weights were kept, and so it can be made again after an update
    source: str | None = None
    op: Op | None = None
    inputs: dict[str, Use] = field(default_factory=dict)
    states: list[ModuleState] = field(default_factory=list)  # of the modules that it ran
    weights: Weights = field(default_factory=dict)
    outputs: dict[Name, tuple[torch.Tensor, int]] = field(default_factory=dict)  # a call's, with versions
    outside: OutsideState | None = None
    nodes: range = range(0)  # the numbers of those that it added to the backward graph
    writes: bool = False
    origin: tuple[int, int] | None = None  # the earliest step and count of calls that it came from
    forward_only: "Entry | None" = None  # the latest call behind it that no gradient can reach
    is_of_followed: bool = False  # it came from a gradient or a weight that is followed
    is_checked: bool = False
    is_kernel: bool = False  # a function, or an op that is not torch's own
    scale: float | None = None  # if a GradScaler made it
    # Of a given tensor
    values: torch.Tensor | None = None
    original: torch.Tensor | None = None  # if it is a weight, or needs a gradient
    behind: Use | None = None  # what it was before the loop made it a leaf, whose gradient is then a result
    obstacle: str | None = None  # why it should not have been taken as given

    @property
    def is_data(self) -> bool:
        return self.op is not None and takes_values(self.op.function, self.op.arguments)

    @property
    def has_grad_enabled(self) -> bool:
        return self.op is not None and self.op.grad_enabled

    @property
    def takes_gradients(self) -> bool:
        return self.op is not None and self.op.function is torch.autograd.grad

    @property
    def is_forward_only(self) -> bool:
        """Whether it is a model or a kernel that no gradient passes through, such as a teacher's call."""
        if self.is_kernel:
            return not (self.has_grad_enabled and any(use.has_graph for use in self.inputs.values()))
        if self.kind != CALL or self.op is None or not self.weights:
            return False
        return not (self.has_grad_enabled and any(any(state.trained.values()) for state in self.states))

    @property
    def latest_forward_only(self) -> "Entry | None":
        return self if self.is_forward_only else self.forward_only

    @property
    def callee(self) -> Any:
        return self.states[0].module if self.states else self.op and self.op.function

    def functions(self) -> list[tuple[str, Any]]:
        """The user's code that runs again with it."""
        given = (
            nest.leaves_in(self.op.arguments, (types.FunctionType, types.MethodType, functools.partial))
            if self.op
            else []
        )
        kind = getattr(self.op.function, "__self__", None) if self.op and self.kind == FUNCTION else None
        own = [(name, getattr(kind, name)) for name in ("forward", "backward") if kind]
        return [*given, *own, *(each for state in self.states for each in functions_of(state.module))]

    def intact(self, name: Name) -> torch.Tensor | None:
        tensor, version = self.outputs.get(name, (None, 0))
        return tensor if tensor is not None and compat.version(tensor) == version else None


def takes_values(function: Any, arguments: Any) -> bool:
    """Whether it is `.data` or `.detach()`, through which a weight may be overwritten."""
    return (function is getattr and "data" in arguments[0][1:]) or getattr(function, "name", None) == "detach"
