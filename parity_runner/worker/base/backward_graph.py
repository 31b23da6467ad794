"""Walking autograd's backward graph."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch


def leaves_behind(outputs: Sequence[torch.Tensor], stop_at: Sequence[torch.Tensor] = ()) -> Iterator[Any]:
    """The leaf tensors that a backward pass from `outputs` reaches without going through `stop_at`."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in stop_at)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if getattr(node, "variable", None) is not None:
                yield node.variable
