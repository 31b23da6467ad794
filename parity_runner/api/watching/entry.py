"""An entry on the tape: one op or call that the loop made, or a tensor that came from elsewhere."""

import functools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...worker.base import compat, nest
from .holders import Place, functions_of
from .iterators import Taken
from .module_state import ModuleState, Weights
from .outside_state import OutsideState
from .program import Op
from .variables import Variable, variables_reached

# The kinds of entry: a tensor that is taken as it is, a torch op, an autograd.Function, and a module's call
GIVEN, OP, FUNCTION, CALL = "given", "op", "function", "call"
Name = str | Place  # of an entry's output


class Use(NamedTuple):
    """A tensor as an argument: the entry that made it, and which of that entry's outputs it is."""

    entry: "Entry"
    name: Name
    has_graph: bool = False
    writer: "Entry | None" = None  # the last entry that wrote to the tensor's memory in place

    @property
    def makers(self) -> list["Entry"]:
        """The entries that the tensor's values depend on directly, the latest last."""
        return [self.entry, self.writer] if self.writer else [self.entry]


@dataclass(eq=False)
class Entry:
    kind: str
    number: int
    step: int
    is_thorough: bool  # its weights were copied, so it can be run again even after an update
    source: str | None = None
    op: Op | None = None
    inputs: dict[str, Use] = field(default_factory=dict)
    states: list[ModuleState] = field(default_factory=list)  # of the modules that it ran
    weights: Weights = field(default_factory=dict)
    outputs: dict[Name, tuple[torch.Tensor, int]] = field(default_factory=dict)  # a call's, with versions
    outside: OutsideState | None = None
    taken: Taken | None = None
    nodes: range = range(0)  # the sequence numbers of the autograd nodes that it created
    writes: bool = False  # to one of its arguments, in place
    origin: tuple[int, int] | None = None  # the step and the count of calls at its oldest ancestor
    forward_only: "Entry | None" = None  # its latest ancestor that `is_forward_only`
    is_of_followed: bool = False  # it was computed from a tensor that was given to `Tape.follow`
    is_checked: bool = False
    is_kernel: bool = False  # an autograd.Function, or a custom op
    scale: float | None = None  # if a GradScaler made it
    # Only for the kind GIVEN
    values: torch.Tensor | None = None
    original: torch.Tensor | None = None  # if it is a weight, or needs a gradient
    behind: Use | None = None  # for a leaf made as in `y.detach().requires_grad_()`, where `y` came from
    obstacle: str | None = None  # set if the tensor was computed by code that could not be recorded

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
        """The user's functions that run when this entry is run again, each with a label."""
        given = (
            nest.leaves_in(self.op.arguments, (types.FunctionType, types.MethodType, functools.partial))
            if self.op
            else []
        )
        kind = getattr(self.op.function, "__self__", None) if self.op and self.kind == FUNCTION else None
        own = [(name, getattr(kind, name)) for name in ("forward", "backward") if kind]
        return [*given, *own, *(each for state in self.states for each in functions_of(state.module))]

    def variables(self) -> list[Variable]:
        """All that those functions can get at."""
        layers = (layer for state in self.states for layer in state.snapshots)
        return variables_reached((each for _, each in self.functions()), layers)

    def intact(self, name: Name) -> torch.Tensor | None:
        """The output of that name, or None if it has been overwritten in place since."""
        tensor, version = self.outputs.get(name, (None, 0))
        return tensor if tensor is not None and compat.version(tensor) == version else None


def takes_values(function: Any, arguments: Any) -> bool:
    """Whether the op is `.data` or `.detach()`, through which a weight may be overwritten."""
    return (function is getattr and "data" in arguments[0][1:]) or getattr(function, "name", None) == "detach"
