"""Working on a caller's own objects without leaving a mark on them."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..worker.base import compat, nest
from ..worker.models import Batch, Source
from ..worker.models.source import ignoring_targets
from ..worker.protocol.errors import SetupError
from ..worker.protocol.formats import AS_BUILT
from ..worker.step.subclasses import refuse_sharded

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_of(inputs: Any) -> Arguments:
    """A tuple is positional arguments and a mapping is keywords. Anything else is the one argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if type(inputs) is tuple else (inputs,)), {}


def source_of(
    model: torch.nn.Module, arguments: Arguments, loss: Callable[[Any], torch.Tensor] | None
) -> Source:
    refuse_sharded(model, arguments)
    args, kwargs = nest.mapped(arguments, lambda name, t: t.detach().cpu().requires_grad_(t.requires_grad))
    with_targets = None if loss is None else ignoring_targets(loss)
    return Source(model_copy(model), lambda step: Batch(args, kwargs), with_targets)


def model_copy(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses tensors that are in a graph, as weight_norm and cached activations leave behind.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    memo: dict[int, Any] = {id(t): t.detach().clone() for _, t in nest.tensors_in(attributes) if t.grad_fn}
    memo |= {id(value): value for value in attributes if compat.is_op(value)}
    # torch.func.functional_call puts such tensors in the parameters' places.
    memo |= {id(p): torch.nn.Parameter(memo[id(p)]) for p in model.parameters() if p.grad_fn}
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


def own_setup(module: torch.nn.Module, arguments: Arguments) -> dict[str, Any]:
    given = [tensor for _, tensor in nest.tensors_in(arguments)]
    tensors = [*module.parameters(), *given]
    setup: dict[str, Any] = {"mode": "train" if module.training else "eval"}
    if tensors:
        setup["device"] = tensors[0].device
    if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
        setup["dtype"] = floats[0].dtype
    weights, buffers = float_dtypes(module.parameters()), float_dtypes(module.buffers())
    # Buffers of another dtype count too, unless the inputs have to be cast to the weights' dtype anyway.
    if len(weights) > 1 or (weights and buffers - weights and float_dtypes(given) <= weights):
        setup["dtype"] = AS_BUILT
    return setup


def float_dtypes(tensors: Iterable[torch.Tensor]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
