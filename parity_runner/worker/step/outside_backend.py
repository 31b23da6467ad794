"""A `torch.compile` backend from another package, which may hand a graph back to torch without a word."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, Callable, ContextManager, Iterator, Sequence
from unittest.mock import patch

import torch

from ..base import compat
from ..protocol.error_hints import as_setup_error


class OutsideBackend:
    """Compiles as the named backend does, and can tell whether that one runs any of a program itself."""

    def __init__(self, name: str) -> None:
        self.__name__ = name  # Dynamo's messages use it
        with as_setup_error(f"compile.backend={name} cannot be used. It may need imports=[its_package]"):
            self._compile = compat.compile_backend(name)
        self._own_work: list[bool] | None = None

    def __call__(self, graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        written = compat.copy_of_graph(graph)  # a backend may rewrite the one that it is given
        compiled = self._compile(graph, example_inputs, **settings)

        def run(*args: Any) -> Any:
            if self._own_work is None:
                return compiled(*args)
            copies = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
            with _counting_ops() as eager_ops:
                written(*copies)
            with _counting_ops() as compiled_ops:
                results = compiled(*args)
            self._own_work += [eager_ops != compiled_ops] if eager_ops else []
            return results

        return run

    def probed(self, own_work: list[bool]) -> ContextManager[Any]:
        """Append to `own_work`, for each graph that computes anything, whether its ops differ from eager."""
        return patch.object(self, "_own_work", own_work)


@contextlib.contextmanager
def _counting_ops() -> Iterator[Counter[str]]:
    counts: Counter[str] = Counter()

    def count(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if not compat.op_moves_no_data(op):
            counts[compat.op_name(op).rstrip("_")] += 1
        return proceed(op, args, kwargs)

    with compat.handling_ops([count]):
        yield counts
