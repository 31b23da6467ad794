"""Whether a model overwrites tensors that its caller, or an earlier call of its own, still needs.

One step cannot show that, as nothing in it reads them again. So the model is called twice before either
backward pass, as a layer that is used twice is, and all that it was handed or gave back is watched.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from ..base import compat, devices, nest
from ..base.tensors import dtype_name, is_inexact, is_readable, is_strided, on_cpu, overwrite, random_like
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.kernel_checks import GRADIENT, RESULT, SAVED, Overwrite
from ..protocol.keys import ROOT, CallId, Phase
from ..step.failure import failure_of
from ..step.step import Stepper, attached

_SHRINKING = 0.75  # changes norms and maxima too, and keeps a probability one

Change = Callable[[torch.Tensor], torch.Tensor]


def find_overwrites(stepper: Stepper) -> list[Overwrite]:
    """The first overwrite that is found for each cause."""
    found: dict[str, Overwrite] = {}
    for each in [*_in_one_call(stepper), *_across_calls(stepper)]:
        found.setdefault(each.cause, each)
    stepper.placed.reset(stepper.placed.model)
    return list(found.values())


def _in_one_call(stepper: Stepper) -> Iterator[Overwrite]:
    call = _first_call(stepper)
    seeds, results, inputs = _Watched(call.seeds), _Watched(call.outputs), _Watched(call.inputs)
    gradients = call.backward()
    for name in seeds.changed():
        detail = f"It overwrites the gradient of {name}, which another branch may share."
        yield Overwrite(GRADIENT, "backward", detail)
    # An input with no gradient may be state that the backward pass is meant to update.
    for name in results.changed() + [name for name in inputs.changed() if _gradient(name) in gradients]:
        yield Overwrite(RESULT, "backward", f"It overwrites {name}, which the caller may still need.")


def _across_calls(stepper: Stepper) -> Iterator[Overwrite]:
    change = _other_values(stepper)
    first = _first_call(stepper)
    results = _Watched(first.outputs)
    second = _Call(stepper, change)
    changed = results.changed()
    if changed:
        state = _state_among(stepper, second, change)
        for name in (name for name in changed if name not in state):
            yield Overwrite(RESULT, "forward", f"A second call overwrites {name} of the call before.")
            return  # its backward pass may read that, and be wrong for no other reason
    if not first.seeds:
        return

    def after_second_call() -> dict[str, torch.Tensor]:
        call = _first_call(stepper)
        _pending = _Call(stepper, change)  # its memory stays taken, as in a model
        return _copies(call.backward())

    alone, together = [_copies(_first_call(stepper).backward())], []
    failure = failure_of(stepper, lambda: together.append(after_second_call()))
    opening = "A second call overwrites what the call before kept for its backward pass"
    if failure:
        yield Overwrite(SAVED, "forward", f"{opening}, which raises {failure.error.splitlines()[-1]}")
        return
    if any(_distance(values, together[0].get(name)) for name, values in alone[0].items()):
        alone += [_copies(_first_call(stepper).backward()) for _ in range(thresholds.OVERWRITE_RUNS - 1)]
        together += [after_second_call() for _ in range(thresholds.OVERWRITE_RUNS - 1)]
        for name in _spoilt(alone, together, stepper.placed.setup.autocast or stepper.placed.dtype):
            yield Overwrite(SAVED, "forward", f"{opening}, and so changes {name}.")

    first, second = _first_call(stepper), _Call(stepper, change)
    gradients = _Watched(second.backward())
    first.backward()
    for name in gradients.changed():
        yield Overwrite(RESULT, "backward", f"A second call overwrites {name} from the call before.")


class _Call:
    """A forward pass on a batch of its own, whose backward pass can wait."""

    def __init__(self, stepper: Stepper, change: Change | None = None) -> None:
        self._stepper, placed = stepper, stepper.placed
        self._holders: dict[str, dict[str, torch.Tensor]] = {}
        wants_backward = placed.job.backward

        def prepared(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if change and is_strided(tensor):
                overwrite(tensor, change(on_cpu(tensor)))
            is_wanted = stepper.input_gradients or name in placed.own_input_gradients
            if wants_backward and is_wanted and is_inexact(tensor) and is_strided(tensor):
                tensor, self._holders[f"input `{name}`"] = attached(tensor)
            return tensor

        arguments = nest.mapped(nest.packed(*placed.fresh_batch()[:2]), prepared)
        args, kwargs = nest.unpacked(arguments)
        with self._running("forward"), torch.set_grad_enabled(wants_backward):  # noqa: SIM117
            with compat.autocast(placed.device, placed.setup.autocast):
                output = placed.programs.for_call(CallId(ROOT, 0))(*args, **kwargs)
        self.inputs, self.outputs = _named("input", arguments), _named("output", output)
        # The second call gets other seeds, or it might overwrite a gradient with the very same values.
        generator = np.random.RandomState(int(change is not None))
        self.seeds = {
            name: random_like(tensor, generator).to(tensor.dtype).to(tensor.device)
            for name, tensor in self.outputs.items()
            if wants_backward and tensor.requires_grad and is_strided(tensor)
        }

    def backward(self) -> dict[str, torch.Tensor]:
        """Run the backward pass. Returns the model's own gradient tensors, so that later writes show."""
        placed = self._stepper.placed
        if self.seeds:
            with self._running("backward"):
                torch.autograd.backward([self.outputs[name] for name in self.seeds], [*self.seeds.values()])
        found = {name: holder.get("gradient") for name, holder in self._holders.items()}
        found.update({f"`{name}`": weight.grad for name, weight in placed.model.named_parameters()})
        placed.drop_gradients(placed.model)
        return {_gradient(name): t for name, t in found.items() if t is not None and is_readable(t)}

    @contextlib.contextmanager
    def _running(self, phase: Phase) -> Iterator[None]:
        placed = self._stepper.placed
        with self._stepper.conditions(placed.model, None):
            self._stepper.journal.write(call=[ROOT, 0], phase=phase)
            yield
            devices.of(placed.device).finish_step()


