"""Working on a caller's own objects without leaving a mark on them."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..worker.base import compat, nest
from ..worker.models import Batch, Source
from ..worker.models.source import ignoring_targets
from ..worker.protocol.errors import SetupError
from ..worker.step.subclasses import refuse_sharded


def arguments_of(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments and a mapping is keywords. Anything else is the one argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if type(inputs) is tuple else (inputs,)), {}


def source_of(model: torch.nn.Module, inputs: Any, loss: Callable[[Any], torch.Tensor] | None) -> Source:
    refuse_sharded(model, inputs)
    args, kwargs = nest.mapped(
        arguments_of(inputs), lambda name, t: t.detach().cpu().requires_grad_(t.requires_grad)
    )
    with_targets = None if loss is None else ignoring_targets(loss)
    return Source(_copy_of(model), lambda step: Batch(args, kwargs), with_targets)


def _copy_of(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses tensors that are in a graph, as weight_norm and cached activations leave behind.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    memo: dict[int, Any] = {id(t): t.detach().clone() for _, t in nest.tensors_in(attributes) if t.grad_fn}
    try:
        duplicate = copy.deepcopy(model, memo).cpu()
    except Exception as error:
        raise SetupError(
            f"Each side needs a copy of the model, and copy.deepcopy fails on it: {error}"
        ) from None
    for original, copied in zip(model.parameters(), duplicate.parameters(), strict=True):
        compat.copy_gradient_hooks(original, copied)
    for original_module, copied_module in zip(model.modules(), duplicate.modules(), strict=True):
        compat.copy_compilation(original_module, copied_module)
        for hook, state in compat.communication_hooks_of(original_module):
            copied_module.register_comm_hook(state, hook)  # type: ignore[operator]
    return duplicate


@contextlib.contextmanager
def callers_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
