"""One call of one module, and what is needed to make that call again."""

from __future__ import annotations

import bisect
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Sequence

import torch

from ..base import compat
from ..base.tensors import is_strided, offset_of
from ..models.functions import FunctionModule
from ..protocol.errors import NotRecorded
from ..protocol.keys import CallId, Key, Role
from ..protocol.records import Cast


class Slot:
    """Stands for a tensor among a call's arguments, without holding its memory."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name = name
        self.shape = tuple(tensor.shape)
        self.stride = tensor.stride() if is_strided(tensor) else None
        self.offset = offset_of(tensor)
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad


@dataclass(eq=False)
class Call:
    id: CallId
    module: torch.nn.Module
    parent: Call | None
    source: str | None
    grad_enabled: bool
    arguments: dict[Any, Any] = field(default_factory=dict)  # with a Slot for each tensor
    slots: list[Slot] = field(default_factory=list)
    is_leaf: bool = True
    takes_unreadable: bool = False  # such as a nested tensor
    gives_gradient: bool = False  # whether any of its outputs requires one
    passed_through: list[str] = field(default_factory=list)  # inputs that it returned untouched
    ops: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)  # that its own ops took or gave
    narrowest: Cast | None = None  # the op that used the narrowest of those dtypes
    boundary_dtypes: set[str] = field(default_factory=set)  # of what it and its children take and give
    autocast: str | None = None  # its dtype when the call began, or None if it was off
    used_autocast: str | None = None  # the narrowest that was on then, or for any of the call's own ops
    longest_sum: int = 1
    epsilons: list[str] = field(default_factory=list)  # the dtypes whose `finfo` it asked for
    decides_in: str | None = None  # the dtype of the candidate's latest decision in this call
    hides_ops: bool = False  # it runs a kernel that may take decisions unseen
    hides_draws: bool = False  # it runs a kernel that draws random numbers unseen
    changes_device: bool = False  # it copies a tensor to another device
    is_unwatched: bool = False  # observing would upset it, so it runs as it does for its user
    is_recomputed: bool = False  # some of its ops ran as part of a checkpoint's backward pass
    is_alone: bool = False  # it is being made again, without the calls around it
    is_in_transform: bool = False  # such as `vmap`, so that it cannot be made again alone
    ran_without_autocast: bool = False  # some arithmetic of its forward pass ran with autocast off
    may_compute_narrow: bool = False  # some arithmetic may be in 16 bits; casts in and out do not count
    has_cast_down: bool = False
    tf32_switches: tuple[bool, bool] | None = None  # as it found them, on a device that has TF32
    tf32_phases: set[str] = field(default_factory=set)  # in which its ops could use TF32

    def key(self, role: Role, name: str) -> Key:
        return Key(self.id.module, self.id.number, role, name)

    def autocast_under(self, of_setup: str | None) -> str | None:
        """The dtype to make the call again with: the one that it had, or before torch 2.4 the set-up's."""
        return self.autocast if compat.CAN_READ_AUTOCAST else of_setup

    @property
    def leaves_autocast(self) -> bool:
        return self.ran_without_autocast and not self.may_compute_narrow

    @property
    def kind(self) -> str:
        return type(self.module).__name__

    @property
    def argument_names(self) -> list[str]:
        """The names of the module's positional arguments."""
        function = function_of(self.module)
        code = getattr(inspect.unwrap(function), "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        return list(names[inspect.ismethod(function) :])

    @property
    def settings(self) -> str:
        return " ".join(self.module.extra_repr().split())[:500]


def function_of(module: torch.nn.Module) -> Any:
    """The user's own code for a module: its `forward`, or the function that it wraps."""
    return module.function if isinstance(module, FunctionModule) else module.forward


class CallLog:
    """The calls of a finished pass, in order."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._position = {call.id: position for position, call in enumerate(calls)}
        self._positions_of: dict[str, list[int]] = defaultdict(list)
        for position, call in enumerate(calls):
            self._positions_of[call.id.module].append(position)

    def __contains__(self, call: CallId) -> bool:
        return call in self._position

    def __getitem__(self, call: CallId) -> Call:
        if call not in self._position:
            raise NotRecorded(call)
        return self.calls[self._position[call]]

    def repeatable(self, call: CallId) -> CallId:
        """That call, or else the innermost around it that can be made again alone."""
        found = self.calls[self._position[call]] if call in self._position else None
        while found and found.is_in_transform and found.parent:
            found = found.parent
        return found.id if found else call

    def count_before(self, call: CallId, module: str) -> int:
        return bisect.bisect_left(self._positions_of[module], self._position[call])
