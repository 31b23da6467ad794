"""Choosing what to check against finite differences: custom autograd functions and ops, or whole modules."""

from __future__ import annotations

import contextlib
import fnmatch
import inspect
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from ..base import compat, nest
from ..base.frames import first_line_of, is_our_failure, source_line
from ..base.recording import Recording
from ..base.tensors import is_real
from ..diagnosis.blame import describe_arguments
from ..observe.calls import Call
from ..observe.observer import Observer
from ..passes.single_call import arguments_of
from ..protocol import thresholds
from ..protocol.keys import LOSS, CallId, Phase, is_inside
from ..protocol.measurements import DerivativeAnswer
from ..protocol.messages import DerivativeCheck, OpAtFault
from ..step.step import Stepper
from .step_search import check_derivative

_TORCHS_OWN_OPS = ("aten", "prims", "torchvision", "quantized", "c10d", "_c10d_functional", "profiler")


class Use(NamedTuple):
    """One call of a custom autograd function or op, with copies of its arguments."""

    call: CallId
    name: str
    run: Callable[..., Any]
    arguments: dict[Any, Any]
    source: str | None
    read: set[int]  # of an op with several results: the positions of those that the forward pass went on with


class CustomUses:
    """Keeps the arguments of the first use, in each module, of each autograd function and library op."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._inside_function = 0
        self.uses: dict[tuple[str, Any], Use] = {}
        self._results: dict[int, tuple[torch.Tensor, Use, int]] = {}  # of those ops, by id

    def __call__(self, cls: Any, phase: Phase, run: Callable[[], Any], args: Any) -> Any:
        if phase == "forward":
            self._note_reading(args)
            has_context = args and isinstance(args[0], torch.autograd.function.BackwardCFunction)
            source = first_line_of(inspect.unwrap(cls.backward).__code__)
            arguments = nest.packed(args[1:] if has_context else args, {})
            self._keep(cls, cls.__name__, cls.apply, arguments, source)
        self._inside_function += 1
        try:
            return run()
        finally:
            self._inside_function -= 1

    def on_op(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """An op handler. An op inside a custom function is skipped: the function's formula covers it."""
        is_users = op.namespace not in _TORCHS_OWN_OPS and not self._inside_function
        if self._observer.in_backward:
            return proceed(op, args, kwargs)
        if self._results and compat.op_family(op) != "detach":
            self._note_reading((list(args), kwargs))
        use = None
        if is_users and compat.op_has_formula(op):
            use = self._keep(op, compat.op_name(op), op, nest.packed(tuple(args), kwargs), source_line())
        result = proceed(op, args, kwargs)
        if use and isinstance(result, tuple):
            self._results.update(
                {id(t): (t, use, position) for position, t in enumerate(_real_outputs(result))}
            )
        return result

    def _note_reading(self, arguments: Any) -> None:
        for _, tensor in nest.tensors_in(arguments) if self._results else ():
            if id(tensor) in self._results:
                _, use, position = self._results.pop(id(tensor))
                use.read.add(position)

    def _keep(
        self, kind: Any, name: str, run: Any, arguments: dict[Any, Any], source: str | None
    ) -> Use | None:
        call = self._observer.current
        if call is None or (call.id.module, kind) in self.uses:
            return None
        has_gradient = any(_is_differentiable(tensor) for _, tensor in nest.tensors_in(_reachable(arguments)))
        if has_gradient and sum(used is kind for _, used in self.uses) < thresholds.MOST_USES:
            with compat.unobserved():
                self.uses[call.id.module, kind] = Use(
                    call.id, name, run, _replaced(arguments, {}), source, set()
                )
        return self.uses.get((call.id.module, kind))


def _reachable(arguments: dict[Any, Any]) -> dict[Any, Any]:
    """The arguments that autograd looks into: tensors and lists, but no other objects."""
    return {label: value for label, value in arguments.items() if isinstance(value, (torch.Tensor, list))}


def _replaced(arguments: dict[Any, Any], tensors: Mapping[str, torch.Tensor]) -> dict[Any, Any]:
    """The arguments with these tensors swapped in, by name, and with copies of the other tensors."""
    return {
        **arguments,
        **nest.mapped(
            _reachable(arguments), lambda name, t: tensors[name] if name in tensors else _copied(t)
        ),
    }


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _is_differentiable(value: Any) -> bool:
    return is_real(value) and value.requires_grad


