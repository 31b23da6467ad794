"""Reporting decompositions to a listener, and giving the reference the candidate's cutoffs for a rank."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, ContextManager, Sequence

import torch

from ..algebra.cutoffs import WITH_CUTOFF, default_cutoff, with_cutoff_of
from ..algebra.decomposition import DECOMPOSITIONS, Decomposition
from ..algebra.functions import around_functions
from ..algebra.inner_rounding import WITH_ONE_ANSWER, with_inner_rounding
from ..base import compat
from ..base.tensors import dense, dtype_name, on_cpu, overwrite
from ..protocol.keys import Key, Phase
from .calls import Call
from .observer import Observer

FAMILIES = {*DECOMPOSITIONS, *WITH_CUTOFF, *WITH_ONE_ANSWER, "full"}


class LinearAlgebraWatch:
    """An op handler for the `FAMILIES`."""

    def __init__(self, observer: Observer, candidate_dtype: str | None) -> None:
        self._observer, self._candidate_dtype = observer, candidate_dtype
        self._counts: Counter[tuple[Call, str]] = Counter()
        self._filled: tuple[Call, torch.Tensor, Any] | None = None  # the latest number that `full` made

    def in_converted_code(self) -> ContextManager[None]:
        """Compilers leave decompositions to torch's kernels, so they can be seen where no other op is."""
        return compat.interposed(DECOMPOSITIONS, self)

    def in_an_old_release(self) -> ContextManager[None]:
        return around_functions(self._report)

    def __call__(self, proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        call, family = self._observer.current, compat.op_family(op)
        if call is None:
            return proceed(op, args, kwargs)
        if family == "full":
            result = proceed(op, args, kwargs)
            self._filled = None if result.dim() else (call, result, args[1])
            return result
        decomposition = Decomposition.of_op(proceed, op, args, kwargs, self._candidate_dtype is not None)
        if not decomposition.has_values or args[0].dim() < 2:
            return proceed(op, args, kwargs)
        if family in WITH_CUTOFF:
            dtype = self._dtype_of_cutoff(call, args[0])
            if dtype != dtype_name(dense(args[0])):
                args, kwargs = with_cutoff_of(dtype, op, args, kwargs)
        if family not in DECOMPOSITIONS:
            matrix = with_inner_rounding(proceed, family, args[0]) if self._candidate_dtype else args[0]
            return proceed(op, [matrix, *args[1:]], kwargs)
        self._share_cutoff_of_rank(call, args[0])
        self._report(decomposition)
        return decomposition.returned

    def _report(self, op: Decomposition) -> None:
        call = self._observer.current
        if call is None:
            return op.run()
        phase: Phase = "backward" if self._observer.in_backward else "forward"
        self._observer.listener.decomposition(self._next_key(call, op.family), op, call, phase)

    def _next_key(self, call: Call, family: str) -> Key:
        self._counts[call, family] += 1
        return call.key("decision", f"{family}#{self._counts[call, family]}")

    def _dtype_of_cutoff(self, call: Call, matrix: torch.Tensor) -> str:
        """The dtype in which the candidate had this matrix. If its ops went unseen, that of its set-up."""
        own = dtype_name(dense(matrix))
        is_wide = own == "float64" and self._candidate_dtype in (None, "float64")
        key = self._next_key(call, "cutoff")._replace(role="picks")
        theirs = self._observer.listener.picks(key, torch.tensor([int(is_wide)], device="cpu"), call)
        return own if (is_wide if theirs is None else bool(theirs)) else "float32"

    def _share_cutoff_of_rank(self, call: Call, matrix: torch.Tensor) -> None:
        """`matrix_rank` is no op. It makes its default cutoff with `full`, and then the singular values."""
        filled, self._filled = self._filled, None
        if filled and filled[0] is call and filled[2] == default_cutoff(matrix, dtype_name(dense(matrix))):
            dtype = self._dtype_of_cutoff(call, matrix)
            if dtype != dtype_name(dense(matrix)):
                overwrite(filled[1], torch.full_like(on_cpu(filled[1]), default_cutoff(matrix, dtype)))
