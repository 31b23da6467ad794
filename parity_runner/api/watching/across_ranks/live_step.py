"""Recording one rank's share of a step as the loop runs it. Nothing is run again or exchanged."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ....worker.base import compat, nest
from ....worker.base.frames import describe_error
from ....worker.base.recording import Writer
from ....worker.base.tensors import on_cpu
from ....worker.observe.dtype_constants import shared_epsilons
from ....worker.observe.observer import Observer
from ....worker.observe.ops import OpWatch
from ....worker.passes.recorder import Recorder
from ....worker.protocol.journal import Journal
from ....worker.protocol.keys import STEP, Key
from ....worker.protocol.ranks import RankHeader
from ....worker.ranks.collectives import Collectives
from ....worker.ranks.model import as_the_optimizer_gets_it
from ....worker.step.workload import state_key
from .weights import LiveWeights


@dataclass
class ModelCall:
    """One call of the model: what it was given, and the gradient that came back for each output."""

    arguments: dict[Any, Any]
    seeds: dict[str, torch.Tensor] = field(default_factory=dict)


class _QuietWriter(Writer):
    """It never raises: an error on one rank alone would leave the others waiting in a collective."""

    failure: str | None = None

    def add(self, key: Key, tensor: torch.Tensor, **details: Any) -> None:
        self._quietly(functools.partial(super().add, key, tensor, **details))

    def alias(self, key: Key, original: Key, **details: Any) -> None:
        self._quietly(functools.partial(super().alias, key, original, **details))

    def note(self, **line: Any) -> None:
        self._quietly(functools.partial(super().note, **line))

    def _quietly(self, write: Callable[[], None]) -> None:
        try:
            if self.failure is None:
                write()
        except Exception as error:
            self.failure = describe_error(error)


class LiveStep:
    def __init__(self, live: LiveWeights, folder: Path, limit_gb: float) -> None:
        self._live, self._open = live, contextlib.ExitStack()
        self.calls: list[ModelCall] = []
        self.after_backward: dict[
            str, torch.Tensor
        ] = {}  # the gradients, before the loop clips or edits them
        self.had_gradients: bool | None = None  # before the first backward pass
        self.is_busy = self.is_settled = False
        self.modes, device = live.modes, next(iter(live.weights.values())).device
        self.writer = _QuietWriter(str(folder), limit_gb)
        self._open.enter_context(self.writer)
        for name, tensor in {**live.weights, **live.buffers}.items():
            self.writer.add(state_key(name), tensor)
        self._recorder = Recorder(self.writer)
        self._observer = Observer(self._recorder, live.names, device, Journal(), (), lambda call: live.root)
        self._collectives = Collectives(self._observer)
        self._handlers: list[compat.OpHandler] = [self._collectives, OpWatch(self._observer, None)]
        self._open.enter_context(self._observer.following_gradients({}))

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        self.is_busy = True
        try:
            with (
                self._observer.watching_calls(),
                shared_epsilons(self._observer, None),
                compat.handling_ops(self._handlers, inside_wrappers=True),
            ):
                yield
        finally:
            self.is_busy = False

    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = ModelCall(nest.mapped(nest.packed(args, kwargs), lambda name, tensor: tensor.detach().clone()))
        self.calls.append(call)
        with self._observed():
            output = module(*args, **kwargs)
        # An output that another is computed from gets that one's gradient too, so each is copied.
        return nest.mapped(output, functools.partial(_tapped, call))

    def backward(self, run: Callable[[], None]) -> None:
        if self.had_gradients is None:
            self.had_gradients = any(bool(each.any()) for each in self.gradients_now().values())
        with self._observed():
            self._observer.begin_backward()
            try:
                run()
            finally:
                self._observer.end_backward()
        self.after_backward, self.is_settled = self.gradients_now(), False

    def settle(self) -> None:
        """The loop is about to unscale or clip, and so has made any sums over the ranks of its own."""
        if not self.is_settled:
            self.after_backward, self.is_settled = self.gradients_now(), True

    def gradients_now(self) -> dict[str, torch.Tensor]:
        gradients = {name: as_the_optimizer_gets_it(weight) for name, weight in self._live.weights.items()}
        return {name: on_cpu(each).clone() for name, each in gradients.items() if each is not None}

    def finish(self, gradients: dict[str, torch.Tensor], header: RankHeader) -> None:
        for name, gradient in gradients.items():
            self.writer.add(Key(STEP, 0, "param_grad", name), gradient)
        for call in self._observer.calls:
            self._recorder.note_ops(call)
        header.collectives = self._collectives.seen
        self.writer.note(**vars(header))
        self.writer.note(saw_ops=True, has_results=True, has_seeds=True, complete=True)
        self.close()

    def close(self) -> None:
        self._open.close()


def _tapped(call: ModelCall, name: str, output: torch.Tensor) -> torch.Tensor:
    def keep(gradient: torch.Tensor) -> None:
        call.seeds[name] = call.seeds[name] + gradient if name in call.seeds else gradient.detach().clone()

    if not output.requires_grad:
        return output
    own = output.clone()
    own.register_hook(keep)
    return own