def _real_outputs(output: Any) -> list[torch.Tensor]:
    return [t for _, t in nest.tensors_in(output) if is_real(t)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def check_custom_functions(
    stepper: Stepper, uses: Sequence[Use], exempt: Sequence[str]
) -> list[DerivativeCheck]:
    return [row for use in uses for row in _check_use(stepper, use, exempt)]


def _check_use(stepper: Stepper, use: Use, exempt: Sequence[str]) -> list[DerivativeCheck]:
    given = {name: t for name, t in nest.tensors_in(_reachable(use.arguments)) if _is_differentiable(t)}

    def function(*tensors: torch.Tensor) -> Any:
        torch.manual_seed(0)
        args, kwargs = nest.unpacked(_replaced(use.arguments, dict(zip(given, tensors))))
        # An output makes no claim if it is marked as not differentiable, or only kept for the backward pass.
        outputs = _real_outputs(use.run(*args, **kwargs))
        outputs = [t for position, t in enumerate(outputs) if position in use.read or not use.read]
        return [t for t in outputs if t.requires_grad or not any(x.requires_grad for x in tensors)]

    formula = OpAtFault(f"{use.name}.backward", describe_arguments(use.arguments.values()), use.source)
    is_exempt = any(
        _matches(name, exempt) for name in (use.call.module, use.name, use.name.replace(".", "::"))
    )
    names = [f"{use.name}.{name}" for name in given]
    answers = _answers(stepper, use.call, function, list(given.values()))
    return [DerivativeCheck(use.call, name, formula, is_exempt, found) for name, found in zip(names, answers)]


def check_modules(
    stepper: Stepper,
    calls: Sequence[Call],
    recording: Recording,
    exempt: Sequence[str],
    known: list[DerivativeCheck],
) -> list[DerivativeCheck]:
    """Check each module's first call, inner ones first, and none that encloses a false gradient."""
    false = [row.call.module for row in known if row.found.answer == "wrong"]
    rows = []
    for call in reversed(calls):
        name = call.id.module
        only_passes_on = not call.is_leaf and compat.CAN_WATCH_OPS and not call.ops
        tainted = any(module == name or is_inside(module, name) for module in false)
        if _is_false_by_design(call.module):
            false.append(name)
            continue
        if call.id.number or name == LOSS or only_passes_on or tainted or not call.grad_enabled:
            continue
        with contextlib.suppress(KeyError):  # the candidate stopped before this call
            found = check_module(stepper, call, recording, _matches(name, exempt))
            false += [name for row in found if row.found.answer == "wrong"]
            rows += found
    return rows


def _is_false_by_design(module: Any) -> bool:
    """These options of torch's embeddings change the gradient on purpose."""
    if not isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return False
    padding = getattr(module, "padding_idx", None)
    is_padded = padding is not None and bool((module.weight[padding] != 0).any())
    return is_padded or module.max_norm is not None or module.scale_grad_by_freq


def check_module(
    stepper: Stepper, call: Call, recording: Recording, exempt: bool = False
) -> list[DerivativeCheck]:
    arguments = arguments_of(call, recording)
    inputs = {id(t): (name, t) for name, t in nest.tensors_in(arguments) if _is_differentiable(t)}
    holders = call.module.modules() if call.is_leaf else [call.module]
    owned = [
        (m, n, p) for m in holders for n, p in m.named_parameters(recurse=False) if _is_differentiable(p)
    ]

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        swapped = dict(zip(inputs, tensors))
        args, kwargs = nest.unpacked(
            nest.mapped(arguments, lambda name, t: swapped.get(id(t), t.detach().clone()))
        )
        stepper.placed.reset(call.module)
        for (holder, name, _), tensor in zip(owned, tensors[len(inputs) :]):
            compat.set_parameter(holder, name, tensor)
        return _real_outputs(call.module(*args, **kwargs))

    tensors = [t for _, t in inputs.values()] + [p for _, _, p in owned]
    names = [name for name, _ in inputs.values()] + [name for _, name, _ in owned]
    formula = OpAtFault(None, describe_arguments(tensors), call.source)
    try:
        answers = _answers(stepper, call.id, function, tensors)
    finally:
        stepper.placed.reset(call.module)
    return [DerivativeCheck(call.id, name, formula, exempt, found) for name, found in zip(names, answers)]


def _answers(
    stepper: Stepper, call: CallId, function: Any, tensors: list[torch.Tensor]
) -> list[DerivativeAnswer]:
    module = stepper.placed.modules[call.module]
    stepper.journal.write(call=call)
    try:
        stepper.placed.reset(module)
        with stepper.conditions(module, None):
            return check_derivative(function, tensors, stepper.placed.job.seed)
    except Exception as error:  # it may refuse other inputs than its own, or being called alone
        if is_our_failure(error):
            raise
        return [DerivativeAnswer("unchecked", reason=f"{type(error).__name__}: {error}")] * len(tensors)
