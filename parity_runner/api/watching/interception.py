"""Intercepts the loop's ops, `autograd.Function`s and direct calls of `forward`, to put them on the tape."""

import contextlib
import functools
import inspect
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from ...worker.base import compat, nest
from ...worker.base.frames import describe_error
from ...worker.base.patching import wrapping
from ...worker.observe.custom_functions import is_the_users, subclasses_of
from ...worker.protocol import thresholds
from .entry import CALL, FUNCTION, OP, Entry
from .holders import functions_of, named_by
from .iterators import Taken
from .program import ByName, Op
from .tape import Recording, Tape, is_custom_op

_TAKES_VALUES_OUT = re.compile(r"item|tolist|numpy|__(array|float|int|index|bool|dlpack)__")
_IS_NO_ARITHMETIC = re.compile(
    r"backward|retain_grad|size|dim|numel|is_\w+|stride|data_ptr|untyped_storage|element_size|_has_compatible\w+"
    r"|__(deepcopy|reduce_ex|setstate|repr|format|len|hash|dir)__"
)
_WRITES = re.compile(
    r"[a-z]\w*_|_[a-z]\w*_|register_hook|__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__"
)
_VIEWS = ("T", "mT", "H", "mH", "data", "real", "imag")  # the attributes of a tensor that are its values
_PASSED_THROUGH = ("CheckpointFunction", "_DDPSink")  # torch's own, whose inner ops stand for them
_ABSENT = object()


class _Patch(NamedTuple):
    """A replacement for the `forward` of a class, which is switched on and off many times in a step."""

    kind: Any
    original: Any  # _ABSENT if the class inherits its `forward`
    replacement: Any


