"""Part of a loop's step as a module, which can be compared as any model is.

Reproducers get this file inside their pickle, so it imports only what is pickled with it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...worker.base import nest
from ..random_state import RandomState
from .holders import LeftBehind

_OWNERS = {
    "Tensor": torch.Tensor,
    "functional": torch.nn.functional,
    "autograd": torch.autograd,
    "torch": torch,
}


class Attribute:
    """Stands for a function among an op's arguments, which the program holds under this name.

    When a program is copied, only functions that are its attributes are rebound to the copy's modules.
    """

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass
class Op:
    """One op, function or module call, without its tensors."""

    function: Any
    arguments: Any  # as (args, kwargs), with a stand-in for each tensor
    source: str | None
    device: torch.device
    autocast: str | None
    grad_enabled: bool = True
    copies_arguments: bool = False
    random: RandomState | None = None  # the state before it ran, if it may draw random numbers
    random_after: RandomState | None = None
    other_places: dict[Any, list[Any]] = field(default_factory=dict)  # where else each output was left
    # The rest is set by `Assembly`, which gives each tensor in a program a number.
    takes: dict[str, tuple[int, bool]] = field(default_factory=dict)  # the number, and whether it has a graph
    gives: dict[Any, int] = field(default_factory=dict)
    # A module, an attribute and its value, for those that may have changed since the module's first call
    settings: list[tuple[torch.nn.Module, str, Any]] = field(default_factory=list)
    frozen: list[str] = field(
        default_factory=list
    )  # weights that were frozen for this call, but not for others

    def run(self, values: dict[int, Any], owner: torch.nn.Module, device: torch.device | None) -> None:
        """Run the op on tensors from `values`, and store its results there.

        The results are moved to `device` even if the op names another, since each side has only one.
        """

        def operand(name: str, stand_in: torch.Tensor) -> torch.Tensor:
            if name not in self.takes:  # it lies deep in an object, and was copied with that
                return stand_in
            tensor, has_graph = values[self.takes[name][0]], self.takes[name][1]
            return tensor if has_graph or not tensor.requires_grad else tensor.detach()

        arguments = copy_of_arguments(self.arguments) if self.copies_arguments else self.arguments
        arguments = nest.mapped(arguments, lambda name, kept: getattr(owner, kept.name), Attribute)
        (args, kwargs), function = nest.mapped(arguments, operand), self.function
        left_behind = None if all(isinstance(name, str) for name in self.gives) else LeftBehind(function)
        made: dict[Any, torch.Tensor] = dict(nest.tensors_in(at_line(self.source)(function, args, kwargs)))
        made.update(left_behind.found().items() if left_behind else ())
        for name, number in self.gives.items():
            tensor = next((made[n] for n in (name, *self.other_places.get(name, ())) if n in made), None)
            if tensor is None:
                raise RuntimeError(f"Made again, the call at {self.source} does not give all that it gave.")
            values[number] = tensor if device in (None, tensor.device) else tensor.to(device)


def copy_of_arguments(arguments: Any) -> Any:
    """A deep copy that shares the generators, since those are rewound in place."""
    generators = {id(each): each for _, each in nest.leaves_in(arguments, torch.Generator)}
    return copy.deepcopy(arguments, generators)


def holds_objects(arguments: Any) -> bool:
    """Whether the arguments hold an object that a call may change, such as a key-value cache."""
    items = [item for _, item in nest.items_in(arguments)]
    has_object = any(
        hasattr(each, "__dict__") and not isinstance(each, torch.Tensor | dict | type) and not callable(each)
        for each in items
    )
    return has_object and not any(isinstance(each, torch.nn.Module) for each in items)


def at_line(source: str | None) -> Callable[..., Any]:
    """A function that makes a call as if from `source`, so that tracebacks and culprits name that line."""

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    file, _, line = (source or "").rpartition(":")
    if file:
        call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=max(int(line) - 1, 0))
    return call


class ByName:
    """One of torch's functions, looked up at each call, since a comparison may have patched it."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self.name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(_OWNERS[self._owner], self.name)(*args, **kwargs)

    @classmethod
    def of(cls, function: Any) -> Any:
        name = getattr(function, "__name__", "")
        owner = next(
            (label for label, each in _OWNERS.items() if getattr(each, name, None) is function), None
        )
        return cls(owner, name) if owner else function


