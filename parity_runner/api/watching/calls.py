"""Handling the loop's module calls, which may begin a step, and may go on the tape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...worker.base import compat, nest
from .entry import Entry
from .finite import has_spoilt_outputs
from .steps import Steps


class Calls:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._interception = steps, steps.interception
        self._own = set(map(id, steps.model.modules()))
        self.are_seen = False  # stays False if the loop only calls `forward`, or uses the weights directly
        self.spoilt: Entry | None = None  # a call that gave a NaN, and has had no backward pass yet

    def is_own(self, module: torch.nn.Module) -> bool:
        """Whether the module is the watched model or a part of it, compiled or not."""
        return id(module) in self._own or id(compat.compiled_module_in(module)) in self._own

    def call(self, original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `Module.__call__`."""
        is_own, interception = self.is_own(module), self._interception
        if is_own and torch.is_grad_enabled() and not compat.is_in_func_transform():
            self.are_seen = True
            self._steps.note_work()
        if interception.records and (interception.tape.is_thorough or (is_own and torch.is_grad_enabled())):
            interception.listen(interception.tape.is_thorough)
            return self._record(
                module, functools.partial(original, module, *args, **kwargs), module, (args, kwargs)
            )
        interception.is_busy = is_own  # its layers' calls are part of this one
        try:
            return original(module, *args, **kwargs)
        finally:
            interception.is_busy = False

    def forward(self, module: torch.nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Handles `module.forward(x)`, which bypasses `Module.__call__`."""
        if self.is_own(module) and torch.is_grad_enabled():
            self._steps.note_work()
        return self._record(module, run, module, (args, kwargs))

    def functional_call(self, original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, module, *args, **kwargs)
        if not (self._interception.records and self._interception.tape.is_thorough):
            return run()
        if self.is_own(module) and torch.is_grad_enabled():
            self.are_seen = True
            self._steps.note_work()
        return self._record(module, run, original, ((module, *args), kwargs))

    def _record(self, module: torch.nn.Module, run: Callable[[], Any], function: Any, arguments: Any) -> Any:
        steps = self._steps
        with self._interception.paused():
            compat.materialise(module, *arguments)
        is_one_entry = False
        with steps.own_work():
            is_one_entry = self._interception.records and self._is_one_entry(module, arguments)
        if not is_one_entry:
            return run()
        output, entry = self._interception.call(module, run, function, arguments)
        if entry and self.is_own(module) and entry.has_grad_enabled:
            with steps.own_work():
                if steps.number in steps.choice.steps:
                    steps.awaited[entry] = steps.any_check()
                if steps.seeks_non_finite and not self.spoilt and has_spoilt_outputs(entry):
                    self.spoilt = entry
        return output

    def _is_one_entry(self, module: torch.nn.Module, arguments: Any) -> bool:
        """Whether to record the call whole. If not, its ops and inner calls are recorded one by one."""
        layers = list(module.modules())
        # A copy of DDP's wrapper would wait for the other ranks, and a lazy layer has nothing to copy yet.
        if isinstance(compat.compiled_module_in(module), DistributedDataParallel) or any(
            map(_lacks_weights, layers)
        ):
            return False
        if self.is_own(module):
            return True
        if any(id(each) in self._own for each in layers):  # a trainer's wrapper
            return False
        is_model = any(map(compat.own_parameters, layers))  # unlike a transform of the data
        return is_model or self._interception.tape.takes_part(t for _, t in nest.tensors_in(arguments))

    def check_dropped(self) -> None:
        """Check a call that gave a NaN and had no backward pass, as in a loop that skips such batches.

        This must come before the next update, while the weights are still those that the call used.
        """
        call, self.spoilt, steps = self.spoilt, None, self._steps
        if call and steps.seeks_non_finite:
            with steps.own_work():
                steps.any_check().of_dropped(call)
                steps.publish(steps.any_check())


def _lacks_weights(layer: Any) -> bool:
    return compat.is_lazy(layer) and layer.has_uninitialized_params()
