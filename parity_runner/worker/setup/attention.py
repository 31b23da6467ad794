"""Making the backward pass of a GPU's fused attention give the same bits on each run."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator

import torch

from ..base import compat
from ..base.patching import setting

_BACKWARD_OPS = [f"_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient")]
_WARNS = 1  # of torch's deterministic debug modes
_interposed: list[None] = []


@contextlib.contextmanager
def repeatable_backward() -> Iterator[None]:
    """Make nondeterminism an error inside these kernels, as only then do they add in a fixed order.

    For other ops it stays a warning, since many have no deterministic kernel and would raise.
    """
    if _interposed:  # an op can have only one such kernel
        yield
        return
    _interposed.append(None)
    try:
        with compat.interposed(_BACKWARD_OPS, _strictly):
            yield
    finally:
        _interposed.pop()


def _strictly(run: Callable[[], Any]) -> Any:
    if torch.get_deterministic_debug_mode() != _WARNS:
        return run()
    with setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, "error"):
        return run()


def without_cudnn() -> ContextManager[None]:
    """Switch cuDNN's attention off, if deterministic algorithms are on and the math kernel is left."""
    cuda: Any = torch.backends.cuda
    is_on = getattr(cuda, "cudnn_sdp_enabled", bool)() and cuda.math_sdp_enabled()
    if is_on and torch.are_deterministic_algorithms_enabled():
        return setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp, False)
    return contextlib.nullcontext()
