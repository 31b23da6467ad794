"""Ops that run on the CPU in a device's place: those that we send there, and those that the backend does."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Sequence

import torch

from ..base import compat, nest
from ..base.frames import describe_error
from ..base.tensors import is_real, is_strided
from ..observe.observer import Observer
from ..protocol.codec import decoded
from ..protocol.error_hints import LACKS_DTYPE
from ..protocol.records import Failure
from .rnn_cells import CELLS

_COPIES = ("_to_copy", "copy", "_copy_from", "_local_scalar_dense")


class CpuStandIn:
    """An op handler that runs on the CPU each op that raises, so that a step can show what else is wrong."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._device = observer, observer.device

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return proceed(op, args, kwargs)
        except Exception as error:
            is_elsewhere = self._device.place.type != "cpu" and not self._device.is_broken
            # A copy cannot stand in for a view.
            if op.is_view or not (is_elsewhere or LACKS_DTYPE.search(str(error))):
                raise
            try:
                result = self._on_cpu(op, args, kwargs)
            except Exception:
                raise error from None
            found = {"cause": "raised", "error": describe_error(error), "op": compat.op_name(op)}
            self._observer.listener.op_failed(decoded(Failure, {**self._observer.journal.position, **found}))
            return result

    def _on_cpu(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return self._run(op, args, kwargs, None)
        except RuntimeError as error:
            narrow = [t.dtype for _, t in nest.tensors_in(list(args)) if _is_narrow(t)]
            if not (narrow and LACKS_DTYPE.search(str(error))):
                raise
            return self._run(op, args, kwargs, narrow[0])

    def _run(self, op: Any, args: Sequence[Any], kwargs: Any, narrow: torch.dtype | None) -> Any:
        """Run the op on CPU copies. Tensors of the dtype `narrow` go through float32."""
        moved: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []  # original, copy, its first values

        def there(name: str, value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            copy = value.detach().cpu().clone()
            copy = copy.float() if copy.dtype == narrow else copy
            moved.append((value, copy, copy.clone()))
            return copy

        def back(name: str, result: torch.Tensor) -> torch.Tensor:
            for original, copy, _ in moved:
                if result is copy:
                    return original
            result = result.to(narrow) if narrow and result.dtype == torch.float32 else result
            return result.to(self._device.place)

        cpu_args, cpu_kwargs = nest.mapped((list(args), kwargs), there, (torch.Tensor, torch.device))
        results = CELLS.get(compat.op_name(op), op)(*cpu_args, **cpu_kwargs)
        # By value, since batch norm's schema does not say that it writes its running statistics.
        for original, copy, before in moved:
            if is_strided(copy) and not torch.equal(copy, before):
                original.copy_(copy.to(original.dtype))
        return nest.mapped(results, back)


def _is_narrow(tensor: torch.Tensor) -> bool:
    return is_real(tensor) and tensor.element_size() == 2


class CpuFallbacks:
    """An op handler that finds the ops during which the backend copies tensors to the CPU."""

    def __init__(self) -> None:
        self.ops: dict[str, None] = {}
        self._running: Any = None

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        self._running = None if compat.op_family(op) in _COPIES else op
        try:
            return proceed(op, args, kwargs)
        finally:
            self._running = None

    def watching(self) -> ContextManager[None]:
        # torch's own fallback calls the first. One that a backend wrote for itself ends in the second.
        return compat.interposed(["_to_cpu", "_copy_from"], self._around_copy)

    def _around_copy(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        copies = proceed(op, args, kwargs)
        # A kernel may read one number back, such as the size of its result.
        is_fallback = isinstance(copies, list) or (copies.device.type == "cpu" and copies.numel() > 1)
        if self._running and is_fallback:
            self.ops[compat.op_name(self._running)] = None
        return copies
