"""Making the backward pass of a GPU's fused attention give the same bits on each run."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Sequence

import torch

from ..base import compat
from ..base.patching import setting

_BACKWARD_OPS = [f"_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient")]
_WARNS = 1  # of torch's deterministic debug modes


def repeatable_backward() -> ContextManager[None]:
    """Make nondeterminism an error inside these kernels, as only then do they add in a fixed order.

    For other ops it stays a warning, since many have no deterministic kernel and would raise.
    """
    return compat.interposed(_BACKWARD_OPS, _strictly)


def _strictly(proceed: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    if torch.get_deterministic_debug_mode() != _WARNS:
        return proceed(op, args, kwargs)
    with setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, "error"):
        return proceed(op, args, kwargs)


def without_cudnn() -> ContextManager[None]:
    """Switch cuDNN's attention off, if deterministic algorithms are on and the math kernel is left."""
    cuda: Any = torch.backends.cuda
    is_on = getattr(cuda, "cudnn_sdp_enabled", bool)() and cuda.math_sdp_enabled()
    if is_on and torch.are_deterministic_algorithms_enabled():
        return setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp, False)
    return contextlib.nullcontext()
