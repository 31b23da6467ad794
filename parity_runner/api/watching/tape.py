"""What a loop does with tensors outside its modules: each op, function and module call, and what it took.

An entry is held only by the tensors that came from it, so all that the loop drops is freed.
"""

import itertools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...worker.base import compat, nest
from ...worker.base.frames import source_line
from ...worker.base.tensors import is_inexact, is_strided
from ...worker.protocol import thresholds
from ..random_state import RandomState
from .entry import CALL, FUNCTION, GIVEN, OP, Entry, Name, Use, takes_values
from .finite import are_equal
from .holders import LeftBehind
from .module_state import KeptWeights, ModuleState
from .outside_state import OutsideState
from .program import Op, copy_of_arguments, holds_objects

# A tensor whose history goes back further is taken as given. Otherwise `total += loss` would keep every
# entry of the run alive.
_STAND_IN = torch.empty(0)
UNSEEN = (
    "comes from code that could not be followed, such as a compiled or scripted function, a torch.func "
    "transform, or an earlier step. Make that code part of the watched module's `forward`."
)
_UNFILLED = "was written behind torch's back. Do that in a module or an autograd.Function."


class _Memory:
    """What is known of one storage, which a tensor shares with its views."""

    writer: Entry | None = None
    is_blank = False  # it came from `torch.empty` or the like
    array: tuple[torch.Tensor, torch.Tensor] | None = None  # a part that numpy shares, and its values then

    @property
    def is_filled_unseen(self) -> bool:
        """Whether code that is not on the tape wrote to it, such as numpy or a Triton kernel."""
        has_changed = self.array is not None and not are_equal(*self.array)
        return has_changed or (self.is_blank and not self.writer)


@dataclass(eq=False)
class _Mark:
    """Stored on an autograd node, to keep a call's entry alive after its output tensors are freed."""

    step: int
    outputs: dict[int, Use] = field(default_factory=dict)


@dataclass
class _Known:
    """The entry that made a live tensor, and the tensor's version when the tape last saw it."""

    entry: Entry
    name: Name
    memory: _Memory
    version: int
    writer: Entry | None  # when that version was read


class Recording(NamedTuple):
    """An entry whose code is about to run."""

    entry: Entry
    operands: list[tuple[torch.Tensor, int]]
    random: RandomState
    generators: list[torch.Generator]
    left_behind: LeftBehind | None
    first_node: int


