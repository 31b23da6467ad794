"""The device itself: a random stream of its own, errors that come late and stay, and the CPU's kernels."""

import contextlib

import torch
from host_memory import on_device, on_host, overload, register_memory_ops
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
TAKE_CPU_TENSORS = ("index", "_ctc_loss")  # as indices or lengths

_stream = torch.Generator()
_errors = []
_kernels = {}


class Backend(_DummyBackendModule):
    """`torch.sim`, with as much of `torch.cuda` as torch and its users call."""

    _initialized = True  # or checkpointing would not restore the random stream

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
        _stream.manual_seed(seed + 1)  # a GPU draws other numbers than the CPU from one seed

    def get_rng_state(self, device=None):
        return _stream.get_state()

    def set_rng_state(self, state, device=None):
        _stream.set_state(state)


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
def _drawing_from_own_stream():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_stream.get_state())
        yield
        _stream.set_state(torch.get_rng_state())


def _taking_numbers(op, args):
    """A number that torch wrapped in a tensor arrives as a number again, which few overloads accept."""
    is_wrapped = (
        str(a.type) == "Tensor" and not torch.is_tensor(v)
        for a, v in zip(op._schema.arguments, args[:2], strict=False)
    )
    return op.overloadpacket if any(is_wrapped) else op


def _launch(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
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
            own.data = on_device(result)  # an `out` argument that the kernel resized
        return on_device(result) if own is None else own

    args, kwargs = tree_map(down, (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with torch._C._DisableTorchDispatch(), _drawing_from_own_stream() if draws else contextlib.nullcontext():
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


register_memory_ops(library, VIEWS, on_copy=backend.synchronize)
all_namespaces.fallback(_launch, "PrivateUse1")
for namespace, _, op_name in (full.partition("::") for full in torch._C._dispatch_get_all_op_names()):
    if namespace == "aten" and _has_a_kernel_on_cuda(op_name):
        library.impl(op_name, lambda *a, _name=op_name, **k: _launch(overload(_name), *a, **k), "PrivateUse1")
