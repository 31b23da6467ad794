"""A module as the program that the set-up's `execution` makes of it."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping
from unittest.mock import patch

import torch

from ..base import compat, nest
from ..base.tensors import copy_on, digest, is_complex, is_strided
from ..protocol.errors import SetupError
from ..protocol.executions import EXECUTIONS, Exported, Script, without_graphs
from ..protocol.keys import ROOT, CallId
from ..protocol.schema import Setup
from .exported_layers import ExportedLayers
from .outside_backend import OutsideBackend
from .scripted_state import sharing_state

_LONGEST_REASON = 1500  # characters. An exporter's message goes on with whole graphs.


class Programs:
    """Converts each module when it is first called. Only the whole model has to be convertible."""

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        setup: Setup,
        device: torch.device,
        with_constants: bool = False,
    ) -> None:
        """With `with_constants`, an exported layer holds its own weights, as the whole program does."""
        self._with_constants = with_constants
        self._modules, self._setup, self._device = modules, setup, device
        self._execution = execution = EXECUTIONS[setup.execution]
        self._layers = ExportedLayers(execution, device) if isinstance(execution, Exported) else None
        self._converted: dict[Any, Callable[..., Any]] = {}
        self._first_forms: dict[CallId, Any] = {}
        self.unconverted: dict[str, None] = {}  # the parts that run eagerly, for want of a program
        name = execution.outside_backend(setup)
        self.outside_backend = OutsideBackend(name) if name else None
        if name:
            backend: Any = self.outside_backend  # torch takes a function in a name's place
            self._setup = replace(setup, compile=replace(setup.compile, backend=backend))
        self._own_work: dict[str, list[bool]] | None = None  # by module, while the backend is probed

    def forget(self) -> None:
        self._converted.clear()

    @contextlib.contextmanager
    def probed(self) -> Iterator[list[str]]:
        """Yields a list, which on exit has the modules that the outside backend left wholly to torch."""
        declined: list[str] = []
        own_work: dict[str, list[bool]] = {}
        with patch.object(self, "_own_work", own_work):
            yield declined
        declined += [name for name, graphs in own_work.items() if graphs and not any(graphs)]

    def for_call(self, call: CallId) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._run(call, args, kwargs)

    def _run(self, call: CallId, args: Any, kwargs: dict[str, Any]) -> Any:
        name, form = call.module, None
        if self._execution.keeps_shapes:
            bound = inspect.signature(self._modules[name].forward).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
            form = self._form_for(call, nest.leaves_in((args, kwargs), (torch.Tensor, int, float, str)))
        if (name, form) not in self._converted:
            self._converted[name, form] = self._convert(name, args, kwargs)
        if self.outside_backend and self._own_work is not None:
            with self.outside_backend.probed(self._own_work.setdefault(name, [])):
                return self._converted[name, form](*args, **kwargs)
        with _overwrites_noted((args, kwargs) if self._layers else ()):
            output = self._converted[name, form](*args, **kwargs)
        is_replayed = name == ROOT and not self._execution.sees_ops and compat.cuda_graphs_on(self._device)
        return _out_of_the_pool(output, (args, kwargs)) if is_replayed else output

    def _form_for(self, call: CallId, arguments: list[tuple[str, Any]]) -> Any:
        """The shapes to convert the call for: its first, since a user converts once for all batches."""
        form = tuple(map(_form_of, arguments))
        if self._layers and call.module != ROOT:  # the whole program will refuse other shapes
            return form
        first = self._first_forms.setdefault(call, form)
        if self._layers and [each[:2] for each in first] != [each[:2] for each in form]:
            made, given = ([each[1] for each in side] for side in (first, form))
            raise SetupError(f"The program was exported for inputs of {made}, and cannot take {given}.")
        return first

    def _convert(self, name: str, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        def example() -> Any:
            return nest.mapped((args, kwargs), lambda name, tensor: _copy_of(tensor))

        module = self._modules[name]
        try:
            if self._layers and name != ROOT and not (self._with_constants or list(module.children())):
                return self._layers.convert(module, *example())
            program = self._execution.convert(
                module, self._setup if name == ROOT else without_graphs(self._setup), example
            )
        except SetupError:
            raise
        except Exception as error:
            if name == ROOT:
                raise SetupError(self._refusal(error)) from None
            self.unconverted[name] = None
            return module
        return sharing_state(module, program) if isinstance(self._execution, Script) else program

    def _refusal(self, error: Exception) -> str:
        causes = list(_causes_of(error))
        names = {id(module): name for name, module in self._modules.items()}
        frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
        running = [names[id(f.f_locals["self"])] for f in frames if id(f.f_locals.get("self")) in names]
        # A translator fails after the model has run, and then fails on the same layer alone too.
        name = running[-1] if running else next(iter(self.unconverted), None)
        reason = str(causes[-1]).strip()[:_LONGEST_REASON]
        return f"execution={self._setup.execution} cannot take this model{self._place(name)}: {reason}"

    def _place(self, name: str | None) -> str:
        if name is None:
            return ""
        return (
            ", at its own code" if name == ROOT else f", at `{name}` ({type(self._modules[name]).__name__})"
        )


@contextlib.contextmanager
def _overwrites_noted(arguments: Any) -> Iterator[None]:
    """AOTInductor's kernels overwrite an input without raising its version, which the observer goes by."""
    before = [(tensor, digest(tensor)) for _, tensor in nest.tensors_in(arguments) if is_strided(tensor)]
    yield
    for tensor, earlier in before:
        if digest(tensor) != earlier:
            torch.autograd.graph.increment_version(tensor)


def _out_of_the_pool(output: Any, arguments: Any) -> Any:
    """Copy a CUDA graph's outputs. The next compiled call overwrites them, and we make extra calls."""
    given = {compat.storage_address(tensor) for _, tensor in nest.tensors_in(arguments)}
    return nest.mapped(output, lambda name, t: t if compat.storage_address(t) in given else t.clone())


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from _causes_of(error.__cause__)


def _form_of(leaf: tuple[str, Any]) -> Any:
    """All of an argument that a traced program may have taken for fixed."""
    name, value = leaf
    if not isinstance(value, torch.Tensor):
        return leaf
    return name, tuple(value.shape), value.dtype, value.stride() if is_strided(value) else None


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which a compiled kernel takes for granted."""
    copy = tensor.clone()
    if not is_strided(tensor) or is_complex(tensor) or copy.stride() == tensor.stride():
        return copy
    return copy_on(tensor.device, tensor)