class Tape:
    """If `is_thorough`, it has all ops and copies of the weights. Otherwise it has only the model's calls."""

    def __init__(self) -> None:
        self.step, self.is_thorough = 1, False
        self.generators: list[torch.Generator] = []  # that the model's code names
        self.after_first_call = 0  # the first node number after the first entry since the last backward pass
        self.in_checkpoint = False  # a reentrant one, whose forward pass builds no graph until later
        self.in_node = False  # a Function's forward pass, which has gradients off and gets them later
        self._numbers, self._calls, self._weights = itertools.count(), 0, KeptWeights()
        self._marks: weakref.WeakSet[_Mark] = weakref.WeakSet()
        self.clear()

    def clear(self) -> None:
        self.unmark()
        self._known, self._last_taken_from_followed = WeakIdKeyDictionary(), 0
        self._returned: deque[tuple[int, list[_Known | None]]] = deque(maxlen=16)  # by each function's node
        self._taken_out: dict[Any, deque[Entry]] = defaultdict(lambda: deque(maxlen=2))

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor in self._known

    def takes_part(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether an op on these tensors should be recorded. One that only prepares a batch is not."""
        return any(tensor in self._known or tensor.requires_grad for tensor in tensors)

    def follow(self, tensor: torch.Tensor) -> Use:
        """From here on, ops on this gradient or weight are recorded."""
        entry = self._entry(GIVEN)
        entry.values, entry.is_of_followed = tensor.detach().clone(), True
        self._know(tensor, entry, "0", _Memory())
        return Use(entry, "0")

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._known.pop(tensor, None)

    def replace_memory(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """For `tensor.data = other`."""
        self.forget([tensor])
        if other in self._known and not tensor.grad_fn:
            self._known[tensor] = replace(self._known[other], version=compat.version(tensor))

    def note_taken_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note that the tensors' values leave the tape, as by `.item()` or `.numpy()`.

        They may come back as data, so the forward-only calls that made them are queued for a check.
        """
        for known in filter(None, map(self._known.get, tensors)) if self.is_thorough else ():
            for entry in filter(None, (known.entry, known.memory.writer)):
                if entry.is_of_followed:
                    self._last_taken_from_followed = next(self._numbers)
                call = entry.latest_forward_only
                if call and call not in self._taken_out[call.callee]:
                    self._taken_out[call.callee].append(call)

    def note_array(self, tensor: torch.Tensor) -> None:
        """Keep the values of a tensor that numpy now shares, since torch would not see a write to it."""
        if known := self._known.get(tensor):
            known.memory.array = tensor.detach(), tensor.detach().clone()

    def has_left_torch(self, followed: Entry) -> bool:
        """Whether numbers or arrays may have been made from this followed gradient."""
        return followed.number < self._last_taken_from_followed

    def note_scaled(self, tensors: Iterable[torch.Tensor], scale: float) -> None:
        for known in filter(None, map(self._known.get, tensors)):
            known.entry.scale = scale

    def calls_taken_out(self) -> list[Entry]:
        calls = [call for each in self._taken_out.values() for call in each]
        self._taken_out.clear()
        return calls

    def use_of(self, tensor: torch.Tensor, may_be_written: bool = False, as_values: bool = False) -> Use:
        """Where a tensor came from. One whose history is unknown, stale or too old gets a GIVEN entry.

        With gradients on, a parameter counts as a weight even if it is followed. `as_values` asks for the ops
        that changed it instead.
        """
        has_graph = tensor.requires_grad or (self.in_checkpoint and is_inexact(tensor) and self.knows(tensor))
        is_weight = isinstance(tensor, torch.nn.Parameter)
        is_trained = is_weight and (torch.is_grad_enabled() or self.in_node) and not as_values
        known = None if is_trained else self._recognised(tensor)
        has_graph &= not (is_weight and known)
        behind = None
        if known and self._is_current(known, tensor, has_graph):
            if not known.memory.is_filled_unseen or (may_be_written and not known.memory.array):
                behind = Use(known.entry, known.name, has_graph, known.memory.writer)
                if is_weight or not (tensor.requires_grad and tensor.is_leaf) or self._awaits_graph(tensor):
                    return behind
        elif known:
            self.note_taken_out([tensor])
        entry = self._entry(GIVEN)
        entry.behind = behind and behind._replace(has_graph=False)
        if is_weight:
            entry.original, entry.weights = tensor, self._weights.of([tensor] if self.is_thorough else [])
        else:
            entry.values, entry.original = tensor.detach().clone(), tensor if tensor.requires_grad else None
            is_filled = known and known.memory.is_filled_unseen
            entry.obstacle = _UNFILLED if is_filled else UNSEEN if tensor.grad_fn else None
            entry.source = source_line() if entry.obstacle else None
        return Use(entry, "0", tensor.requires_grad)

    def _awaits_graph(self, tensor: torch.Tensor) -> bool:
        """In a reentrant checkpoint's first pass, a view looks like a leaf."""
        return self.in_checkpoint and compat.view_base(tensor) is not None

    def _recognised(self, tensor: torch.Tensor) -> _Known | None:
        """Look a tensor up, even if it is the new view that autograd makes of a Function's result."""
        known, node = self._known.get(tensor), tensor.grad_fn
        is_bare = known is None or not known.entry.has_grad_enabled
        if is_bare and isinstance(node, torch.autograd.function.BackwardCFunction):
            outputs = dict(self._returned).get(compat.node_number(node), [])
            if returned := outputs[tensor.output_nr] if tensor.output_nr < len(outputs) else None:
                known = self._known[tensor] = returned
        return known

    def _is_current(self, known: _Known, tensor: torch.Tensor, has_graph: bool) -> bool:
        """Whether the tape's account of a tensor is still true, and recent enough to run again."""
        entry, writer = known.entry, known.memory.writer
        if compat.version(tensor) != known.version and writer is known.writer:
            return False  # something unseen has overwritten it
        known.version, known.writer = compat.version(tensor), writer
        if tensor.grad_fn and not writer and not entry.has_grad_enabled:
            return False  # it came out of an autograd.Function that was not recorded
        step, calls = min(
            filter(None, (entry.origin, writer.origin if writer else None)), default=(self.step, self._calls)
        )
        is_replayable = entry.is_thorough or entry.step == self.step
        return step >= self.step - thresholds.STEPS_KEPT and (
            has_graph or (is_replayable and calls >= self._calls - thresholds.CALLS_KEPT)
        )

    def _entry(self, kind: str) -> Entry:
        return Entry(kind, next(self._numbers), self.step, self.is_thorough)

    def begin(
        self,
        kind: str,
        function: Any,
        arguments: Any,
        tensors: list[tuple[str, torch.Tensor]],
        written: Any = None,
    ) -> Recording | None:
        """`tensors` are those of the arguments, and `written` is the one that an op is about to overwrite."""
        operands, first_node = [tensor for _, tensor in tensors], compat.newest_node_number() + 1
        if kind == OP and not any(t.requires_grad for t in operands) and self._has_large_table(operands):
            self.note_taken_out(operands)
            return None
        if written is not None and not self.knows(written):
            self._follow_memory_of(written)
        entry = self._entry(kind)
        entry.source, uses = source_line(), {id(t): t for t in operands}
        as_values = takes_values(function, arguments)
        taken = {key: self.use_of(t, kind != OP or t is written, as_values) for key, t in uses.items()}
        entry.inputs = {name: taken[id(tensor)] for name, tensor in tensors}
        earlier = [each for use in taken.values() for each in use.makers]
        entry.origin = min(filter(None, (each.origin for each in earlier)), default=(self.step, self._calls))
        entry.is_of_followed = kind != CALL and any(each.is_of_followed for each in earlier)
        behind = (each.latest_forward_only for each in earlier)
        entry.forward_only = max(filter(None, behind), key=lambda call: call.number, default=None)
        weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
        device = next(itertools.chain(weights, operands), _STAND_IN).device
        generators = [each for _, each in nest.leaves_in(arguments, torch.Generator)]
        template = nest.mapped(arguments, lambda name, tensor: _STAND_IN)
        entry.op = Op(function, template, entry.source, device, compat.autocast_dtype(device))
        entry.op.grad_enabled = torch.is_grad_enabled() or self.in_checkpoint or kind == FUNCTION
        if kind == CALL and self.is_thorough and holds_objects(template):  # the call may add to a cache
            entry.op.arguments = copy_of_arguments(template)
            entry.op.copies_arguments = True
        entry.is_kernel = kind == FUNCTION or is_custom_op(function)
        self._keep_outside(entry)
        generators += [] if kind == OP else self.generators
        random = RandomState(device, generators, only_torch=kind == OP)
        left_behind = (
            LeftBehind(function) if isinstance(function, torch.nn.Module) and self.is_thorough else None
        )
        versions = [(tensor, compat.version(tensor)) for tensor in uses.values()]
        return Recording(entry, versions, random, generators, left_behind, first_node - (kind == FUNCTION))

    def _has_large_table(self, operands: list[torch.Tensor]) -> bool:
        bases = (t if compat.view_base(t) is None else compat.view_base(t) for t in operands[:1])
        return any(
            t is not None and t.numel() > thresholds.LARGEST_STATE and not self.knows(t)
            for t in (*bases, *operands)
        )

    def _follow_memory_of(self, written: torch.Tensor) -> None:
        """Start following an unknown tensor that an op is about to write to.

        For a view, as in `sums[0] += x`, follow its base.
        """
        base = compat.view_base(written)
        whole = written if base is None else base
        if whole.requires_grad or not is_strided(whole) or (base is not None and not base.is_contiguous()):
            return
        if not self.knows(whole):
            self.follow(whole).entry.is_of_followed = False
        if base is not None:
            layout = written.shape, written.stride(), written.storage_offset() - base.storage_offset()
            view = self.begin(OP, torch.as_strided, ((base, *layout), {}), [("0.0", base)], base)
            if view:
                self.finish(view, written)

    def _keep_outside(self, entry: Entry) -> None:
        functions = entry.functions() if self.is_thorough else []
        entry.outside = OutsideState(functions, self._weights.copy) if functions else None

    def add_module(self, entry: Entry, module: torch.nn.Module) -> None:
        """Keep the state and the weights of a module that the entry is about to run."""
        self._calls += 1
        entry.states.append(ModuleState(module))
        self._keep_outside(entry)
        entry.weights = {**self._weights.of(module.parameters() if self.is_thorough else ()), **entry.weights}

    def finish(self, recording: Recording, result: Any, written: Any = None, is_blank: bool = False) -> None:
        """Complete an entry after its code has run: note what it drew, overwrote and returned."""
        entry, op = recording.entry, recording.entry.op
        assert op
        if entry.outside:
            entry.outside.note_own_changes()
        after = RandomState(op.device, only_torch=True)
        if entry.kind != OP or recording.generators or not after.is_alike_in_torch(recording.random):
            op.random, op.random_after = recording.random, after
        memories = {}
        for tensor, version in recording.operands:
            is_written = tensor is written or compat.version(tensor) != version
            known = self._known.get(tensor)
            if isinstance(tensor, torch.nn.Parameter) and any(
                use.entry.original is tensor for use in entry.inputs.values()
            ):
                # It was taken as a weight, so in a program a write to it would miss the followed values.
                known = None
            if known:
                memories[compat.storage_key(tensor)] = known.memory
            if is_written and (isinstance(tensor, torch.nn.Parameter) or (known and known.entry.is_data)):
                self.note_taken_out(each for each, _ in recording.operands)  # a later call takes it as given
            if known and is_written:
                known.memory.writer, known.memory.array, entry.writes = entry, None, True
        outputs: dict[Name, torch.Tensor] = dict(nest.tensors_in(result))
        returned = set(map(id, outputs.values()))
        for place, tensor in recording.left_behind.found().items() if recording.left_behind else ():
            if id(tensor) not in returned and not self.knows(tensor):
                outputs[place] = tensor
        named: dict[int, list[Name]] = defaultdict(list)
        for name, tensor in outputs.items():
            named[id(tensor)].append(name)
        given = {id(tensor) for tensor, _ in recording.operands}
        for name, *others in named.values():
            tensor, storage = outputs[name], compat.storage_key(outputs[name])
            if isinstance(tensor, torch.nn.Parameter) or (id(tensor) in given and not self.knows(tensor)):
                continue
            memory = _Memory() if storage is None else memories.setdefault(storage, _Memory())
            memory.is_blank |= is_blank
            if id(tensor) not in given or entry.writes or (entry.kind == CALL and op.grad_enabled):
                self._know(tensor, entry, name, memory)
            if entry.kind == CALL or entry.is_forward_only:
                entry.outputs[name] = tensor.detach(), compat.version(tensor)
                op.other_places[name] = others
                if tensor.grad_fn is not None and compat.node_number(tensor.grad_fn) >= recording.first_node:
                    self._mark(tensor.grad_fn).outputs[tensor.output_nr] = Use(entry, name, True)
        entry.nodes = range(recording.first_node, compat.newest_node_number() + 1)
        self.after_first_call = self.after_first_call or entry.nodes.stop
        if entry.kind == FUNCTION:
            self.note_returned(recording.first_node, result, entry)

    def note_returned(self, node: int, result: Any, entry: Entry | None = None) -> None:
        """Keep an autograd.Function's outputs for `_recognised`. A checkpoint has no `entry` of its own."""
        outputs: list[_Known | None] = []
        for position, each in enumerate(result if isinstance(result, tuple) else (result,)):
            known = self._known.get(each) if isinstance(each, torch.Tensor) else None
            if entry and isinstance(each, torch.Tensor):
                memory = known.memory if known else _Memory()
                known = _Known(entry, str(position), memory, compat.version(each), memory.writer)
            outputs.append(known)
        self._returned.append((node, outputs))

    def _know(self, tensor: torch.Tensor, entry: Entry, name: Name, memory: _Memory) -> None:
        self._known[tensor] = _Known(entry, name, memory, compat.version(tensor), memory.writer)

    def _mark(self, node: Any) -> _Mark:
        mark = compat.metadata_of(node).setdefault(id(self), _Mark(self.step))
        self._marks.add(mark)
        return mark

    def outputs_at(self, node: Any) -> dict[int, Use]:
        """The outputs of a module's call whose `grad_fn` is this node, by their `output_nr`."""
        mark = compat.metadata_of(node).get(id(self))
        return mark.outputs if mark else {}

    def unmark(self, before: float = math.inf) -> None:
        """Release the entries that autograd nodes hold, from the steps before `before`.

        A module that stores an output forms a cycle through its graph, which the garbage collector cannot
        see.
        """
        for mark in [each for each in self._marks if each.step < before]:
            mark.outputs.clear()
            self._marks.discard(mark)


def is_custom_op(function: Any) -> bool:
    return compat.is_op(function) and not str(function).startswith(("aten.", "profiler."))