@dataclass
class Part:
    """Ops in a row that one line of the loop ran under the same conditions."""

    line: str
    number: int  # among that line's parts
    operations: list[Op]  # cloudpickle would take the name `ops` for `torch.ops`, and fail on that
    takes: list[int] = field(default_factory=list)
    gives: list[int] = field(default_factory=list)


class Line(torch.nn.Module):
    """The code at one line of the loop, outside any module."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Part] = []

    def forward(self, *tensors: torch.Tensor, part: int) -> Any:
        own = self.parts[part]
        values = dict(zip(own.takes, tensors, strict=True))
        device = next((each.device for each in tensors), torch.device("cpu"))
        for op in own.operations:
            op.run(values, self, device)
        results = tuple(values[number] for number in own.gives)
        return results[0] if len(results) == 1 else results


@dataclass
class Script:
    steps: list[Op | Part]
    given: list[tuple[int, bool]]  # for each input: its value's number, and whether it needs a gradient
    weights: dict[int, str]  # the values that are parameters
    results: dict[str, int]


class Program(torch.nn.Module):
    """A module whose `forward` runs a script: the loop's module calls, and the lines between them."""

    def __init__(self, script: Script, modules: dict[str, torch.nn.Module], weights: dict[str, Any]) -> None:
        super().__init__()
        self.script, self.drew_alike = script, True
        # Their names may hold dots, so that each is called here what it is called in the model.
        self._modules.update(modules)
        self._parameters.update(weights)
        modes = [each.training for each in modules.values() if not isinstance(each, Line)]
        self.training = any(modes) or not modes

    def forward(self, *given: torch.Tensor) -> dict[str, torch.Tensor]:
        script, weights = self.script, dict(self.named_parameters())
        values: dict[int, Any] = {number: weights[name] for number, name in script.weights.items()}
        for (number, needs_gradient), tensor in zip(script.given, given, strict=True):
            has_it = needs_gradient and tensor.requires_grad
            values[number] = tensor if has_it else tensor.detach().requires_grad_(needs_gradient)
        device = next(iter(values.values()), next(iter(weights.values()), torch.empty(0))).device
        has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        for step in script.steps:
            first, last = (
                (step.operations[0], step.operations[-1]) if isinstance(step, Part) else (step, step)
            )
            if first.random:
                first.random.restore()
            with _conditions_of(first, device, has_autocast, [weights[name] for name in first.frozen]):
                if isinstance(step, Part):
                    self._run_part(step, values)
                else:
                    step.run(values, self, None)
            if first.random_after and first is last:
                self.drew_alike &= first.random_after.is_alike_in_torch(
                    RandomState(first.device, only_torch=True)
                )
        return {name: values[number] for name, number in script.results.items()}

    def _run_part(self, part: Part, values: dict[int, Any]) -> None:
        taken = [values[number] for number in part.takes]
        made = at_line(part.operations[0].source)(self._modules[part.line], taken, {"part": part.number})
        values.update(zip(part.gives, [made] if len(part.gives) == 1 else made, strict=True))


@contextlib.contextmanager
def _conditions_of(
    op: Op, device: torch.device, has_autocast: bool, frozen: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Set the module attributes, grad mode, autocast and frozen weights that the loop had for this op.

    A side that runs without autocast, as the reference does, has none for any op.
    """
    for module, name, value in op.settings:
        if isinstance(value, torch.Tensor):
            getattr(module, name).data.copy_(value)
        else:
            vars(module)[name] = value
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(op.grad_enabled))
        if has_autocast:
            dtype = getattr(torch, op.autocast) if op.autocast else None
            stack.enter_context(
                torch.autocast(device.type, dtype, bool(dtype), cache_enabled=op.grad_enabled)
            )
        for weight in frozen:
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield
