"""Two devices: a random stream for each, errors that come late and stay, and the CPU's kernels."""

import contextlib
import os

import torch
from host_memory import on_device, on_host, overload, register_memory_ops
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
VIEWS += ("set_.source_Storage_storage_offset",)
TAKE_CPU_TENSORS = ("index", "_ctc_loss")  # as indices or lengths

_errors = []
_kernels = {}


class Generator:
    """As CUDA's: several may share a state, and each knows whether it was set since an RNN last asked."""

    def __init__(self, stream):
        self.stream, self.was_set = stream, True

    def set_state(self, state):
        self.stream.set_state(state)
        self.was_set = True

    def graphsafe_get_state(self):
        return Generator(self.stream)


generators = (Generator(torch.Generator()), Generator(torch.Generator()))  # those that kernels use
launched_on = [0]  # the device of the running kernel


class Backend(_DummyBackendModule):
    """`torch.sim`, with as much of `torch.cuda` as torch and its users call."""

    _initialized = True  # or checkpointing would not restore the random stream
    _current = 0
    default_generators = generators

    def device_count(self):
        return len(generators)

    def current_device(self):
        return self._current

    def set_device(self, device):
        self._current = self.index_of(device)

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._current if index is None else index

    def synchronize(self, device=None):
        if _errors:
            raise RuntimeError(f"CUDA error: {_errors[0]}")

    def empty_cache(self):
        self.synchronize()

    def device(self, index):
        return contextlib.nullcontext()

    def get_device_capability(self, device=None):
        return 9, 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.synchronize()
        for generator in self.default_generators:  # a GPU draws other numbers than the CPU from one seed
            generator.set_state(torch.Generator().manual_seed(seed + 1).get_state())

    def get_rng_state(self, device=None):
        return self.default_generators[self.index_of(device)].stream.get_state()

    def set_rng_state(self, state, device=None):
        self.synchronize()
        self.default_generators[self.index_of(device)].set_state(state)


backend = Backend()
_setup_privateuseone_for_python_backend("sim", backend)
library, all_namespaces = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def fail_later(error):
    """The launch returns. Whatever waits for the device raises, from now on."""
    _errors.append(error)


def kernel(*names):
    """Registers `function(op, *args)` as these ops' kernel. It takes and gives CPU tensors."""

    def register(function):
        _kernels.update(dict.fromkeys(names, function))
        return function

    return register


def composite(name):
    """Registers a function in place of one of torch's that picks a kernel by the type of the device."""

    def register(function):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(name, function, key)
        return function

    return register


@contextlib.contextmanager
def drawing_from(stream):
    before = torch.get_rng_state()
    torch.set_rng_state(stream.get_state())
    try:
        yield
    finally:
        stream.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _before_copy(source, destination):
    backend.synchronize()
    widens_on_the_way = destination.is_cpu and destination.dtype == torch.float64 != source.dtype
    if widens_on_the_way and os.environ.get("SIM_GPU_AS_MPS"):
        raise TypeError("Cannot convert a tensor to float64 on this device.")


def _index_for(args, kwargs):
    indices = {t.device.index for t in tree_leaves(args) if torch.is_tensor(t) and not t.is_cpu}
    if len(indices) > 1:
        raise RuntimeError("Expected all tensors to be on the same device, but found sim:0 and sim:1")
    return indices.pop() if indices else backend.index_of(kwargs.get("device"))


def _taking_numbers(op, args):
    """A number that torch wrapped in a tensor arrives as a number again, which few overloads accept."""
    is_wrapped = (
        str(a.type) == "Tensor" and not torch.is_tensor(v)
        for a, v in zip(op._schema.arguments, args[:2], strict=False)
    )
    return op.overloadpacket if any(is_wrapped) else op


def _launch(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    index = launched_on[0] = _index_for(args, kwargs)
    given = {}  # by the id of its twin on the host

    def down(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu and value.dim() and not any(part in name for part in TAKE_CPU_TENSORS):
            raise RuntimeError("Expected all tensors to be on the same device, but found sim:0 and cpu")
        twin = on_host(value)
        given[id(twin)] = value
        return twin

    def up(result):
        own = given.get(id(result))
        if own is not None and (own.shape, own.stride()) != (result.shape, result.stride()):
            own.data = on_device(result, index)  # an `out` argument that the kernel resized
        return on_device(result, index) if own is None else own

    args, kwargs = tree_map(down, (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in op.tags
    stream = drawing_from(generators[index].stream) if draws else contextlib.nullcontext()
    with torch._C._DisableTorchDispatch(), stream:
        op = _taking_numbers(op, args)
        results = _kernels[name](op, *args, **kwargs) if name in _kernels else op(*args, **kwargs)
        return tree_map_only(torch.Tensor, up, results)


def _has_a_kernel_on_cuda(name):
    """torch would otherwise break these up into other ops, and the fallback would never see them."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if name in VIEWS or name.startswith(("empty", "set_", "resize_", "_copy_from", "_efficientzero")):
        return False
    is_own = has_kernel(f"aten::{name}", "CPU") and not has_kernel(
        f"aten::{name}", "CompositeImplicitAutograd"
    )
    return is_own or name.partition(".")[0] in ("convolution", "convolution_backward", "arange", "ldexp")


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    """For DataParallel. torch's own knows only CUDA."""
    parts = tensor.chunk(len(devices), dim)
    return [part.to(f"sim:{index}") for part, index in zip(parts, devices, strict=False)]


torch._C._scatter = _scatter
torch._C._gather = lambda parts, dim, index: torch.cat([part.to(f"sim:{index}") for part in parts], dim)
register_memory_ops(library, VIEWS, on_copy=_before_copy, index_of=backend.index_of)
all_namespaces.fallback(_launch, "PrivateUse1")
for namespace, _, op_name in (full.partition("::") for full in torch._C._dispatch_get_all_op_names()):
    if namespace == "aten" and _has_a_kernel_on_cuda(op_name):
        library.impl(op_name, lambda *a, _name=op_name, **k: _launch(overload(_name), *a, **k), "PrivateUse1")
