"""Watches one step, and tells a listener of each tensor that crosses a module's boundary."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from typing import Any, Callable, Collection, ContextManager, Iterator, Mapping, Sequence
from unittest.mock import patch

import numpy as np
import torch

from ..algebra.decomposition import Decomposition
from ..base import compat, devices, nest
from ..base.frames import home_of, source_line
from ..base.patching import wrapping
from ..base.tensors import dtype_name, is_readable, is_strided
from ..base.transforms import plain_tensors
from ..protocol.formats import FORMATS, narrowest
from ..protocol.journal import Journal
from ..protocol.keys import ROOT, CallId, Key, Phase
from ..protocol.records import Failure
from ..setup import tf32
from .calls import Call, Slot, function_of
from .gradients import GradientWatch, Share, Site
from .results import Results


class Listener:
    """Recording, replay and the experiments differ only in what they do with these events."""

    wants_gradients = True
    wants_inner_gradients = True
    wants_results = False

    def watches(self, call: CallId) -> bool:
        """A call that is not watched counts as part of its caller."""
        return True

    def started(self, call: Call) -> None:
        pass

    def finished(self, call: Call) -> None:
        pass

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        """A tensor that `owner` made enters or leaves `call`. `seen_as` is its key if it was seen before."""

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> torch.Tensor | None:
        """A tensor's gradient has arrived. A listener may return another, for the pass to go on with."""
        return None

    def recorded_arrivals(self, share: Key, is_nested: bool) -> Sequence[int]:
        """The numbers of the arrivals that brought this share of a gradient, in the recording."""
        return ()

    def epsilon_dtype(self, call: Call) -> str | None:
        """The dtype whose `finfo` the candidate asked for, where this call has just asked for one."""
        return None

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        """An op drew these random numbers."""

    def operand(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        """The next random op takes this parameter, such as a probability."""

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        """An op is about to branch on these values, at the thresholds `cuts` if they are known."""

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:
        """An op chose these elements. May return another choice, to be taken if it is as good."""
        return None

    def picks_among_integers(self, key: Key, indices: torch.Tensor, owner: Call) -> torch.Tensor | None:
        """As `picks`. Round-off has no part in these, so another choice is no flipped decision."""
        return None

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        """An op whose results are right in many ways is due. A listener runs it, and may change them."""
        op.run()

    def op_failed(self, failure: Failure) -> None:
        """An op raised, and the CPU has run it instead."""

    def results(self, results: Results) -> None:
        """The step is over, and these are its outputs, gradients and state."""


class Observer:
    def __init__(
        self,
        listener: Listener,
        names: Mapping[int, str],
        device: torch.device,
        journal: Journal,
        units: Collection[str],
        program_for: Callable[[CallId], Callable[..., Any]],
        earlier_calls: Callable[[str], int] | None = None,
        unwatched: Collection[str] = (),
        in_parts: Callable[[Any], Callable[..., Any]] = lambda model: model,
        their_units: Collection[str] = (),
    ) -> None:
        """`names` maps a module's id to its name. `units` are converted whole, and not looked into.

        `their_units` are the units of the recording that is being replayed. `earlier_calls` is for one call
        that is made again alone, and counts a module's calls before it.
        """
        self._whole = {*units, *their_units} - {ROOT} if compat.CAN_WATCH_OPS else set()
        self.listener, self.device, self.journal = listener, devices.of(device), journal
        self._program_for, self.unwatched = program_for, unwatched
        self._names, self._units, self._in_parts = names, set(units), in_parts
        self.has_tf32 = self.device.has_tf32
        self._earlier_calls, self.recorded_arrivals = earlier_calls, listener.recorded_arrivals
        self._counts: Counter[str] = Counter()
        self._stack: list[Call] = []
        self._seen: dict[int, tuple[Any, int, Key]] = {}
        self._returned: dict[int, tuple[Any, CallId]] = {}  # arrays and numbers, with the first call to do so
        self._ordinary_call: Any = torch.nn.Module.__call__
        self._backward_owner: Call | None = None
        self._during_backward, self._runs_nodes = contextlib.ExitStack(), False
        self.calls: list[Call] = []

    @property
    def sees_ops(self) -> bool:
        """Not if a module is run whole, as a unit: an op handler would switch its fast paths off."""
        return not self._units

    @property
    def in_backward(self) -> bool:
        return self._backward_owner is not None and not self._stack

    @property
    def current(self) -> Call | None:
        return self._stack[-1] if self._stack else self._backward_owner

    @property
    def has_begun_backward(self) -> bool:
        return self._backward_owner is not None

    @property
    def is_recomputing(self) -> bool:
        """Whether the backward pass is computing part of a forward pass again, as a checkpoint does."""
        may_be = self.has_begun_backward and (bool(self._stack) or torch.is_grad_enabled())
        return may_be and compat.running_node_number() is not None  # `backward` first makes its own seed

    @property
    def recomputer(self) -> CallId:
        """While `is_recomputing`: the call whose code applied the checkpoint."""
        assert self._backward_owner is not None
        outermost = self._stack[0] if self._stack else self._backward_owner
        first = next(call for call in self.calls if call.module is outermost.module)
        return (first.parent if self._stack and first.parent else first).id

    @contextlib.contextmanager
    def attached(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
        with self.following_gradients(parameters), self.watching_calls():
            yield

    @contextlib.contextmanager
    def watching_calls(self) -> Iterator[None]:
        # Module hooks would miss keyword arguments in old releases, and switch fused paths off in new ones.
        def observed_call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        with _module_call(observed_call), compat.inference_mode_as_no_grad(), compat.compiling(False):
            yield

    @contextlib.contextmanager
    def following_gradients(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
        self.gradients = GradientWatch(
            self.listener.gradient,
            self._inner_gradient,
            self._enter_node,
            lambda: bool(self._stack),
            self.recorded_arrivals,
        )
        for name, parameter in parameters.items():
            if parameter.requires_grad and self.listener.wants_gradients:
                self.gradients.watch_parameter(name, parameter)
        try:
            with self._during_backward:
                yield
        finally:
            self.gradients.release()
            del self.gradients  # it refers back to us, and the listener's tensors would await a collection

    def begin_backward(self) -> None:
        self.gradients.arm()
        self._enter_node(self.calls[0], None)
        self._runs_nodes = False
        inner = {"backward": self._inner_backward, "grad": self._inner_backward}
        self._during_backward.enter_context(wrapping(torch.autograd, inner))

    def _inner_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A reentrant checkpoint runs a pass of its own, over nodes that no boundary has given an owner."""
        if not (self._runs_nodes and self.in_backward and self._backward_owner):
            return run(*args, **kwargs)
        roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
        self.gradients.claim_all([tensor for _, tensor in nest.tensors_in(roots)], self._backward_owner)
        self.gradients.nested_passes += 1
        try:
            return run(*args, **kwargs)
        finally:
            self.gradients.nested_passes -= 1

    def end_backward(self) -> None:
        """For a step that goes on with another forward pass."""
        self._backward_owner = None
        self._during_backward.close()

    def seen_as(self, tensor: torch.Tensor) -> Key | None:
        """The name under which this very tensor, unchanged since, crossed a boundary."""
        reference, version, key = self._seen.get(id(tensor), (None, None, None))
        unchanged = reference is not None and reference() is tensor and version == compat.version(tensor)
        return key if unchanged else None

    def maker_of(self, value: Any) -> CallId:
        """The call that made a tensor, an array or a number that the model returned."""
        key = self.seen_as(value) if isinstance(value, torch.Tensor) else None
        if key and key.role == "output":
            return key.call
        return self._returned.get(id(value), (None, CallId(ROOT, 0)))[1]

    def note_autocast(self, call: Call, in_op: bool = False) -> str | None:
        """Note in `call` whether autocast is on now, and return its dtype if so."""
        dtype = compat.autocast_dtype(self.device.place, in_op)
        if dtype in FORMATS:
            call.used_autocast = narrowest(dtype, call.used_autocast or dtype)
        return dtype

    def wait_for_device(self) -> None:
        """Called between ops, so that a kernel launched outside any op is not charged to the next."""
        try:
            self.device.wait()
        except Exception as error:
            self.journal.write_error(error, op=None)
            raise

    def _enter_node(self, owner: Call, node_name: str | None) -> None:
        self._runs_nodes = True
        if not self._stack:
            self._move_to(owner, phase="backward", node=node_name)
            self._backward_owner = owner
        if owner.is_unwatched and node_name:
            compat.unhandle_ops_of_node()

    def _move_to(self, call: Call, phase: Phase, **position: Any) -> None:
        self.wait_for_device()
        self.journal.write(call=call.id, op=None, phase=phase, **position)
        if self.has_tf32 and not (self.sees_ops and compat.CAN_WATCH_OPS) and tf32.families():
            call.tf32_phases.add(phase)  # its ops go unseen, and any of them might use TF32

    def _call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = self._names.get(id(module))
        if name is None:
            return self._ordinary_call(module, *args, **kwargs)
        call_id = CallId(name, (self._earlier_calls(name) if self._earlier_calls else 0) + self._counts[name])
        self._counts[name] += 1
        if self.calls and not self.listener.watches(call_id):
            return self._ordinary_call(module, *args, **kwargs)
        source = source_line() or home_of(module, function_of(module))
        call = Call(call_id, module, self.current, source, torch.is_grad_enabled())
        call.is_unwatched = name in self.unwatched and name not in self._units
        call.is_alone = self._earlier_calls is not None and call.parent is None
        call.is_in_transform = compat.is_in_func_transform()
        inputs = self._enter(call, nest.packed(args, kwargs))
        self._stack.append(call)
        is_whole = name in self._whole and not self.has_begun_backward
        first_node = compat.newest_node_number() + 1 if is_whole else 0
        try:
            run = (
                self._program_for(call_id)
                if name in self._units
                else functools.partial(self._ordinary_call, module)
            )
            run = self._in_parts(run) if name == ROOT else run
            if name in self._units:
                with _module_call(self._ordinary_call), compat.compiling(True):
                    output = run(*args, **kwargs)
            elif call.is_unwatched:
                output = self._run_unwatched(call, functools.partial(run, *args, **kwargs))
            else:
                output = run(*args, **kwargs)
        finally:
            self._stack.pop()
        if is_whole:
            self.gradients.reserve(range(first_node, compat.newest_node_number() + 1), call)
        self._leave(call, inputs, output)
        return output

    def _run_unwatched(self, call: Call, run: Callable[[], Any]) -> Any:
        with _module_call(self._ordinary_call), compat.compiling(True), compat.ops_unhandled():
            output, call.hides_draws = self.device.run_noting_draws(run)
        call.hides_ops = True
        return output

    def _enter(self, call: Call, arguments: dict[Any, Any]) -> list[_Input]:
        self.calls.append(call)
        if call.parent and self._stack:
            call.parent.is_leaf = False
        call.tf32_switches = tf32.switches() if self.has_tf32 else None
        call.autocast = self.note_autocast(call)
        self.listener.started(call)
        caller = call.parent or call
        inputs: list[_Input] = []
        slots: dict[int, Slot] = {}

        def take(name: str, tensor: torch.Tensor) -> Any:
            if not is_readable(tensor):
                call.takes_unreadable = True
                return tensor
            if id(tensor) not in slots:
                slots[id(tensor)] = Slot(name, tensor)
                site = self._cross(call.key("input", name), tensor, caller, call)
                if site:
                    site.slots[call] = name
                inputs.append(_Input(name, tensor, site))
            return tensor if isinstance(tensor, torch.nn.Parameter) else slots[id(tensor)]

        call.arguments = nest.mapped(_plain(arguments) if call.is_in_transform else arguments, take)
        call.slots = list(slots.values())
        self._move_to(call, phase="forward", node=None)
        return inputs

    def _leave(self, call: Call, inputs: list[_Input], output: Any) -> None:
        made = nest.tensors_in(_plain(output) if call.is_in_transform else output)
        results = [(name, tensor) for name, tensor in made if is_readable(tensor)]
        call.gives_gradient = any(tensor.requires_grad for _, tensor in results)
        if not isinstance(output, torch.Tensor):
            for _, value in nest.leaves_in(output, (np.ndarray, np.generic, float, int)):
                self._returned.setdefault(id(value), (value, call.id))
        returned = {id(tensor) for _, tensor in results}
        for given in inputs:
            changed = compat.version(given.tensor) != given.version
            if changed and id(given.tensor) not in returned and self.seen_as(given.tensor) is None:
                results.append((f"input.{given.name}", given.tensor))
            elif not changed and id(given.tensor) in returned:
                call.passed_through.append(given.name)
            if given.site and not given.site.hooked_by and len(compat.hooks_of(given.tensor)) > given.hooks:
                given.site.hooked_by = call
        for name, tensor in results:
            self._cross(call.key("output", name), tensor, call, call)
        buffers = call.module.named_buffers() if call.is_leaf else compat.own_buffers(call.module)
        with compat.unobserved():
            for name, buffer in () if call.is_in_transform else buffers:
                if is_readable(buffer):
                    self.listener.value(call.key("buffer", name), buffer, call, call, None)
        self.listener.finished(call)
        if self._backward_owner is not None:
            self.gradients.arm()  # a checkpoint is computing its forward pass again
        if call.parent:
            self._move_to(call.parent, phase="forward" if self._stack else "backward")

    def _inner_gradient(self, key: Key, gradient: torch.Tensor, users: list[Call]) -> None:
        """Report a gradient taken in the forward pass as a boundary tensor, so its nodes get an owner."""
        if self.listener.wants_inner_gradients and is_strided(gradient):
            maker = users[0] if len(users) == 1 else self._stack[-1]
            self._cross(key, gradient, maker, maker)

    def _cross(self, key: Key, tensor: torch.Tensor, maker: Call, call: Call) -> Site | None:
        seen_as = self.seen_as(tensor)
        for each in (call, call.parent or call):
            each.boundary_dtypes.add(dtype_name(tensor))
        with compat.unobserved():
            self.listener.value(key, tensor, maker, call, seen_as)
        if seen_as is None:
            self._seen[id(tensor)] = (weakref.ref(tensor), compat.version(tensor), key)
        if not self.listener.wants_gradients:
            return None
        return self.gradients.watch(key, tensor, maker, call.parent or call)


class _Input:
    """An input as it was when the call began."""

    def __init__(self, name: str, tensor: torch.Tensor, site: Site | None) -> None:
        self.name, self.tensor, self.site = name, tensor, site
        self.version, self.hooks = compat.version(tensor), len(compat.hooks_of(tensor))


def _plain(value: Any) -> dict[str, torch.Tensor]:
    return dict(part for name, tensor in nest.tensors_in(value) for part in plain_tensors(name, tensor))


def _module_call(replacement: Any) -> ContextManager[Any]:
    return patch.object(torch.nn.Module, "__call__", replacement)
