"""Making one call of a finished pass again, alone. Every experiment on a suspect starts so."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterable, Sequence

import torch

from ..base import compat, devices, nest
from ..base.recording import Recording
from ..base.tensors import is_strided, laid_out
from ..observe.calls import Call, CallLog, Slot
from ..observe.observer import Listener, Observer
from ..protocol.keys import ROOT, CallId, Key, Role
from ..protocol.layout_names import ORDINARY
from ..protocol.thresholds import FAR_MORE
from ..setup import tf32
from ..step.step import Stepper, attached

# Alters a recorded input or gradient before a call is made again: change(role, values).
Change = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass
class SingleCall:
    stepper: Stepper
    recording: Recording
    calls: CallLog  # of this side's own pass over the recording
    call_id: CallId
    units: Sequence[str] = ()
    wanted: Sequence[Key] = ()  # if given, gradients that these do not need may be left out

    @property
    def only_role(self) -> Role | None:
        """The one kind of gradient that is wanted of a layer. The other would cost as much again."""
        kinds = {(key.call, key.role) for key in self.wanted}
        roles: tuple[Role, ...] = ("grad_input", "param_grad") if self.call.is_leaf else ()
        return next((role for role in roles if kinds == {(self.call_id, role)}), None)

    @property
    def call(self) -> Call:
        return self.calls[self.call_id]

    @property
    def parameters(self) -> dict[str, Any]:
        """The module's parameters that can be given other values."""
        return {n: p for n, p in self.stepper.placed.parameters_in(self.call.module).items() if is_strided(p)}

    @property
    def handed_parameters(self) -> dict[str, Any]:
        """The model's parameters among the call's arguments, as a parametrization gets its weight."""
        placed, handed = self.stepper.placed, {id(each) for _, each in nest.tensors_in(self.call.arguments)}
        in_model = placed.parameters_in(placed.model) if handed else {}
        return {name: each for name, each in in_model.items() if id(each) in handed and is_strided(each)}

    def _wanted_leaves(self, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        if self.only_role == "param_grad":
            return [each for each in self.parameters.values() if each.requires_grad]
        nodes: list[Any] = [each.grad_fn for each in inputs if each.grad_fn]
        return [node.next_functions[0][0].variable for node in nodes]  # as `attached` made them

    def run(
        self,
        listener: Listener,
        backward: bool,
        handler: Callable[[Observer], Any] | None = None,
        change: Change = lambda role, values: values,
        recording: Recording | None = None,
    ) -> dict[str, torch.Tensor]:
        """Make the call again, and return the gradients that were given to its outputs.

        `handler` makes an op handler. `recording` supplies other inputs than those of the pass.
        """
        earlier_calls = functools.partial(self.calls.count_before, self.call_id)
        observer = self.stepper.observer(listener, self.units, earlier_calls)
        observer.recorded_arrivals = self.recording.arrivals_of  # so its gradients keep their keys
        handlers = [handler(weakref.proxy(observer))] if handler else []  # its listener may hold the handler
        return self._call_again(observer, recording or self.recording, backward, handlers, change)

    def _call_again(
        self,
        observer: Observer,
        recording: Recording,
        backward: bool,
        handlers: Sequence[compat.OpHandler],
        change: Change,
    ) -> dict[str, torch.Tensor]:
        call, placed = self.call, self.stepper.placed
        # A solver may never converge on an experiment's data.
        stepper = replace(self.stepper, most_moves=FAR_MORE * self.stepper.journal.longest_step or math.inf)
        arguments = arguments_of(call, recording, change)
        args, kwargs = nest.unpacked(arguments)
        inputs = dict(nest.tensors_in(arguments))
        given = {id(tensor): compat.version(tensor) for tensor in inputs.values()}
        placed.reset(call.module)
        handed = self.handed_parameters
        only: Any = {"inputs": self._wanted_leaves(inputs.values())} if backward and self.only_role else {}
        conditions = stepper.conditions(call.module, observer, handlers, handed)
        with conditions, torch.set_grad_enabled(call.grad_enabled):
            as_it_ran = tf32.switched(call.tf32_switches) if call.tf32_switches else contextlib.nullcontext()
            with compat.autocast(placed.device, call.autocast_under(placed.setup.autocast)), as_it_ran:
                output = call.module(*args, **kwargs)
            with compat.unobserved():
                outputs = _made_with_gradient(output, given) if backward else {}
                seeds = _seeds_for(outputs, call, recording, change, placed.job.gradient_layout)
                copies = [seed.clone() for seed in seeds.values()]
            if seeds:
                observer.begin_backward()
                torch.autograd.backward([outputs[name] for name in seeds], copies, **only)
            devices.of(placed.device).finish_step()
        if call.id == (ROOT, 0) and observer.listener.wants_results:
            changed = placed.changed_parameters()
            observer.listener.results(stepper.results_of(observer, output, arguments, list(inputs), changed))
        placed.drop_gradients(call.module)
        for parameter in handed.values():
            parameter.grad = None
        return seeds


def _made_with_gradient(output: Any, given: dict[int, int]) -> dict[str, torch.Tensor]:
    """The outputs that need a gradient, without duplicates or unchanged inputs.

    `given` has the version of each argument, by id.
    """
    made: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in nest.tensors_in(output):
        if tensor.requires_grad and given.get(id(tensor)) != compat.version(tensor):
            made.setdefault(id(tensor), (name, tensor))
    return dict(made.values())


def _seeds_for(
    outputs: dict[str, torch.Tensor], call: Call, recording: Recording, change: Change, layout: str
) -> dict[str, torch.Tensor]:
    seeds = {}
    for name, tensor in outputs.items():
        values = seed_of(call, name, recording)
        if values is not None:
            stride = recording.entries.get(call.key("output", name).total_gradient, {}).get("stride")
            dense_stride = stride if stride and 0 not in stride and layout not in ORDINARY else None
            seeds[name] = laid_out(change("gradient", values), dense_stride, tensor.dtype, tensor.device)
    return seeds


def seed_of(call: Call, output_name: str, recording: Recording) -> torch.Tensor | None:
    seed = recording.get(call.key("seed", output_name))
    return recording.get(call.key("output", output_name).total_gradient) if seed is None else seed


def arguments_of(
    call: Call, recording: Recording, change: Change = lambda role, values: values
) -> dict[Any, Any]:
    """The call's arguments, with the recorded values in this side's own dtypes and strides."""
    made: dict[str, torch.Tensor] = {}

    def fill(name: str, slot: Slot) -> torch.Tensor:
        if slot.name not in made:
            values = change("input", recording[call.key("input", slot.name)])
            stride = slot.stride if tuple(values.shape) == slot.shape else None
            tensor = laid_out(values, stride, slot.dtype, slot.device, slot.offset)
            made[slot.name] = attached(tensor)[0] if slot.requires_grad else tensor
        return made[slot.name]

    return nest.mapped(call.arguments, fill, Slot)
