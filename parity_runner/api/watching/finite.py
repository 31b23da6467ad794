"""Quick questions about the values of the loop's tensors."""

import cmath
from collections.abc import Iterable

import torch

from ...worker.base.tensors import dense, is_real
from .entry import Entry


def are_finite(tensors: Iterable[torch.Tensor | None]) -> bool:
    with torch.no_grad():
        values = [t.coalesce().values() if t.is_sparse else t for t in tensors if t is not None]
        # One NaN or infinity makes the sum non-finite. So does an overflow, hence the exact test after it.
        sums = [t.sum(dtype=None if t.element_size() > 2 else torch.float32) for t in values]
        if not sums or cmath.isfinite(torch.stack([each.to(sums[-1].device) for each in sums]).sum().item()):
            return True
        return all(t.isfinite().all() for t in values)


def has_spoilt_outputs(call: Entry) -> bool:
    """Whether an output holds a NaN or +inf. -inf is allowed, since masks use it."""
    return not all(t.max().item() < torch.inf for t, _ in call.outputs.values() if is_real(t) and t.numel())


def are_equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """As `torch.equal`, but NaNs equal each other, and None equals None."""
    if first is None or second is None or first.shape != second.shape:
        return first is second
    ours, theirs = dense(first), dense(second).to(first.device)
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