class Interception(TorchFunctionMode):
    """A function mode that records ops. It is off inside a module's call, which is a single entry."""

    on_forward: Callable[..., Any]  # as (module, run, args, kwargs), for a `forward` that is called directly
    on_gradients: Callable[[], None]  # called after the loop has used `autograd.grad`

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.tape, self._model = Tape(), model
        self.is_busy = False  # inside an entry or a backward pass, or in a check
        self.is_engaged = False
        self.failure: str | None = None  # an error that our own recording code raised
        self.running: Entry | None = None  # the autograd.Function that is running, except within its modules
        self._is_on = self._is_handling = False
        self._patches: list[_Patch] = []
        self._thread = threading.get_ident()

    # Switching

    def engage(self, step: int, is_thorough: bool) -> None:
        """Start recording. If `is_thorough`, record every op, and otherwise only the model's calls.

        The calls are enough to explain a NaN, and cheap enough to record at every step.
        """
        if not self.is_engaged or is_thorough:
            self.tape.generators = [
                v for _, v in named_by(functions_of(self._model)) if isinstance(v, torch.Generator)
            ]
        _apply(self._patches, False)
        self._patches, self._thread = self._new_patches() if is_thorough else [], threading.get_ident()
        _apply(self._patches, True)
        self.tape.step, self.tape.is_thorough, self.is_engaged = step, is_thorough, True
        self.tape.unmark(before=step - thresholds.STEPS_KEPT)
        self.listen(is_thorough)

    def disengage(self) -> None:
        self.listen(False)
        if self.is_engaged:
            _apply(self._patches, False)
            self._patches, self.is_engaged, self.tape.is_thorough = [], False, False
            self.tape.clear()

    def listen(self, is_on: bool) -> None:
        """Put the mode on torch's stack, or take it off.

        Inside `__torch_function__` this does nothing: torch has popped the mode, and will push it again.
        """
        if is_on != self._is_on and not self._is_handling and threading.get_ident() == self._thread:
            self._is_on = is_on
            compat.set_function_mode(self, is_on)

    @property
    def records(self) -> bool:
        return self.is_engaged and threading.get_ident() == self._thread and not compat.is_in_func_transform()

    @contextlib.contextmanager
    def paused(self, unpatches: bool = False) -> Iterator[None]:
        """Record nothing in the block. `unpatches` also takes our wrappers off each `forward`.

        That is for compiled code, which would see the wrappers, and compile again once they are gone.
        """
        was_busy, was_on, self.is_busy = self.is_busy, self._is_on, True
        if not (was_on or self._patches or self.tape.is_thorough):  # as in every step that is not chosen
            try:
                yield
            finally:
                self.is_busy = was_busy
            return
        self.listen(False)
        patches, lifted = self._patches, self._patches if unpatches else []
        self._patches = [] if unpatches else patches
        _apply(lifted, False)
        try:
            yield
        finally:
            _apply(lifted, True)
            self.is_busy, self._patches = was_busy, patches
            self.listen(was_on)

    def _new_patches(self) -> list[_Patch]:
        """Wrappers for the `forward` of each autograd.Function, and of the model's own classes.

        Patching `apply` would miss `op = MyFunction.apply`, whereas `forward` is looked up on every call.
        """
        functions = subclasses_of(torch.autograd.Function)
        patches = [
            self._patch_of(each)
            for each in functions
            if _can_run_again(each) or each.__name__ in _PASSED_THROUGH
        ]
        for kind in {type(module) for module in self._model.modules()}:
            forward = vars(kind).get("forward")
            if inspect.isfunction(forward) and not kind.__module__.startswith("torch."):
                patches.append(_Patch(kind, forward, self._wrapped(forward, kind)))
        return patches

    def _patch_of(self, kind: Any) -> _Patch:
        own = getattr(kind.forward, "before_watch", kind.forward)  # it may inherit one that is patched
        return _Patch(kind, vars(kind).get("forward", _ABSENT), staticmethod(self._wrapped(own, kind)))

    def noting_new_functions(self) -> Any:
        """A context that also patches an autograd.Function that is defined in the midst of a step."""

        def on_subclass(kind: type, **kwargs: Any) -> None:
            super(torch.autograd.Function, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
            if self._patches and is_the_users(kind):
                self._patches.append(self._patch_of(kind))
                _apply(self._patches[-1:], True)

        return patch.object(torch.autograd.Function, "__init_subclass__", classmethod(on_subclass))

    def _wrapped(self, original: Callable[..., Any], kind: type) -> Callable[..., Any]:
        """A trainer may keep the wrapper as the model's own `forward`, so it holds us weakly."""
        owner = weakref.ref(self)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            own = None if torch.compiler.is_compiling() else owner()
            if own is None:
                return original(*args, **kwargs)
            is_module = issubclass(kind, torch.nn.Module)
            run = functools.partial(own._run_unpatched, kind, original) if is_module else original
            if own.is_busy or not own.records:
                return run(*args, **kwargs)
            return (own._forward if is_module else own._function)(kind, run, args, kwargs)

        wrapper.before_watch = original  # type: ignore[attr-defined]
        return wrapper

    def _run_unpatched(self, kind: type, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A `forward` may ask whether it is its class's own. transformers checkpoints a layer only if so."""
        lifted = [each for each in self._patches if each.kind is kind]
        _apply(lifted, False)
        try:
            return forward(*args, **kwargs)
        finally:
            _apply([each for each in lifted if each in self._patches], True)

    # Recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        if self.is_busy or not self.records:
            return self._handled(func, args, kwargs or {})
        name, kwargs = getattr(func, "__name__", "").split(".")[0], kwargs or {}
        function, arguments = func, (args, kwargs)
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if (name, attribute) == ("__set__", "requires_grad"):
                name, function = "requires_grad_", torch.Tensor.requires_grad_
            elif name == "__get__" and attribute in _VIEWS:
                function, arguments = getattr, ((args[0], attribute), {})
            else:
                if attribute == "data" and args[0].data_ptr() != args[1].data_ptr():
                    self.tape.replace_memory(args[0], args[1])
                return func(*args, **kwargs)
        if _IS_NO_ARITHMETIC.fullmatch(name):
            return self._handled(func, args, kwargs)
        tensors = nest.tensors_in(arguments)
        operands = [tensor for _, tensor in tensors]
        if not (self.tape.takes_part(operands) or is_custom_op(func)):
            return self._handled(func, args, kwargs)
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if is_collective or _TAKES_VALUES_OUT.fullmatch(name):
            self.tape.note_taken_out(operands)
            self.tape.forget(operands if is_collective else ())
            if name in ("numpy", "__array__"):
                self._guarded(self.tape.note_array, operands[0])
            return self._handled(func, args, kwargs)
        written = kwargs.get("out")
        if not isinstance(written, torch.Tensor):
            written = operands[0] if operands and (_WRITES.fullmatch(name) or kwargs.get("inplace")) else None
        function = function if function is torch.autograd.grad else ByName.of(function)
        self._is_handling = self.is_busy = True
        try:
            recording = self._guarded(self.tape.begin, OP, function, arguments, tensors, written)
            result = func(*args, **kwargs)
            if recording:
                self._guarded(self.tape.finish, recording, result, written, "empty" in name)
        finally:
            self._is_handling = self.is_busy = False
        if function is torch.autograd.grad and not kwargs.get("create_graph"):
            self._handled(self.on_gradients, (), {})
        return result

    def _handled(self, func: Any, args: Any, kwargs: Any) -> Any:
        was_handling, self._is_handling = self._is_handling, True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_handling = was_handling

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run our own recording code. An error in it is noted in `failure`, and training goes on."""
        try:
            return action(*args)
        except Exception as error:
            self.failure = describe_error(error)
            return None

    def call(
        self, module: torch.nn.Module, run: Callable[[], Any], function: Any, arguments: Any
    ) -> tuple[Any, Entry | None]:
        """Record `run()`, which is `function` of the `arguments`, and runs the module."""

        def begin() -> Recording | None:
            recording = self.tape.begin(CALL, function, arguments, nest.tensors_in(arguments))
            if recording:
                self.tape.add_module(recording.entry, module)
            return recording

        with self.paused(
            unpatches=bool(self._patches) and any(map(compat.may_be_compiled, module.modules()))
        ):
            recording = self._guarded(begin)
            with self._noting_iterators(recording):
                result = run()
            if recording:
                self._guarded(self.tape.finish, recording, result)
        return result, recording and recording.entry

    def _noting_iterators(self, recording: Recording | None) -> contextlib.ExitStack:
        """A context that keeps what the entry's code takes from iterators. A compiler would see the tees."""
        stack, entry = contextlib.ExitStack(), recording and recording.entry

        def begin(entry: Entry, op: Op) -> None:
            if not any(compat.compiled_entries(layer) for state in entry.states for layer in state.snapshots):
                entry.taken = Taken(entry.variables(), op.device)
                stack.enter_context(entry.taken.noting())

        if entry and entry.is_thorough:
            self._guarded(begin, entry, entry.op)
        return stack

    @contextlib.contextmanager
    def inner_call(self, module: torch.nn.Module) -> Iterator[None]:
        """Add a module to the running autograd.Function's entry, as for a hand-written checkpoint."""
        running, self.running = self.running, None
        if running:
            self._guarded(self.tape.add_module, running, module)
        try:
            yield
        finally:
            self.running = running

    def _forward(self, kind: type, original: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(original, *args, **kwargs)
        module: Any = args[0]
        is_plain = "forward" not in vars(module) and not compat.has_call_hooks(module)
        is_as_its_call = is_plain and type(module) is kind
        return self.on_forward(module, run, args[1:], kwargs) if is_as_its_call else run()

    def _function(self, kind: Any, original: Any, args: Any, kwargs: Any) -> Any:
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        was_in_node = self.tape.in_node
        self.tape.in_node |= not has_context or bool(args[0].next_functions)  # none under `no_grad`
        try:
            return self._recorded_function(kind, original, args, kwargs, has_context)
        finally:
            self.tape.in_node = was_in_node

    def _heeding_no_grad(self) -> contextlib.AbstractContextManager[None]:
        """In a reentrant checkpoint gradients are off already. Any `no_grad` within its own is the user's."""
        tape, depth, in_node = self.tape, 0, self.tape.in_node

        def counted(step: int, run: Callable[..., Any], *args: Any) -> None:
            nonlocal depth
            run(*args)
            if threading.get_ident() == self._thread:
                depth += step
                tape.in_checkpoint, tape.in_node = depth <= 1, depth <= 1 and in_node

        steps = {"__enter__": 1, "__exit__": -1}
        return wrapping(
            torch.no_grad, {name: functools.partial(counted, step) for name, step in steps.items()}
        )

    def _recorded_function(self, kind: Any, original: Any, args: Any, kwargs: Any, has_context: bool) -> Any:
        if not _can_run_again(kind):
            node, was_inside = compat.newest_node_number(), self.tape.in_checkpoint
            self.tape.in_checkpoint = True
            try:
                with self._heeding_no_grad():
                    result = original(*args, **kwargs)
            finally:
                self.tape.in_checkpoint = was_inside
            with self.paused():
                self._guarded(self.tape.note_returned, node, result)
            return result
        arguments = (args[has_context:], kwargs)
        with self.paused():
            recording = self._guarded(
                self.tape.begin, FUNCTION, kind.apply, arguments, nest.tensors_in(arguments)
            )
            self.running = recording and recording.entry
            try:
                with self._noting_iterators(recording):
                    result = original(*args, **kwargs)
            finally:
                self.running = None
            if recording:
                self._guarded(self.tape.finish, recording, result)
        return result


def _can_run_again(function: type) -> bool:
    """Whether a check may call this autograd.Function. Most of torch's serve compilers or collectives."""
    return is_the_users(function) or function.__module__.startswith(("torch.distributions.", "torchvision."))


def _apply(patches: list[_Patch], are_on: bool) -> None:
    for kind, original, replacement in patches:
        if vars(kind).get("forward", _ABSENT) is not (original if are_on else replacement):
            continue  # the user has patched it since
        if are_on or original is not _ABSENT:
            kind.forward = replacement if are_on else original
        else:
            del kind.forward
