"""Keeping a side on the CPU, though its code names the candidate's device, as `x.cuda()` does."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import torch

from ..base import compat, nest
from ..base.patching import wrapping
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
        """`y.cuda()` is y itself if y is there already, so here it copies only where the candidate's may.

        `y.cpu()` is left alone. If its copying on a GPU changes a result, the program depends on its device.
        """

        def moved(plain_to: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if not (tensor.is_cpu and _is_elsewhere(kwargs.get("device", args[0] if args else None))):
                return plain_to(tensor, *args, **kwargs)
            rest = args if kwargs.pop("device", None) is not None else args[1:]
            result = plain_to(tensor, "cpu", *rest, **kwargs)
            return result.clone() if result is tensor and self._candidate_moved() else result

        def cuda(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return tensor.to("cuda", memory_format=kwargs.get("memory_format", torch.preserve_format))

        def as_tensor(original: Any, data: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
            is_move = isinstance(data, torch.Tensor) and _is_elsewhere(device)
            return data.to(device, dtype) if is_move else original(data, dtype=dtype, device=device)

        with wrapping(torch.Tensor, {"to": moved, "cuda": cuda}), wrapping(torch, {"as_tensor": as_tensor}):
            yield


def _is_elsewhere(place: Any) -> bool:
    if isinstance(place, (str, torch.device)):
        return torch.device(place).type not in ("cpu", "meta")
    return type(place) is int  # a GPU's index
