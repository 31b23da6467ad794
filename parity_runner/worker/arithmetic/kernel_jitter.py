"""A jitter that also imitates the roundings inside each kernel, such as those of its sums."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch

from ..base import compat, nest
from ..base.tensors import is_real, overwrite
from ..protocol.formats import Precision
from ..protocol.keys import CallId
from .jitter import Jitter
from .kernel import Kernel
from .kernel_rules import rule_of

# By an op's family and number, for each of its results: the values that one rounding would move as far.
Spreads = Dict[Tuple[str, int], List[Optional[torch.Tensor]]]


class KernelJitter(Jitter):
    def __init__(
        self, call: CallId | None, precision: Precision, size: float, seed: int, spreads: Spreads
    ) -> None:
        """All runs of one call share `spreads`, which the first works out."""
        super().__init__(call, precision, size, seed)
        self._precision, self._spreads, self._number = precision, spreads, 0

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        rule = rule_of(op) if self.covers(op) else None
        if rule is None:
            return super().__call__(proceed, op, args, kwargs)
        self._number += 1
        name = compat.op_family(op), self._number
        if name not in self._spreads:
            self._spreads[name] = []
            with contextlib.suppress(RuntimeError):  # it may refuse the rule's operands
                variances = rule(_kernel(proceed, op, args, kwargs, self._precision))
                self._spreads[name] = [v if v is None else v.nan_to_num(0, 0, 0).sqrt() for v in variances]
        results = super().__call__(proceed, op, args, kwargs)
        for result, spread in zip(compat.op_results(results), self._spreads[name]):
            if spread is not None and is_real(result) and result.shape == spread.shape:
                overwrite(result, self.jittered(spread).sub_(spread).add_(result))
        return results

    def is_wide_inside(self, op: Any) -> bool:
        return _is_attention(op) or super().is_wide_inside(op)

    def change_result(self, op: Any, args: Sequence[Any], result: torch.Tensor) -> None:
        is_log_sum = _is_attention(op) and result.dim() < args[0].dim()  # it is stored in float32
        if not is_log_sum:
            super().change_result(op, args, result)


def _is_attention(op: Any) -> bool:
    return compat.op_family(op).startswith("_scaled_dot_product_flash_attention_for_cpu")


def _kernel(
    proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any, precision: Precision
) -> Kernel:
    def run(changed: dict[str, Any]) -> list[Any]:
        # Copies, since an op may write to its arguments, and BatchNorm does so without declaring it.
        kept = {name: value for name, value in arguments.items() if name not in changed}
        may_write = compat.op_writes(op) or "_norm" in compat.op_family(op)
        given = {**nest.mapped(kept, lambda name, t: t.clone() if may_write else t), **changed}
        positional = [given[name] for name in compat.op_argument_names(op)[: len(args)]]
        return compat.op_results(proceed(op, positional, {name: given[name] for name in kwargs}))

    arguments = compat.op_arguments(op, args, kwargs)
    return Kernel(
        compat.op_family(op), arguments, run({}), run, lambda other: other(*args, **kwargs), precision
    )
