"""One pass over a model or over one call of a module, observed or plain."""

from __future__ import annotations

import contextlib
import random
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from ..base import compat, devices, nest
from ..base.recording import Recording
from ..base.tensors import laid_out
from ..observe.calls import Call, Slot
from ..observe.dtype_constants import shared_epsilons
from ..observe.library_paths import shared_paths
from ..observe.observer import Listener, Observer
from ..observe.ops import OpWatch
from ..observe.plain_path import without_fast_path
from ..observe.results import Results
from ..protocol.journal import Journal
from ..protocol.keys import ROOT, CallId
from ..setup import attention, tf32
from .placed_model import PlacedModel
from .randomness import portable_draws
from .widen import Widening

# Alters a recorded input or gradient before a call is made again: change(role, values).
Change = Callable[[str, torch.Tensor], torch.Tensor]


class _Attach(torch.autograd.Function):
    """Makes a tensor an inner one of the graph, so it may be overwritten, without copying it."""

    @staticmethod
    def forward(ctx: Any, root: torch.Tensor, holder: dict[str, torch.Tensor]) -> torch.Tensor:
        ctx.holder = holder
        return holder.pop("value")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:  # type: ignore[override]
        ctx.holder["gradient"] = gradient
        return None, None


def attached(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The tensor, now requiring a gradient, and the dict in which that will arrive."""
    holder = {"value": tensor.detach()}
    with torch.enable_grad():
        return _Attach.apply(torch.zeros(1, requires_grad=True), holder), holder


@dataclass
class Stepper:
    placed: PlacedModel
    journal: Journal
    widens: bool = False
    followed: Recording | None = None  # on a side that replays another

    @property
    def candidate_dtype(self) -> str | None:
        return self.followed.facts.get("dtype") if self.followed else None

    def observer(
        self, listener: Listener, units: Sequence[str], earlier_calls: Callable[[str], int] = lambda module: 0
    ) -> Observer:
        placed = self.placed
        return Observer(
            listener, placed.names, placed.device, self.journal, placed.programs(units), earlier_calls
        )

    @contextlib.contextmanager
    def conditions(
        self, module: torch.nn.Module, observer: Observer | None, handlers: Sequence[compat.OpHandler] = ()
    ) -> Iterator[None]:
        placed = self.placed
        placed.reset(module)
        random.seed(placed.job["seed"])
        np.random.seed(placed.job["seed"] % 2**32)
        is_eager = placed.setup["execution"] == "eager"
        handlers = list(handlers)
        with contextlib.ExitStack() as stack:
            if tf32.exists_on(placed.device):  # each pass starts as the first did
                stack.enter_context(tf32.switched())
            if self.widens:
                widening = Widening()
                stack.enter_context(widening.active())
                handlers.insert(0, widening)
            if observer and self.followed and is_eager and placed.setup["dtype"] == "float64":
                stack.enter_context(without_fast_path(observer, self.followed))
            if placed.draws in ("off", "no_dropout"):
                stack.enter_context(portable_draws(placed.job["seed"], placed.draws == "off"))
            elif placed.draws == "unfused":
                note = "Dropout was switched off in scaled_dot_product_attention: its draws cannot be shared."
                stack.enter_context(attention.without_dropout(lambda: placed.note(note)))
            if observer is not None:
                stack.enter_context(observer.attached(placed.parameters_in(module)))
                if observer.sees_ops:
                    stack.enter_context(shared_epsilons(observer, self.candidate_dtype))
                    stack.enter_context(shared_paths(observer))
                    handlers.insert(int(self.widens), OpWatch(observer, self.candidate_dtype))
            stack.enter_context(compat.handling_ops(handlers if is_eager else ()))
            yield

    def run_step(
        self,
        observer: Observer | None,
        before_backward: Callable[[], None] | None = None,
        handlers: Sequence[compat.OpHandler] = (),
        with_state: bool = True,
    ) -> Results:
        """Forward, loss and backward. Without `with_state`, the results leave the parameters out."""
        placed, wants_backward = self.placed, self.placed.job["backward"]
        args, kwargs, targets = placed.fresh_batch()
        holders: dict[str, dict[str, torch.Tensor]] = {}

        def differentiable(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if placed.differentiates(name, tensor):
                tensor, holders[name] = attached(tensor)
            return tensor

        arguments = nest.mapped(nest.packed(args, kwargs), differentiable)
        args, kwargs = nest.unpacked(arguments)
        given = [name for name, _ in nest.tensors_in(arguments)]
        model = placed.model if observer else placed.programs([ROOT])[ROOT]
        with self.conditions(placed.model, observer, handlers), torch.set_grad_enabled(wants_backward):
            self.journal.write(call=[ROOT, 0], phase="forward")
            with compat.autocast(placed.device, placed.setup["autocast"]):
                output = model(*args, **kwargs)
                loss = placed.loss(output, targets) if wants_backward else None
            devices.finish_pending_work(placed.device)
            if before_backward:
                before_backward()
            if loss is not None and loss.requires_grad:
                self.journal.write(call=[ROOT, 0], phase="backward")
                if observer:
                    observer.begin_backward()
                loss.backward()
                devices.finish_pending_work(placed.device)
        changed = placed.changed_parameters() if with_state or placed.is_first_pass else {}
        placed.restore_after_each_pass(changed)
        results = self._results(observer, output, arguments, given, changed)
        results.add("loss", {"0": loss if placed.source.loss else None})
        results.add("grad_input", {name: holder.get("gradient") for name, holder in holders.items()})
        results.loss = loss.detach() if loss is not None and loss.requires_grad else None
        if observer and observer.listener.wants_results:
            observer.listener.results(results)
        return results

    def _results(
        self,
        observer: Observer | None,
        output: Any,
        arguments: dict[Any, Any],
        given: Sequence[str],
        changed: dict[str, torch.Tensor],
    ) -> Results:
        """`given` names the tensors that `arguments` held at first."""
        placed, inputs = self.placed, dict(nest.tensors_in(arguments))
        maker_of = observer.maker_of if observer else lambda value: CallId(ROOT, 0)
        results = Results(output, maker_of, placed.initial_parameter)
        parameters = reversed(list(placed.parameters_in(placed.model).items()))  # as they get their gradients
        results.add("param_grad", {name: parameter.grad for name, parameter in parameters})
        results.add("buffer", {placed.shared_name(name): b for name, b in placed.model.named_buffers()})
        results.add("parameter", changed)
        results.add("input", {name: inputs.get(name) for name in given})
        return results

    def run_call(
        self,
        observer: Observer,
        call: Call,
        recording: Recording,
        backward: bool,
        handlers: Sequence[compat.OpHandler] = (),
        change: Change = lambda role, values: values,
    ) -> dict[str, torch.Tensor]:
        """Make `call` again, alone, on recorded inputs. Returns the gradients given to its outputs."""
        arguments = arguments_of(call, recording, change)
        args, kwargs = nest.unpacked(arguments)
        inputs = dict(nest.tensors_in(arguments))
        given = {id(tensor): compat.version(tensor) for tensor in inputs.values()}
        with self.conditions(call.module, observer, handlers), torch.set_grad_enabled(call.grad_enabled):
            as_it_ran = tf32.switched(call.tf32_switches) if call.tf32_switches else contextlib.nullcontext()
            with compat.autocast(self.placed.device, self.placed.setup["autocast"]), as_it_ran:
                output = call.module(*args, **kwargs)
            with compat.unobserved():
                outputs = _made_with_gradient(output, given) if backward else {}
                seeds = _seeds_for(outputs, call, recording, change)
                copies = [seed.clone() for seed in seeds.values()]
            if seeds:
                observer.begin_backward()
                torch.autograd.backward([outputs[name] for name in seeds], copies)
            devices.finish_pending_work(self.placed.device)
        if call.id == (ROOT, 0) and observer.listener.wants_results:
            changed = self.placed.changed_parameters()
            observer.listener.results(self._results(observer, output, arguments, list(inputs), changed))
        return seeds


def _made_with_gradient(output: Any, given: dict[int, int]) -> dict[str, torch.Tensor]:
    """Each once, and none that was only passed on. `given` has the version of each argument, by id."""
    made: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in nest.tensors_in(output):
        if tensor.requires_grad and given.get(id(tensor)) != compat.version(tensor):
            made.setdefault(id(tensor), (name, tensor))
    return dict(made.values())


def _seeds_for(
    outputs: dict[str, torch.Tensor], call: Call, recording: Recording, change: Change
) -> dict[str, torch.Tensor]:
    seeds = {}
    for name, tensor in outputs.items():
        values = seed_of(call, name, recording)
        if values is not None:
            stride = recording.entries.get(call.key("grad_output", f"output.{name}"), {}).get("stride")
            dense_stride = stride if stride and 0 not in stride else None
            seeds[name] = laid_out(change("gradient", values), dense_stride, tensor.dtype, tensor.device)
    return seeds


def seed_of(call: Call, output_name: str, recording: Recording) -> torch.Tensor | None:
    seed = recording.get(call.key("seed", output_name))
    return recording.get(call.key("grad_output", f"output.{output_name}")) if seed is None else seed


def arguments_of(
    call: Call, recording: Recording, change: Change = lambda role, values: values
) -> dict[Any, Any]:
    """The call's arguments, with the recorded values in this side's own dtypes and strides."""
    made: dict[str, torch.Tensor] = {}

    def fill(name: str, slot: Slot) -> torch.Tensor:
        if slot.name not in made:
            values = change("input", recording[call.key("input", slot.name)])
            stride = slot.stride if tuple(values.shape) == slot.shape else None
            tensor = laid_out(values, stride, slot.dtype, slot.device)
            made[slot.name] = attached(tensor)[0] if slot.requires_grad else tensor
        return made[slot.name]

    return nest.mapped(call.arguments, fill, Slot)
