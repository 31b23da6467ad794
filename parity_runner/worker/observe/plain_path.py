"""Keeping the reference off torch's transformer fast path, whose faults it would otherwise share."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterator
from unittest.mock import patch

import torch

from ..base.patching import setting
from ..base.recording import Recording
from ..protocol.keys import PACKS_SEQUENCES
from .observer import Observer


@contextlib.contextmanager
def without_fast_path(observer: Observer, followed: Recording) -> Iterator[None]:
    """Where the candidate's TransformerEncoder gave zeros for padded positions, this one does too."""
    if not hasattr(torch.backends, "mha"):
        yield
        return
    original = torch.nn.TransformerEncoder.forward

    def forward(
        self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        call = observer.current
        with contextlib.ExitStack() as stack:
            if src_key_padding_mask is not None and not followed.header.saw_ops:
                stack.enter_context(_fast_path(was_enabled))  # there is no telling, so do as torch does
            elif call and PACKS_SEQUENCES in followed.call(call.id).ops:
                padded = (src_key_padding_mask != 0).unsqueeze(-1)
                hook = self.layers[-1].register_forward_hook(lambda layer, given, y: y.masked_fill(padded, 0))
                stack.callback(hook.remove)
            return original(self, src, mask, src_key_padding_mask, *args, **kwargs)

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    with patch.object(torch.nn.TransformerEncoder, "forward", forward), _fast_path(False):
        yield


def _fast_path(enabled: bool) -> ContextManager[None]:
    return setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, enabled)
