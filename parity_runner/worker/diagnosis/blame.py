"""Which op of a faulty call is at fault: each is run again in float64, on the inputs that it really got."""

from __future__ import annotations

import inspect
import math
from dataclasses import replace
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch

from ..algebra.decomposition import DECOMPOSITIONS, Decomposition
from ..arithmetic.jitter import scattered
from ..base import compat, nest
from ..base.frames import first_line_of, source_line
from ..base.parts import Parts, part_of
from ..base.statistics import measure
from ..base.tensors import copy_on, digest, dtype_name, is_readable, is_real, is_strided, on_cpu
from ..observe import draws
from ..observe.calls import Call
from ..observe.custom_functions import around_custom_functions
from ..observe.gradients import Share, Site
from ..observe.observer import Listener, Observer
from ..passes.single_call import SingleCall
from ..protocol import thresholds
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.keys import Key, Phase
from ..protocol.measurements import Place
from ..protocol.messages import Blame, BlameOp, Check, OpAtFault, OpScript
from .cpu_forms import run_on_cpu
from .reproducer_data import NotWritable, ReproducerData


def describe_arguments(args: Any) -> str:
    return ", ".join(
        f"{dtype_name(t)}{list(t.shape)}" + (f" stride {t.stride()}" if is_strided(t) else "")
        for _, t in nest.tensors_in(list(args))
    )


class _WrongOp(NamedTuple):
    at_fault: OpAtFault
    overload: str
    given: Any  # its args and kwargs
    expected: torch.Tensor
    position: int | None  # of the wrong one among several results
    is_argument: bool  # the position is that of an argument, which it overwrote
    check: Check
    excess: float  # of its error over its noise


def _values_of(tensor: torch.Tensor) -> tuple[int, str]:
    """A key for a result by its values, since a lazy device may hand it on as a new object."""
    return tensor.numel(), digest(tensor)


