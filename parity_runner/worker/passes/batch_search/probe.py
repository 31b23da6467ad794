"""Running the forward pass on one way of splitting the batch, and leaving no mark on the model."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from ...base import compat, nest
from ...base.micro_batches import laid_out_like, shape_of, shares_of, sizes_of
from ...base.tensors import is_real, is_strided, on_cpu
from ...observe.draws import may_draw, only_draws
from ...protocol import thresholds
from ...protocol.batch_layout import ALONG, SHARED
from ...protocol.errors import SetupError
from ...protocol.keys import LOSS, ROOT, is_inside
from ...step.randomness import portable_draws, switch_dropout_off
from ...step.step import Stepper, attached
from .joins import CannotJoin, Joined, joins_of

_EVERY_DRAW = 0.75  # it lies in the range of each usual distribution


@dataclass
class Reading:
    """One way of splitting the inputs, and what came of it."""

    lead: str
    inputs: dict[str, int]
    outputs: dict[str, Joined] = field(default_factory=dict)
    problem: str | None = None  # completes "Split so, ..."
    mixing_layers: int = 0  # whose inputs or outputs, taken together, are not the whole batch's
    carries_state: bool = False  # a layer is called once for each index, and depends on the earlier ones

    @property
    def wrong(self) -> set[str]:
        return {name for name, each in self.outputs.items() if not each.agrees}

    @property
    def agrees(self) -> bool:
        return not (self.problem or self.wrong)

    @property
    def per_sample(self) -> dict[str, int]:
        """The outputs that have the batch as a dimension, and which."""
        return {name: each.join.dim for name, each in self.outputs.items() if each.join.how == ALONG}

    @property
    def affected(self) -> set[str]:
        return {name for name, each in self.outputs.items() if each.join.how != SHARED}

    def covers(self, other: Reading) -> bool:
        """Whether this split reaches every output that the other does, which may be a whole list."""
        shared = self.outputs.keys() - self.affected
        return not any(is_inside(f"{name}.", own) for name in shared for own in other.affected)


@dataclass
class _Layers:
    """Sums over all that each layer took and gave, which do not depend on where its batch lies."""

    calls: Counter[str] = field(default_factory=Counter)
    sums: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._add(f"into {name}", inputs)
        self._add(name, output)

    def _add(self, name: str, values: Any) -> None:
        tensor = next((t for _, t in nest.tensors_in(values) if is_real(t) and t.dim()), None)
        if tensor is not None:
            with compat.unobserved():
                values = on_cpu(tensor).double().atan()  # a normalisation keeps plain sums as they are
                sums = np.array([float(values.abs().sum()), float(values.clamp(min=0).pow(2).sum())])
            self.calls[name] += 1
            self.sums[name] = self.sums.get(name, 0) + sums


class Probe:
    def __init__(self, stepper: Stepper, count: int) -> None:
        """Raises what the model raises on the whole batch."""
        self._stepper, self._placed, self._count = stepper, stepper.placed, count
        self.items = dict(nest.items_in(nest.packed(*self._placed.batch[:2])))
        unit = self._placed.unit
        self._closeness = max(thresholds.SPLIT, thresholds.SPLIT_UNITS * unit)
        self._layers = _Layers()
        self._whole = self._run(self._layers, {}, [1], 0)

    def read(self, lead: str, inputs: dict[str, int]) -> Reading:
        samples = shape_of(self.items[lead])[inputs[lead]]
        sizes, layers = sizes_of(samples, min(samples, self._count)), _Layers()
        try:
            parts = [self._run(layers, inputs, sizes, index) for index in range(len(sizes))]
        except SetupError:
            raise
        except Exception as error:
            return Reading(lead, inputs, problem=f"the model raises {first_line(error)}")
        try:
            reading = Reading(lead, inputs, joins_of(self._whole, parts, sizes, self._closeness))
        except CannotJoin as error:
            return Reading(lead, inputs, problem=str(error))
        if not reading.affected:
            reading.problem = "every part gives the whole batch's outputs, so that is not the batch"
        mixing = [name for name in self._layers.sums if not self._is_alike(name, layers, len(sizes))]
        reading.mixing_layers = len(mixing)
        reading.carries_state = any(samples <= layers.calls[n] == self._layers.calls[n] for n in mixing)
        return reading

    def _is_alike(self, name: str, parts: _Layers, count: int) -> bool:
        """A layer that never sees the batch gives its whole output in each part."""
        whole, found = self._layers.sums[name], parts.sums.get(name, 0)
        return any(np.allclose(found, whole * times, self._closeness, 0, True) for times in (1, count))

    def _run(self, layers: _Layers, dims: Mapping[str, int], sizes: Sequence[int], index: int) -> Any:
        placed = self._placed

        def as_given(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return attached(tensor)[0] if name in placed.own_input_gradients else tensor

        arguments = nest.mapped(nest.packed(*placed.fresh_batch()[:2]), as_given)
        items = dict(nest.items_in(arguments))
        shares = {
            n: laid_out_like(items[n], each) for n, each in shares_of(items, dims, sizes, index).items()
        }
        args, kwargs = nest.unpacked(nest.replaced(arguments, shares))
        self._stepper.journal.write(call=[ROOT, 0], phase="forward")
        with self._leaving_no_mark(), self._summing(layers):
            with self._without_randomness(), compat.autocast(placed.device, placed.setup.autocast):
                output = placed.model(*args, **kwargs)
            # It may be the model's own state, which is about to be put back.
            return nest.mapped(output, lambda name, t: t.detach().clone() if is_strided(t) else t)

    @contextlib.contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        placed = self._placed
        placed.reset(placed.model)
        try:
            yield
        finally:
            if placed.is_first_pass:
                placed.restore_after_each_pass(placed.changed_parameters())
            placed.reset(placed.model)

    @contextlib.contextmanager
    def _summing(self, layers: _Layers) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, module in self._placed.modules.items():
                if name not in (ROOT, LOSS) and not isinstance(module, torch.jit.ScriptModule):
                    undo.callback(module.register_forward_hook(functools.partial(layers.add, name)).remove)
            yield

    @contextlib.contextmanager
    def _without_randomness(self) -> Iterator[None]:
        """Parts draw other numbers than the whole batch does, and then no split would agree."""
        placed = self._placed
        switch_dropout_off(placed.model, only_fused=False)  # until the next reset
        conditions = self._stepper.conditions(placed.model, None, [_constant_draws])
        no_dropout = portable_draws(placed.seed, samplers_too=False, rates_are_off=True)
        with conditions, no_dropout, compat.compiling(False), torch.set_grad_enabled(placed.job.backward):
            yield


def _constant_draws(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    result = proceed(op, args, kwargs)
    if may_draw(op) and only_draws(op) and is_real(result):
        result.fill_(_EVERY_DRAW)
    return result


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".rstrip(".")
