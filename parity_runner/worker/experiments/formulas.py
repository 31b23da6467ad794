"""Choosing what to check against finite differences: custom autograd functions, or whole modules."""

from __future__ import annotations

import contextlib
import fnmatch
from typing import Any, Callable, Sequence

import torch

from .. import compat, nest
from ..calls import Call
from ..keys import LOSS, CallId, is_inside
from ..observer import Observer
from ..step import Stepper, arguments_of
from ..store import Recording
from ..tensors import is_real
from .blame import describe_arguments
from .derivative import check_derivative

_MOST_USES = 16  # of one function class: its formula is the same at every layer


class CustomUses:
    """Keeps the arguments of each custom function's first use in each module."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.uses: dict[tuple[str, type], tuple[CallId, list[Any]]] = {}

    def __call__(self, cls: type, phase: str, run: Callable[[], Any], args: Any) -> Any:
        call = self._observer.current
        is_new = call is not None and (call.id.module, cls) not in self.uses
        if call and phase == "forward" and is_new and sum(used is cls for _, used in self.uses) < _MOST_USES:
            given = (
                args[1:] if args and isinstance(args[0], torch.autograd.function.BackwardCFunction) else args
            )
            if any(_is_differentiable(arg) for arg in given):
                with compat.unobserved():
                    self.uses[call.id.module, cls] = (call.id, [_copied(arg) for arg in given])
        return run()


def _copied(value: Any) -> Any:
    return (
        value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
    )


def _is_differentiable(value: Any) -> bool:
    return is_real(value) and value.requires_grad


def _real_outputs(output: Any) -> list[torch.Tensor]:
    return [t for _, t in nest.tensors_in(output) if is_real(t)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def check_custom_functions(stepper: Stepper, uses: CustomUses, exempt: Sequence[str]) -> list[dict[str, Any]]:
    rows = []
    for (module, cls), (call, given) in uses.uses.items():
        positions = [i for i, arg in enumerate(given) if _is_differentiable(arg)]

        def function(*tensors: torch.Tensor, cls: Any = cls, given: Any = given, at: Any = positions) -> Any:
            torch.manual_seed(0)
            swapped = dict(zip(at, tensors))
            output = cls.apply(*(swapped.get(i, _copied(arg)) for i, arg in enumerate(given)))
            # An output that it marks as not differentiable makes no claim.
            return [
                t
                for t in _real_outputs(output)
                if t.requires_grad or not any(x.requires_grad for x in tensors)
            ]

        code = cls.backward.__code__  # type: ignore[attr-defined]
        facts = {
            "call": call,
            "op": f"{cls.__name__}.backward",
            "arguments": describe_arguments(given),
            "source": f"{code.co_filename}:{code.co_firstlineno}",
            "exempt": _matches(module, exempt) or _matches(cls.__name__, exempt),
        }
        names = [f"{cls.__name__}.{position}" for position in positions]
        rows += _checked(
            stepper, _differentiable_outputs(function), [given[i] for i in positions], names, facts
        )
    return rows


def _differentiable_outputs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run with gradients on, so that each run returns the same list of outputs."""

    def run(*tensors: torch.Tensor) -> Any:
        with torch.enable_grad():
            return function(*(t if t.requires_grad else t.detach().requires_grad_().clone() for t in tensors))

    return run


def check_modules(
    stepper: Stepper,
    calls: Sequence[Call],
    recording: Recording,
    exempt: Sequence[str],
    known: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """Check each module's first call, inner ones first, and none that encloses a false gradient."""
    false = [row["call"][0] for row in known if row["answer"] == "wrong"]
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
            false += [name for row in found if row["answer"] == "wrong"]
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
) -> list[dict[str, Any]]:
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
        stepper.subject.reset(call.module)
        for (holder, name, _), tensor in zip(owned, tensors[len(inputs) :]):
            compat.set_parameter(holder, name, tensor)
        return _real_outputs(call.module(*args, **kwargs))

    tensors = [t for _, t in inputs.values()] + [p for _, _, p in owned]
    names = [name for name, _ in inputs.values()] + [name for _, name, _ in owned]
    facts = {"call": call.id, "op": None, "arguments": describe_arguments(tensors), "source": call.source}
    try:
        return _checked(stepper, function, tensors, names, {**facts, "exempt": exempt})
    finally:
        stepper.subject.reset(call.module)


def _checked(
    stepper: Stepper, function: Any, tensors: list[torch.Tensor], names: list[str], facts: dict[str, Any]
) -> list[dict[str, Any]]:
    stepper.journal.write(call=facts["call"])
    try:
        with stepper.conditions(stepper.subject.modules[facts["call"].module], None):
            answers = check_derivative(function, [t.detach() for t in tensors], stepper.subject.job["seed"])
    except Exception as error:  # it may refuse other inputs than its own, or being called alone
        answers = [{"answer": "unchecked", "reason": f"{type(error).__name__}: {error}"}] * len(names)
    return [{**facts, **answer, "name": name} for name, answer in zip(names, answers)]
