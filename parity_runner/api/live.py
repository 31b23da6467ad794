"""Running on the caller's own modules and tensors, without changing them or the process's state."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch

from ..worker.base import compat, devices, nest
from ..worker.models import Batch, Source
from ..worker.models.closure import with_weights_of
from ..worker.models.functions import FunctionModule, guarded_loss
from ..worker.models.source import ignoring_targets
from ..worker.protocol.errors import SetupError
from ..worker.protocol.formats import AS_BUILT
from ..worker.step.subclasses import refuse_sharded
from .copying import copies_with_closures
from .random_state import RandomState

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_GRAPHS_IN_USE = (
    "This comparison would replay a CUDA graph, and so overwrite outputs or gradients that your program "
    "still holds. Delete those first, or compare in a process of its own."
)


def arguments_of(inputs: Any) -> Arguments:
    """A tuple is positional arguments and a mapping is keywords. Anything else is the one argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if type(inputs) is tuple else (inputs,)), {}


def source_of(
    model: torch.nn.Module, arguments: Arguments, loss: Callable[[Any], torch.Tensor] | None
) -> Source:
    """What a side builds its model from: copies of the model and the loss, and the inputs on the CPU."""
    refuse_sharded(model, arguments)
    args, kwargs = nest.mapped(arguments, lambda name, t: t.detach().cpu().requires_grad_(t.requires_grad))
    model, loss = copies_with_closures(model, loss)
    if loss is None:
        return Source(model, lambda step: Batch(args, kwargs))
    model, own_loss = with_weights_of(loss, model)
    return Source(model, lambda step: Batch(args, kwargs), guarded_loss(ignoring_targets(own_loss), model))


def run_eagerly_once(module: torch.nn.Module, inputs: Any) -> None:
    """Raise SetupError if a function uses a module that was not copied.

    Only an eager call detects that, so a function that will be compiled is first called once as it is.
    """
    duplicate = source_of(module, ((), {}), None).model
    args, kwargs = nest.mapped(arguments_of(inputs), lambda name, tensor: tensor.detach().cpu().clone())
    try:
        duplicate(*args, **kwargs)
    except SetupError:
        raise
    except Exception:  # the comparison itself will meet and report it
        return


@contextlib.contextmanager
def callers_state_kept() -> Iterator[None]:
    """Turn off the caller's autocast and inference mode, and restore the random states afterwards."""
    # If a pass were the first to import Dynamo, that would keep our stand-ins for torch's own functions.
    importlib.import_module("torch._dynamo")
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        stack.callback(RandomState(torch.device("cpu")).restore)
        for kind in compat.seeded_device_types():
            _keep_state_of(kind, stack)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _keep_state_of(kind: str, stack: contextlib.ExitStack) -> None:
    """Have `stack` restore the generators and the current device of one device type, such as "cuda"."""
    backend: Any = getattr(torch, kind, None)
    if not (hasattr(backend, "get_rng_state") and backend.is_available()):
        return
    state = RandomState(torch.device(kind), only_torch=True)
    # Setting a GPU's generator, even to the state that it has, makes cuDNN's RNNs start other dropout masks.
    # Setting a second generator over the same state does not. Some backends have no such thing.
    with contextlib.suppress(AttributeError, RuntimeError):
        aliases = tuple(generator.graphsafe_get_state() for generator in backend.default_generators)
        stack.enter_context(patch.object(backend, "default_generators", aliases))
    stack.callback(_unless_broken, kind, state.restore)
    for index in range(backend.device_count()):
        graphs = compat.cuda_graphs_on(torch.device(kind, index))
        stack.enter_context(compat.guarding_outputs_of(graphs, SetupError(_GRAPHS_IN_USE)))
    if hasattr(backend, "set_device"):
        stack.callback(_unless_broken, kind, functools.partial(backend.set_device, backend.current_device()))


def _unless_broken(kind: str, restore: Callable[[], None]) -> None:
    """A device that a kernel has broken refuses every call, and the report of that crash must not be lost."""
    try:
        restore()
    except RuntimeError:
        if not devices.of(torch.device(kind)).is_broken:
            raise


def own_setup(module: torch.nn.Module, arguments: Arguments) -> dict[str, Any]:
    """The `mode`, `device` and `dtype` that a module and its inputs already have, as config keys."""
    given = [tensor for _, tensor in nest.tensors_in(arguments)]
    tensors = [*module.parameters(), *given]
    setup: dict[str, Any] = {"mode": "train" if module.training else "eval"}
    if tensors:
        setup["device"] = tensors[0].device
    if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
        setup["dtype"] = floats[0].dtype
    weights, buffers = float_dtypes(module.parameters()), float_dtypes(module.buffers())
    # A function without weights may close over constants, whose dtypes its author chose to suit the inputs.
    if isinstance(module, FunctionModule):
        weights = weights or (float_dtypes(given) if buffers else set())
    # Buffers of another dtype count too, unless the inputs have to be cast to the weights' dtype anyway.
    if len(weights) > 1 or (weights and buffers - weights and float_dtypes(given) <= weights):
        setup["dtype"] = AS_BUILT
    return setup


def float_dtypes(tensors: Iterable[torch.Tensor]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