class _Watched:
    """Tells which tensors have changed, by value: a write through a raw pointer leaves the version alone."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors, self._before = tensors, _copies(tensors)

    def changed(self) -> list[str]:
        return [name for name, t in self._tensors.items() if _distance(self._before[name], on_cpu(t))]


def _first_call(stepper: Stepper) -> _Call:
    stepper.placed.reset(stepper.placed.model)
    return _Call(stepper)


def _other_values(stepper: Stepper) -> Change:
    """The boldest change of the inputs that the model accepts."""
    given = [tensor for _, tensor in nest.tensors_in(stepper.placed.batch[:2])]
    has_floats = any(map(is_inexact, given))

    def shrunk(values: torch.Tensor) -> torch.Tensor:
        return (values.double() * _SHRINKING).to(values.dtype) if values.is_floating_point() else values

    def reordered(values: torch.Tensor) -> torch.Tensor:
        flat = values.double().reshape(-1)
        # Sorted integers may be offsets into the floats, and a kernel would not survive others.
        are_offsets = has_floats and not values.is_floating_point() and bool((flat[1:] >= flat[:-1]).all())
        dims = [dim for dim, size in enumerate(values.shape) if size > 1]
        return shrunk(
            values.double().roll(1, dims[0]).to(values.dtype) if dims and not are_offsets else values
        )

    for change in (reordered, shrunk):
        stepper.placed.reset(stepper.placed.model)
        if not failure_of(stepper, lambda: _Call(stepper, change).backward()):  # noqa: B023
            return change
    return lambda values: values


def _state_among(stepper: Stepper, second: _Call, change: Change) -> list[str]:
    """The outputs that are the model's own tensors and remember the call before, as a running mean does."""
    model = stepper.placed.model
    own = [tensor for tensor in (*model.parameters(), *model.buffers()) if is_strided(tensor)]
    kept = _copies({name: t for name, t in second.outputs.items() if any(_lies_in(t, each) for each in own)})
    stepper.placed.reset(model)
    alone = _copies(_Call(stepper, change).outputs)
    return [name for name, values in kept.items() if _distance(values, alone.get(name))]


def _lies_in(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    size = other.numel() * other.element_size()
    return is_strided(tensor) and 0 <= tensor.data_ptr() - other.data_ptr() < size


def _spoilt(
    alone: Sequence[dict[str, torch.Tensor]], together: Sequence[dict[str, torch.Tensor]], dtype: str
) -> Iterator[str]:
    for name, values in alone[0].items():
        unit = max(FORMATS[each].unit for each in (dtype, dtype_name(values)) if each in FORMATS)
        size = float(values.double()[values.double().abs() < math.inf].norm())
        spread = max(_distance(values, run.get(name)) for run in alone[1:])
        least = min(_distance(values, run.get(name)) for run in together)
        if least > thresholds.BEYOND_SPREAD * spread + thresholds.BEYOND_ROUNDING * unit * size:
            yield name


def _distance(first: torch.Tensor, second: torch.Tensor | None) -> float:
    if second is None or first.shape != second.shape:
        return math.inf
    first, second = first.double(), second.double()
    differs = (first != second) & ((first == first) | (second == second))
    distance = float((first - second)[differs].norm()) if bool(differs.any()) else 0.0
    return math.inf if math.isnan(distance) else distance


def _copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: on_cpu(tensor).clone() for name, tensor in tensors.items()}


def _named(kind: str, value: Any) -> dict[str, torch.Tensor]:
    return {f"{kind} `{name}`": tensor for name, tensor in nest.tensors_in(value) if is_readable(tensor)}


def _gradient(name: str) -> str:
    return f"the gradient of {name}"
