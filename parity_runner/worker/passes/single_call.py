"""Replaying one call on its own, which is how every experiment on a suspect starts."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Sequence

from ..base.recording import Recording
from ..observe.calls import Call, CallLog
from ..observe.observer import Listener, Observer
from ..protocol.keys import CallId
from ..step.step import Change, Stepper


@dataclass
class SingleCall:
    stepper: Stepper
    recording: Recording
    calls: CallLog  # of this side's own pass over the recording
    call_id: CallId
    units: Sequence[str] = ()

    @property
    def call(self) -> Call:
        return self.calls[self.call_id]

    @property
    def parameters(self) -> dict[str, Any]:
        return self.stepper.placed.parameters_in(self.call.module)

    def run(
        self,
        listener: Listener,
        backward: bool,
        handler: Callable[[Observer], Any] | None = None,
        change: Change = lambda role, values: values,
        recording: Recording | None = None,
    ) -> dict[str, Any]:
        """`handler` makes an op handler. `recording` supplies other inputs than the scope's own."""
        earlier_calls = functools.partial(self.calls.count_before, self.call_id)
        observer = self.stepper.observer(listener, self.units, earlier_calls)
        handlers = [handler(observer)] if handler else []
        return self.stepper.run_call(
            observer, self.call, recording or self.recording, backward, handlers, change
        )
