"""Listing the dropout that a model asks for. Where it must be off, the sides' lists are still compared."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, Callable, Iterator

import torch
from torch.nn import functional

from ..base import devices
from ..base.patching import wrapping
from ..observe.calls import Call
from ..observe.observer import Listener, Observer
from ..protocol.measurements import Dropout
from ..step.failure import failure_of
from ..step.randomness import ATTENTION, DROPOUTS, is_active, rate_of
from ..step.step import Stepper


def list_dropouts(stepper: Stepper) -> list[Dropout] | None:
    """As `dropouts_in`, but None if the model raises."""
    found: list[Dropout] = []
    return None if failure_of(stepper, lambda: found.extend(dropouts_in(stepper))) else found


def dropouts_in(stepper: Stepper) -> list[Dropout]:
    """The dropouts in one eager forward pass, with their rates as built."""
    log = _Log(stepper)
    observer = stepper.observer(log, ())
    with stepper.placed.dropout_on(), log.noting(observer):
        stepper.run_step(observer, log.end_forward, with_state=False)
    return log.found


class _Log(Listener):
    """Counts the elements that each dropout is given. It drops none, so that each side takes every branch."""

    wants_gradients = False

    def __init__(self, stepper: Stepper) -> None:
        self._placed, self._device = stepper.placed, devices.of(stepper.placed.device)
        self._elements: Counter[tuple[str, float, str]] = Counter()  # by module, rate and function
        self._drawing: set[str] = set()  # the modules that draw by other means, as stochastic depth does
        self._random_state = b""
        self.found: list[Dropout] = []

    def started(self, call: Call) -> None:
        self._note_draws(call.parent)

    def finished(self, call: Call) -> None:
        self._note_draws(call)

    def _note_draws(self, running: Call | None) -> None:
        state = self._device.random_state()
        if running and state != self._random_state:
            self._drawing.add(running.id.module)
        self._random_state = state

    def end_forward(self) -> None:
        for module, _, rate in self._placed.dropout_rates:
            name = self._placed.names.get(id(module))
            if name in self._drawing and all(each[:2] != (name, rate) for each in self._elements):
                self._elements[name, rate, "dropout"] = 1
        self.found = [
            Dropout(module, rate, count, kind) for (module, rate, kind), count in self._elements.items()
        ]
        self.found += [Dropout(module, 0.0, 0) for module in sorted(self._drawing)]

    @contextlib.contextmanager
    def noting(self, observer: Observer) -> Iterator[None]:
        def note(rate: float, elements: int, function: str = "dropout") -> None:
            if rate and observer.current:
                self._elements[observer.current.id.module, rate, function] += elements

        def dropout(original: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_active(original, args, kwargs):
                note(rate_of(args, kwargs), input.numel(), original.__name__)
            return input.clone()

        def attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args)), **kwargs}
            note(given.pop("dropout_p", 0), given["query"].shape[:-1].numel() * given["key"].size(-2))
            return original(**given) if len(args) < 6 else original(*args[:4], 0.0, *args[5:], **kwargs)

        def rand(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs).fill_(1 - 2.0**-8)  # above any chance to skip a layer

        wrappers = {**dict.fromkeys(DROPOUTS, dropout), ATTENTION: attention}
        with wrapping(functional, wrappers), wrapping(torch, {"rand": rand, "rand_like": rand}):
            yield
