"""Keeping a side on the CPU, though its code names the candidate's device, as `x.cuda()` does."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence
from unittest.mock import patch

import torch

from ..base import compat, nest
from ..base.frames import is_called_by_us
from .point import Arithmetic


class OnHost(Arithmetic):
    changes_results = False

    def __init__(self, candidate_moved: Callable[[], bool]) -> None:
        """`candidate_moved` says whether, on the candidate, the running call moved a tensor's device."""
        super().__init__()
        self._candidate_moved = candidate_moved

    def covers(self, op: Any) -> bool:
        return True

    def operands(self, op: Any, args: Sequence[Any]) -> Sequence[Any]:
        def moved(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.is_cpu or tensor.is_meta else tensor.cpu()

        if compat.op_moves_no_data(op):
            return args
        # A write to a copy would be lost, so those operands stay.
        return [arg if i in compat.op_writes(op) else nest.mapped(arg, moved) for i, arg in enumerate(args)]

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**kwargs, "device": torch.device("cpu")} if _is_elsewhere(kwargs.get("device")) else kwargs

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Patch `to`, `cuda` and `cpu`. They copy only where the candidate's did, so that aliases match."""
        plain_to = torch.Tensor.to

        def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            place = kwargs.get("device", args[0] if args else None)
            is_named = isinstance(place, (str, int, torch.device)) and (
                place == "cpu" or _is_elsewhere(place)
            )
            if not (is_named and tensor.is_cpu):
                return plain_to(tensor, *args, **kwargs)
            rest = args if kwargs.pop("device", None) is not None else args[1:]
            result = plain_to(tensor, "cpu", *rest, **kwargs)
            return result.clone() if result is tensor and self._candidate_moved() else result

        def cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
            return to(tensor, "cpu", **kwargs)

        def cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
            return (plain_to if is_called_by_us() else to)(tensor, "cpu", **kwargs)

        with patch.multiple(torch.Tensor, to=to, cuda=cuda, cpu=cpu):
            yield


def _is_elsewhere(place: Any) -> bool:
    return place is not None and (isinstance(place, int) or torch.device(place).type not in ("cpu", "meta"))
