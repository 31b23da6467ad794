"""One step on one rank."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import torch

from ..arithmetic.widening import Widening
from ..base import compat, devices, nest
from ..base.patching import wrapping
from ..observe.observer import Observer
from ..observe.results import Results
from ..protocol.keys import ROOT, CallId
from ..protocol.ranks import is_collective
from ..step.step import Stepper
from .collectives import Collectives
from .model import RankModel
from .split_batch import on_own_share


@dataclass(frozen=True)
class RankStepper(Stepper):
    placed: RankModel

    @contextlib.contextmanager
    def handling_ops(self, handlers: Sequence[compat.OpHandler]) -> Iterator[None]:
        """A DTensor's dtype is part of its own books, so it is widened whole. All else is about its shard."""
        widening = [_sparing_collectives(each) for each in handlers if isinstance(each, Widening)]
        others = [each for each in handlers if not isinstance(each, Widening)]
        others.sort(key=lambda each: not isinstance(each, Collectives))
        with compat.handling_ops(others, inside_wrappers=True), compat.handling_ops(widening):
            yield

    def step(
        self,
        batch: Any,
        observer: Observer | None,
        before_backward: Callable[[], None] | None,
        handlers: Sequence[compat.OpHandler],
        with_state: bool,
    ) -> Results:
        placed, (args, kwargs, targets) = self.placed, batch
        module, own_step = placed.parallel
        output = loss = None
        with self.conditions(placed.model, observer, handlers), torch.set_grad_enabled(placed.job.backward):
            self.journal.write(call=[ROOT, 0], phase="forward")
            with self._noting_backward(observer, before_backward):
                with compat.autocast(placed.device, placed.setup.autocast):
                    if own_step:
                        own_step(module, *args, *([] if targets is None else [targets]), **kwargs)
                    else:
                        output = self._whole_output(nest.packed(args, kwargs))
                        loss = self._loss(output, targets) if placed.job.backward else None
                if loss is not None and loss.requires_grad:
                    loss.backward(self._gradient_of(loss))
            if before_backward and not placed.job.backward:
                before_backward()
            devices.of(placed.device).finish_step()
        results = Results({} if own_step else output, lambda value: CallId(ROOT, 0), lambda name: None)
        results.add_gradients(placed.gradients())
        results.add("buffer", placed.compared_buffers())
        results.add("loss", {"0": loss if placed.has_own_loss else None})
        results.loss = loss.detach() if loss is not None and loss.requires_grad else None
        return results

    @property
    def _shares_batch(self) -> bool:
        layout = self.placed.batch_layout
        return self.placed.splits_batch and layout is not None and not layout.problem

    def _whole_output(self, arguments: dict[Any, Any]) -> Any:
        placed, (args, kwargs) = self.placed, nest.unpacked(arguments)
        if self._shares_batch and placed.batch_layout:
            return on_own_share(placed.parallel.module, arguments, placed.batch_layout, placed.device)
        output = placed.parallel.module(*args, **kwargs)
        if not any(hasattr(tensor, "full_tensor") for _, tensor in nest.tensors_in(output)):
            return output
        return nest.mapped(output, lambda name, t: t.full_tensor() if hasattr(t, "full_tensor") else t)

    def _gradient_of(self, loss: torch.Tensor) -> torch.Tensor | None:
        """DDP and FSDP average the ranks' gradients, where the whole batch's loss needs their sum."""
        gradient = self.placed.loss.gradient_of(loss)
        if not self._shares_batch:
            return gradient
        return (torch.ones_like(loss) if gradient is None else gradient) * self.placed.setup.ranks

    def _noting_backward(self, observer: Observer | None, before: Callable[[], None] | None) -> Any:
        """The step's own code starts each backward pass, and a pipeline's take turns with forward ones."""
        placed, is_running = self.placed, False

        def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal is_running
            if is_running or (observer and (observer.current or not observer.calls)):
                return original(*args, **kwargs)
            is_running = True
            self.journal.write(call=[ROOT, 0], phase="backward", op=None)
            if observer:
                observer.begin_backward()
            if before:
                before()
            uncast = torch.autocast(placed.device.type, enabled=False) if placed.setup.autocast else _AS_IT_IS
            try:
                with uncast:
                    result = original(*args, **kwargs)
            finally:
                if observer:
                    observer.end_backward()
            is_running = False
            self.journal.write(call=[ROOT, 0], node=None)
            return result

        # A plain step may take gradients in its forward pass, which only an observer can tell.
        return wrapping(torch.autograd, {"backward": backward, **({"grad": backward} if observer else {})})


_AS_IT_IS = contextlib.nullcontext()


def _sparing_collectives(handler: compat.OpHandler) -> compat.OpHandler:
    """A collective writes to its operands without saying so, and must get the very tensors."""

    def handle(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return (
            proceed(op, args, kwargs)
            if is_collective(compat.op_name(op))
            else handler(proceed, op, args, kwargs)
        )

    return handle
