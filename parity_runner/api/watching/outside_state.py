"""State outside a module that its code and hooks can change, such as a global list or generator.

A copy of the module shares that state with the loop, so a check must put it back.
"""

import contextlib
import copy
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...worker.base.tensors import dense, is_strided, overwrite
from ...worker.protocol import thresholds
from ...worker.step.snapshot import refill, rewinder_of
from .holders import holders_among


class OutsideState:
    """A snapshot of the containers, tensors and generators among variables from `holders.named_by`."""

    def __init__(
        self, variables: Iterable[tuple[str, Any]], copy_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        variables = list(variables)
        self._holders = [(each, copy.copy(each)) for _, each in holders_among(variables)]
        inner = [
            item for _, each in self._holders for item in (each.values() if isinstance(each, dict) else each)
        ]
        values = {id(each): each for each in [*(value for _, value in variables), *inner]}.values()
        self._rewinders = list(filter(None, map(rewinder_of, values)))
        self._tensors = [(each, copy_of(each)) for each in values if _is_state(each)]

    def rewind(self) -> None:
        """Reset the tensors and generators, so that each pass of a copy finds what the loop's call found."""
        for rewind in self._rewinders:
            rewind()
        for tensor, values in self._tensors:
            if dense(tensor).shape == values.shape and not torch.equal(dense(tensor), values):
                overwrite(tensor, values)
        for holder, contents in self._holders:
            for name in [*holder] if isinstance(holder, dict) else ():
                if _is_state(holder[name]) and name not in contents:
                    del holder[name]
                elif _is_state(holder[name]):
                    holder[name] = contents[name]

    def restore(self) -> None:
        """As `rewind`, and also put back the contents of the containers."""
        for holder, contents in self._holders:
            refill(holder, contents)
        self.rewind()


@contextlib.contextmanager
def variables_kept(functions: Iterable[Any]) -> Iterator[None]:
    """On leaving, restore the variables that the functions may rebind with `nonlocal` or `global`."""
    with contextlib.ExitStack() as undo:
        for function in {each for each in functions if isinstance(each, types.FunctionType)}:
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # the name is not yet bound
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            scope, names = function.__globals__, function.__code__.co_names
            undo.callback(scope.update, {name: scope[name] for name in names if name in scope})
        yield


def _is_state(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and is_strided(value) and not value.requires_grad
    return is_plain and value.numel() <= thresholds.LARGEST_STATE