class _OpChecker(Listener):
    """An op handler that finds ops whose error exceeds their noise, and a listener for their results' use."""

    def __init__(self, scope: SingleCall, request: BlameOp) -> None:
        self._call, self._phase, self._unit = scope.call_id, request.phase, request.unit
        self._in_parts = request.in_parts
        self._observer: Observer | None = None
        self._lines: dict[int, str | None] = {}
        self._generator = np.random.RandomState(0)
        if_wide = max(thresholds.WIDE_BLAME, math.sqrt(request.terms))
        self._least_excess = if_wide if request.unit < 1e-5 else thresholds.NARROW_BLAME
        self._unused: dict[tuple[int, str], _WrongOp] = {}  # so far, by the values of the wrong result
        self.worst: _WrongOp | None = None
        self.computing: list[OpAtFault] = []
        self.unchecked: dict[str, OpAtFault] = {}  # by name: the ops that have no float64 form
        self.custom: list[OpAtFault] = []

    def within(self, observer: Observer) -> _OpChecker:
        self._observer = observer
        return self

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        self._note_use(tensor)

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> None:
        self._note_use([total, *(part for share in shares.values() for part in share.parts)])

    def _note_use(self, values: Any) -> None:
        """An op is blamed only for a result that something reads."""
        for _, tensor in nest.tensors_in(values):
            if is_readable(tensor) and any(size == tensor.numel() for size, _ in self._unused):
                with compat.unobserved():
                    self._keep(self._unused.pop(_values_of(tensor), None))

    def _keep(self, wrong: _WrongOp | None) -> None:
        if wrong and (self.worst is None or wrong.excess > self.worst.excess):
            self.worst = wrong

    def _is_checked(self, phase: Phase) -> bool:
        current = self._observer.current if self._observer else None
        return current is not None and current.id == self._call and phase == self._phase

    def around_custom(self, cls: type, phase: Phase, run: Callable[[], Any], args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._note_use(tensors)
        if self._is_checked(phase):
            source = first_line_of(inspect.unwrap(getattr(cls, phase)).__code__)
            self.custom.append(OpAtFault(f"{cls.__name__}.{phase}", describe_arguments(tensors), source))
        return run()

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        phase: Phase = "backward" if self._observer and self._observer.in_backward else "forward"
        if phase == "forward":
            self._lines[compat.newest_node_number()] = source = source_line()
        else:
            source = self._lines.get(compat.running_node_number() or 0)
        self._note_use((list(args), kwargs))
        is_random = draws.may_draw(op) and not draws.is_fused(op)
        if not self._is_checked(phase) or compat.op_moves_no_data(op) or is_random:
            return proceed(op, args, kwargs)
        found = OpAtFault(compat.op_name(op), describe_arguments(args), source)
        self.computing.append(found)
        given = nest.mapped((list(args), kwargs), lambda name, tensor: _copy_on_cpu(tensor))
        result = proceed(op, args, kwargs)
        try:
            self._check(op, given, args, result, found)
        except Exception:
            self.unchecked.setdefault(compat.op_name(op), found)
        return result

    def _check(self, op: Any, given: Any, args: Sequence[Any], result: Any, found: OpAtFault) -> None:
        exact, left = self._in_float64(op, given, 0.0)
        jittered, jittered_left = self._in_float64(op, given, thresholds.GENTLE_JITTER)
        results = compat.op_results(result)
        if compat.op_family(op) in DECOMPOSITIONS:  # another right choice is no fault
            decomposition = Decomposition.of_op(lambda *call: exact, op, *given)
            decomposition.run()
            decomposition.move_to_nearest([on_cpu(each) for each in results])
            jittered = exact
        for index, actual in enumerate(results[: len(exact)]):
            measured = self._measured(actual, exact[index], jittered[index])
            if measured:
                position = index if isinstance(result, (tuple, list)) else None
                wrong = _WrongOp(found, str(op), given, exact[index], position, False, *measured)
                if any(actual is arg for arg in args):  # in place, where an alias may read it
                    self._keep(wrong)
                else:
                    self._unused.setdefault(_values_of(actual), wrong)
        # Batch norm overwrites its running statistics, and does not return them.
        for index, (arg, before) in enumerate(zip(args, given[0])):
            is_returned = any(arg is each for each in results)
            is_written = is_real(arg) and not is_returned and not torch.equal(left[index], before.double())
            measured = self._measured(arg, left[index], jittered_left[index]) if is_written else None
            if measured:
                self._keep(_WrongOp(found, str(op), given, left[index], index, True, *measured))

    def _measured(self, actual: Any, expected: Any, jittered: Any) -> tuple[Check, float] | None:
        """None if the tensor is right. Else the limits for its reproducer, and its error over its noise."""
        if not isinstance(actual, torch.Tensor) or dtype_name(actual) not in FORMATS:
            return None
        dtype, actual = dtype_name(actual), on_cpu(actual)
        part = _worst_part(actual, expected, jittered) if self._in_parts else None
        if part:
            actual, expected, jittered = (part_of(each, part) for each in (actual, expected, jittered))
        error = measure(actual, expected, dtype)
        noise = measure(jittered, expected, dtype, scales=error.scales)
        unit = max(self._unit, FORMATS[dtype].unit)
        inner = min(self._unit, FORMATS["float32"].unit) / thresholds.GENTLE_JITTER
        limits = {name: unit + inner * max(size, noise.rms) for name, size in noise.errors.items()}
        excess = math.inf if error.non_finite else max(error.errors[n] / limits[n] for n in STATISTICS)
        allowed = {name: max(2 * limits[name], size / 4) for name, size in error.errors.items()}
        return (Check(allowed, error.scales, part), excess) if excess > self._least_excess else None

    def _in_float64(self, op: Any, given: Any, jitter: float) -> tuple[list[Any], list[Any]]:
        """The op's results in float64, and its arguments as it leaves them."""

        def widened(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.clone()
            values = tensor.new_empty(tensor.shape, dtype=torch.float64).copy_(tensor)
            return scattered(values, jitter, self._generator) if jitter else values

        args, kwargs = nest.mapped(given, widened)
        args = [_widened_option(arg) for arg in args]
        return run_on_cpu(op, args, {name: _widened_option(value) for name, value in kwargs.items()}), args


def _worst_part(actual: torch.Tensor, expected: torch.Tensor, jittered: torch.Tensor) -> Place | None:
    """The part whose error is largest beside its noise."""
    parts = Parts(expected.shape)
    if not parts:
        return None
    errors, noise = (parts.rms((each.double() - expected).nan_to_num(0, 0, 0)) for each in (actual, jittered))
    return parts.place(int((errors / (noise + 1e-300)).argmax()))


def _widened_option(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _copy_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return copy_on(torch.device("cpu"), tensor) if is_strided(tensor) else tensor


def blame_op(scope: SingleCall, request: BlameOp) -> Blame:
    """The op at fault, its arguments and its source line, as far as they can be told."""
    checker = _OpChecker(scope, request)
    with around_custom_functions(checker.around_custom):
        scope.run(checker, request.phase == "backward", checker.within)
    if checker.worst:
        script = _script(checker.worst, request.data_path) if request.data_path else None
        return Blame(checker.worst.at_fault, script, is_measured=True)
    if checker.custom:
        names = dict.fromkeys(str(found.op) for found in checker.custom)
        return Blame(replace(checker.custom[0], op=" or ".join(names)))
    # In a layer of torch's own, only an op can be wrong. So if one alone went unchecked, it is that one.
    suspects = list(checker.unchecked.values()) or checker.computing
    is_torchs = type(scope.call.module).__module__.startswith("torch.nn.")
    return Blame(suspects[0] if is_torchs and len(suspects) == 1 else OpAtFault())


def _script(wrong: _WrongOp, data_path: str) -> OpScript | None:
    data = ReproducerData()
    if wrong.is_argument and wrong.given[1]:
        return None
    try:
        arguments = data.call(*wrong.given)
    except NotWritable:
        return None
    data.add("expected", wrong.expected)
    data.save(data_path)
    return OpScript(wrong.overload, arguments, wrong.position, wrong.check, wrong.is_argument)
