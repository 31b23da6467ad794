"""Which op of a faulty call is at fault: each is run again in float64, on the inputs that it really got."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch

from ..base import compat, nest
from ..base.frames import source_line
from ..base.statistics import measure
from ..base.tensors import dtype_name, is_strided, laid_out, on_cpu, random_like
from ..observe import draws
from ..observe.custom_functions import around_custom_functions
from ..observe.observer import Listener, Observer
from ..passes.single_call import SingleCall
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.messages import Blame, BlameOp, Check, OpAtFault, OpScript
from .reproducer_data import NotWritable, ReproducerData
from .twins import run_on_cpu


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
    check: Check


class _OpChecker:
    """An op handler that keeps the op whose error is furthest beyond its noise."""

    def __init__(self, scope: SingleCall, phase: str, unit: float, terms: int) -> None:
        self._call, self._phase, self._unit = scope.call_id, phase, unit
        self._observer: Observer | None = None
        self._lines: dict[int, str | None] = {}
        self._generator = np.random.RandomState(0)
        self._excess = max(32.0, math.sqrt(terms)) if unit < 1e-5 else 2.0
        self.worst: _WrongOp | None = None
        self.computing: list[OpAtFault] = []
        self.unchecked: dict[str, OpAtFault] = {}  # by name: the ops that have no float64 twin
        self.custom: list[OpAtFault] = []

    def within(self, observer: Observer) -> _OpChecker:
        self._observer = observer
        return self

    def _is_checked(self, phase: str) -> bool:
        current = self._observer.current if self._observer else None
        return current is not None and current.id == self._call and phase == self._phase

    def around_custom(self, cls: type, phase: str, run: Callable[[], Any], args: Any) -> Any:
        if self._is_checked(phase):
            code = getattr(cls, phase).__wrapped__.__code__
            source = f"{code.co_filename}:{code.co_firstlineno}"
            arguments = describe_arguments([arg for arg in args if isinstance(arg, torch.Tensor)])
            self.custom.append(OpAtFault(f"{cls.__name__}.{phase}", arguments, source))
        return run()

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        phase = "backward" if self._observer and self._observer.in_backward else "forward"
        if phase == "forward":
            self._lines[compat.newest_node_number()] = source = source_line()
        else:
            source = self._lines.get(compat.running_node_number() or 0)
        is_random = draws.may_draw(op) and not draws.is_fused(op)
        if not self._is_checked(phase) or compat.op_moves_no_data(op) or is_random:
            return proceed(op, args, kwargs)
        found = OpAtFault(compat.op_name(op), describe_arguments(args), source)
        self.computing.append(found)
        given = nest.mapped((list(args), kwargs), lambda name, tensor: _copy_on_cpu(tensor))
        result = proceed(op, args, kwargs)
        try:
            self._check(op, given, result, found)
        except Exception:
            self.unchecked.setdefault(compat.op_name(op), found)
        return result

    def _check(self, op: Any, given: Any, result: Any, found: OpAtFault) -> None:
        exact, jittered = self._twin(op, given, 0.0), self._twin(op, given, 2.0**-32)
        for index, actual in enumerate(compat.op_results(result)[: len(exact)]):
            if not isinstance(actual, torch.Tensor) or dtype_name(actual) not in FORMATS:
                continue
            dtype, expected = dtype_name(actual), exact[index]
            error = measure(on_cpu(actual), expected, dtype)
            noise = measure(jittered[index], expected, dtype, scales=error.scales)
            unit = max(self._unit, FORMATS[dtype].unit)
            inner = min(self._unit, 2.0**-24) / 2.0**-32
            limits = {name: unit + inner * max(size, noise.rms) for name, size in noise.errors.items()}
            excess = math.inf if error.non_finite else max(error.errors[n] / limits[n] for n in STATISTICS)
            if excess > self._excess:
                allowed = {name: max(2 * limits[name], size / 4) for name, size in error.errors.items()}
                position = index if isinstance(result, (tuple, list)) else None
                self._excess = excess
                self.worst = _WrongOp(found, str(op), given, expected, position, Check(allowed, error.scales))

    def _twin(self, op: Any, given: Any, jitter: float) -> list[Any]:
        def widened(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor.clone()
            return tensor.double().contiguous() * (1 + jitter * random_like(tensor, self._generator).double())

        args, kwargs = nest.mapped(given, widened)
        args = [_widened_option(arg) for arg in args]
        return run_on_cpu(op, args, {name: _widened_option(value) for name, value in kwargs.items()})


def _widened_option(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _copy_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if not is_strided(tensor):
        return tensor
    return laid_out(on_cpu(tensor), tensor.stride(), tensor.dtype, torch.device("cpu"))


def blame_op(scope: SingleCall, request: BlameOp) -> Blame:
    """The op at fault, its arguments and its source line, as far as they can be told."""
    checker = _OpChecker(scope, request.phase, request.unit, request.terms)
    with around_custom_functions(checker.around_custom):
        scope.run(Listener(), request.phase == "backward", checker.within)
    if checker.worst:
        script = _script(checker.worst, request.data_path) if request.data_path else None
        return Blame(checker.worst.at_fault, script)
    if checker.custom:
        names = dict.fromkeys(str(found.op) for found in checker.custom)
        return Blame(replace(checker.custom[0], op=" or ".join(names)))
    # In a layer of torch's own, only an op can be wrong. So if one alone went unchecked, it is that one.
    suspects = list(checker.unchecked.values()) or checker.computing
    is_torchs = type(scope.call.module).__module__.startswith("torch.nn.")
    return Blame(suspects[0] if is_torchs and len(suspects) == 1 else OpAtFault())


def _script(wrong: _WrongOp, data_path: str) -> OpScript | None:
    data = ReproducerData()
    try:
        arguments = data.call(*wrong.given)
    except NotWritable:
        return None
    data.add("expected", wrong.expected)
    data.save(data_path)
    return OpScript(wrong.overload, arguments, wrong.position, wrong.check)
