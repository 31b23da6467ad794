"""A user's function as a model or a loss, and the refusal of weights that it uses behind our back."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any, Callable, ContextManager, Iterable, Iterator

import torch

from ..base import compat, nest
from ..base.backward_graph import leaves_behind
from ..base.patching import wrapping
from ..protocol.errors import SetupError
from .closure import Closure, Reach, adopt, state_in

_OUT_OF_REACH = (
    "The {who} uses {what} that it gets in a way that cannot be followed, such as through a class attribute, "
    "a weak reference or the globals of a method. Each side needs its own, so name it in a variable of the "
    "function, or make it part of a module and pass that."
)


class FunctionModule(Closure):
    """A bare function, in the form that the rest of the worker handles."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._guard = _Guard("function")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if compat.is_being_converted():
            return self.function(*args, **kwargs)
        return self._guard.run([self], self.function, args, kwargs)


def as_module(function: Any) -> torch.nn.Module:
    """A module as it is; a function, or an autograd Function's class, wrapped in one."""
    if isinstance(function, torch.nn.Module):
        return function
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return FunctionModule(function.apply)
    if isinstance(function, type):
        raise SetupError(f"The model is the class {function.__name__}. Give an instance of it.")
    if not callable(function):
        raise SetupError(f"The model must be a torch.nn.Module or a function, not {type(function).__name__}.")
    return FunctionModule(function) if compat.is_op(function) else FunctionModule(function).adopting()


def argument_names(model: torch.nn.Module) -> list[str]:
    """The names of the model's arguments. `*` stands for any more by position, and `**` for any keyword."""
    try:
        taken = inspect.signature(
            model.function if isinstance(model, FunctionModule) else model.forward
        ).parameters
    except (TypeError, ValueError):  # one of torch's builtins
        return ["*", "**"]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(each.kind, name) for name, each in taken.items()]  # type: ignore[call-overload]


def names_by_position(names: Iterable[str]) -> Iterator[str]:
    """A name for each argument that is given by position: its own, or else its number."""
    own = list(itertools.takewhile(lambda name: not name.startswith("*"), names))
    return itertools.chain(own, map(str, itertools.count(len(own))))


def functions_in(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, Any]]:
    """The functions that the model's modules keep as attributes, each with its module and name."""
    for module in list(model.modules()):
        compiled = compat.compiled_entries(module)
        for name, value in list(vars(module).items()):
            if (
                callable(value)
                and not isinstance(value, type)
                and name not in compiled
                and not compat.is_op(value)
            ):
                yield module, name, value


def adopt_closures(model: torch.nn.Module) -> None:
    """Register in each layer the outside weights that a function among its attributes closes over."""
    for module, name, function in functions_in(model):
        own = set(map(id, model.parameters()))
        reached = [each for _, each in Reach(function).found]
        weights = [
            w
            for each in reached
            for w in (each.parameters() if isinstance(each, torch.nn.Module) else [each])
        ]
        # A container would run a new child as one more layer.
        if not hasattr(module, "__iter__") and any(w.requires_grad and id(w) not in own for w in weights):
            vars(module)[name] = adopt(module, function, constants_too=False)


def guarded_loss(loss: Callable[..., Any], model: torch.nn.Module) -> Callable[..., Any]:
    owners = [model, *(each for _, each in Reach(loss).found if isinstance(each, torch.nn.Module))]
    guard = _Guard("loss")

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard.run(owners, loss, args, kwargs)

    return functools.update_wrapper(guarded, loss, assigned=(), updated=())  # for its source line


class _Guard:
    """Refuses a function that uses a module or weight that was not copied along with it.

    It watches only the first call in each mode, since its hook would make a compiled part compile again.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._passed: set[tuple[bool, bool]] = set()

    def run(self, owners: list[torch.nn.Module], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mode = owners[0].training, torch.is_grad_enabled()
        if mode in self._passed:
            return function(*args, **kwargs)
        given = [tensor for _, tensor in nest.tensors_in((args, kwargs))]
        owners = [*owners, *(each for _, each in nest.leaves_in((args, kwargs), torch.nn.Module))]
        known = set(map(id, given))

        def refuse_unknown(value: Any, what: str) -> None:
            if id(value) not in known:  # the function may have made it since
                known.update(map(id, _belongings_of(owners)))
            if id(value) not in known:
                raise SetupError(_OUT_OF_REACH.format(who=self._who, what=what))

        def check(module: torch.nn.Module, inputs: Any) -> None:
            if not compat.is_being_converted() and id(module) not in known and state_in(module):
                refuse_unknown(module, f"a {type(module).__name__}")

        with _noting_new_modules(owners), compat.before_each_module_call(check):
            output = function(*args, **kwargs)
        outputs = [tensor for _, tensor in nest.tensors_in(output)]
        for tensor in (*outputs, *leaves_behind(outputs, stop_at=given)):
            if isinstance(tensor, torch.nn.Parameter):
                refuse_unknown(tensor, f"a parameter of shape {tuple(tensor.shape)}")
        self._passed.add(mode)
        return output


def _belongings_of(roots: Iterable[torch.nn.Module]) -> Iterator[Any]:
    """All modules and tensors that are copied with `roots`, also those in plain lists and attributes."""
    seen: set[int] = set()
    queue: list[Any] = list(roots)
    while queue:
        value = queue.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            attributes = list(vars(value).values()) if isinstance(value, torch.nn.Module) else []
            queue += [each for _, each in nest.leaves_in(attributes, (torch.nn.Module, torch.Tensor))]
            if isinstance(value, torch.jit.ScriptModule):  # it keeps these in C++
                queue += [*value.children(), *value.parameters()]


def _noting_new_modules(made: list[Any]) -> ContextManager[None]:
    """Append to `made` each module that is built or copied meanwhile."""

    def noted(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        made.append(module)
        return original(module, *args, **kwargs)

    return wrapping(torch.nn.Module, {"__init__": noted, "__setstate__": noted})
