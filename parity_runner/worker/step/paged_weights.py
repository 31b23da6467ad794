"""A large reference's weights and gradients, paged so that its memory follows its largest layer."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Mapping

import torch

from ..base import compat, paging
from ..base.paging import Pager, widens_to
from ..base.recording import Recording
from ..base.tensors import is_real
from ..protocol.footprint import is_worth_paging
from ..protocol.keys import ROOT, Key
from .workload import state_key

# Is given a parameter's name and its gradient, and returns a tensor to take the gradient's place, or None.
Replace = Callable[[str, torch.Tensor], "torch.Tensor | None"]


def page_weights(pager: Pager, state: Mapping[str, list[torch.Tensor]], workload: Recording) -> list[str]:
    """Page the large weights out to the workload's file, and return their names."""
    stored = {
        name: tensor
        for name, (tensor, *other_parts) in state.items()
        if isinstance(tensor, torch.nn.Parameter) and is_real(tensor) and not other_parts
        if tensor.is_contiguous()
        and workload.entries.get(state_key(name), {}).get("shape") == [*tensor.shape]
    }
    sizes = [tensor.numel() for tensor in stored.values()]
    names = [name for name, worth in zip(stored, is_worth_paging(sizes)) if worth and paging.IS_POSSIBLE]
    for name in names:
        paged = pager.paged(
            name, stored[name].shape, functools.partial(workload.__getitem__, state_key(name))
        )
        if paged is not None:
            stored[name].data = paged
    return [name for name in names if pager.is_paged(stored[name])]


@contextlib.contextmanager
def replacing_gradients(
    pager: Pager, parameters: Mapping[str, torch.Tensor], replace: Replace
) -> Iterator[None]:
    """Pass each paged weight's gradient to `replace`, as soon as autograd has stored it."""

    def on_stored(name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and is_real(parameter.grad) and not pager.is_paged(parameter.grad):
            with compat.unobserved():
                replacement = replace(name, parameter.grad)
            parameter.grad = parameter.grad if replacement is None else replacement

    with contextlib.ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad and pager.is_paged(parameter):
                hooks.enter_context(
                    parameter.register_post_accumulate_grad_hook(functools.partial(on_stored, name))
                )
        yield


def as_recorded(pager: Pager, recording: Recording, name: str, gradient: torch.Tensor) -> torch.Tensor | None:
    """A paged stand-in for a gradient that equals the recorded one, as an anchored one does. Else None."""
    key = Key(ROOT, 0, "parameter", name).total_gradient
    if key not in recording.entries or not widens_to(recording[key], gradient):
        return None
    return pager.paged(key, gradient.shape, functools.partial(recording.__getitem__, key))
