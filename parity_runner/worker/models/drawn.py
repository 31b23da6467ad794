"""Which of a new model's tensors are *drawn*: filled at random, with nothing written in from another tensor.

Such a weight says nothing about the user's program, and may be replaced. A loaded or converted one may not.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple
from unittest.mock import patch

import torch

from ..base import compat, nest
from ..base.frames import is_called_by
from ..base.tensors import is_strided

Slot = Tuple[int, str]  # a module's id, and the name under which it holds a tensor

# What an initialiser may go on to do to a module's weight, or a cast. Each leaves every element in its place.
_SHAPING = ("mul", "div", "add", "sub", "neg", "clamp", "erfinv", "fill", "zero", "_to_copy", "clone")


class _Draw(NamedTuple):
    is_held: bool  # by a module. Until then, any arithmetic on it is part of the initialiser.
    slot: Slot | None = None  # unknown in a deep copy
    has_own_seed: bool = False


class DrawnTensors:
    """Follows random values from storage to storage while a model is built."""

    def __init__(self) -> None:
        self._draws: dict[Any, _Draw] = {}
        self._slots: dict[Any, Slot] = {}
        self._copied_into: set[int] = set()  # addresses, in a release whose ops cannot be watched

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if compat.CAN_WATCH_OPS:
                stack.enter_context(compat.on_each_new_parameter(self._registered))
                stack.enter_context(compat.on_each_new_buffer(self._registered))
                stack.enter_context(compat.handling_ops([self._on_op], leaves_compilers_alone=True))
            else:
                stack.enter_context(patch.object(torch.Tensor, "copy_", self._noting(torch.Tensor.copy_)))
            yield

    def in_model(self, model: torch.nn.Module) -> dict[int, bool | None]:
        """Whether each tensor is drawn, by its id. None where this release cannot tell."""
        found: dict[int, bool | None] = {}
        for module in model.modules():
            for name, tensor in compat.own_parameters(module) + compat.own_buffers(module):
                if is_strided(tensor):  # a tied weight need be drawn for only one of its holders
                    found[id(tensor)] = found.get(id(tensor)) or self._is_drawn(tensor, module, name)
        return found

    def _is_drawn(self, tensor: torch.Tensor, module: torch.nn.Module, name: str) -> bool | None:
        if not compat.CAN_WATCH_OPS:
            return False if tensor.data_ptr() in self._copied_into else None
        draw = self._draws.get(compat.storage_key(tensor))
        if draw is None or (draw.has_own_seed and name in module._non_persistent_buffers_set):
            return False  # the latter is a table that every build and checkpoint must agree on
        return draw.slot in (None, (id(module), name))

    def _noting(self, copy_into: Callable[..., Any]) -> Callable[..., Any]:
        def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not is_called_by(torch.nn.init):
                self._copied_into.add(tensor.data_ptr())
            return copy_into(tensor, *args, **kwargs)

        return noted

    def _registered(self, module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        storage = compat.storage_key(tensor)
        if storage is not None:
            slot = self._slots.setdefault(storage, (id(module), name))
            if storage in self._draws and not self._draws[storage].is_held:
                self._draws[storage] = self._draws[storage]._replace(is_held=True, slot=slot)

    def _on_op(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = proceed(op, args, kwargs)
        for made in () if compat.op_moves_no_data(op) else compat.op_results(result):
            storage = compat.storage_key(made)
            if storage is None:
                continue
            draw = self._draw_in(made, op, args, kwargs)
            if draw is None:
                self._draws.pop(storage, None)
            else:
                is_now_held = not draw.is_held and storage in self._slots
                self._draws[storage] = (
                    draw._replace(is_held=True, slot=self._slots[storage]) if is_now_held else draw
                )
        return result

    def _draw_in(self, made: torch.Tensor, op: Any, args: Sequence[Any], kwargs: Any) -> _Draw | None:
        family, given = compat.op_family(op), [tensor for _, tensor in nest.tensors_in((args, kwargs))]
        # Some initialisers work their values out elsewhere, and then copy them in.
        if compat.op_has_tag(op, "nondeterministic_seeded") or (
            family == "copy" and is_called_by(torch.nn.init)
        ):
            return _Draw(False, has_own_seed=kwargs.get("generator") is not None)
        if family in ("copy", "clone") and is_called_by(copy):  # as TransformerEncoder makes its layers
            draw = self._draws.get(compat.storage_key(given[-1]))
            return draw and draw._replace(slot=None)
        if family == "copy":
            return self._copied(made, given[1])
        read = [tensor for tensor in given if tensor.dim() or tensor is made or not made.dim()]
        draws = [self._draws.get(compat.storage_key(tensor)) for tensor in read]
        if draws and all(draw and not draw.is_held for draw in draws):
            return draws[0]
        is_alone = len(read) == 1 and (read[0] is made or read[0].is_contiguous())
        return draws[0] if is_alone and family in _SHAPING and made.is_floating_point() else None

    def _copied(self, made: torch.Tensor, source: torch.Tensor) -> _Draw | None:
        draw = self._draws.get(compat.storage_key(source))
        if not source.dim() and made.dim():  # as in `weight[0] = 0`
            return self._draws.get(compat.storage_key(made))
        return draw if draw and not draw.is_held else None
