"""torch's private APIs, and what differs between its releases."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import re
import sys
import types
from collections import OrderedDict
from typing import Any, Callable, Iterator, Sequence
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef

RELEASE = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
# Dispatch modes exist from 1.12, but miss ops of the backward pass until 2.1.
CAN_WATCH_OPS = RELEASE >= (2, 1)
CAN_SPREAD = RELEASE >= (2, 4) and torch.distributed.is_available()
CAN_READ_AUTOCAST = RELEASE >= (2, 4)  # on any device

CLIPPING_STEP = "_clip_grads_with_norm_"  # which `clip_grad_norm_` looks up in its module at each call
_SHARD_HOLDERS = ("DTensor", "AsyncCollectiveTensor")
_BOOKKEEPING = re.compile("empty|_propagate_xla_data")

# Called as handler(proceed, op, args, kwargs); proceed(op, args, kwargs) runs the op.
OpHandler = Callable[..., Any]
_interposed: dict[str, list[OpHandler]] = {}  # by op. It can have only one kernel, which calls the latest.


def _run_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op with a dispatch key back on that a dispatch mode switches off, and kernels rely on.

    `Conjugate` resolves conjugated operands. `Functionalize` gives a lazy device's new tensor its views.
    """
    keys = torch._C.DispatchKey
    key = keys.Functionalize if _enters_a_device_without_views(args, kwargs) else keys.Conjugate
    with torch._C._SetExcludeDispatchKeyGuard(key, False):
        return op(*args, **kwargs)


def _enters_a_device_without_views(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    kind = getattr(kwargs.get("device"), "type", None)
    return kind in ("xla", "lazy") and not any(torch.is_tensor(a) and a.device.type == kind for a in args)


@functools.lru_cache(maxsize=None)
def _mode_class(leaves_compilers_alone: bool) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True
        handle: OpHandler
        inside_wrappers = False

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # skipping it means importing it, which takes seconds

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return leaves_compilers_alone

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self.inside_wrappers and any(kind.__name__ in _SHARD_HOLDERS for kind in types):
                return NotImplemented  # the wrapper then makes its own ops, which come here
            is_traced = self.inside_wrappers and makes_fake_tensors()  # as DTensor does, to find shapes
            if is_traced or not hasattr(op, "_schema") or op.namespace == "prim":
                return _run_op(op, args, kwargs or {})
            return self.handle(op, args, kwargs or {})

    return Mode


def handling_ops(
    handlers: Sequence[OpHandler], leaves_compilers_alone: bool = False, inside_wrappers: bool = False
) -> Any:
    """A context that sends each ATen op through the handlers, outermost first, if this release can.

    With `inside_wrappers` they get the ops that a DTensor makes on its shard, in place of its own.
    """
    if not handlers or not CAN_WATCH_OPS:
        return contextlib.nullcontext()
    handle: OpHandler = _run_op
    for handler in reversed(handlers):
        handle = functools.partial(handler, handle)
    mode = _mode_class(leaves_compilers_alone)()
    mode.handle, mode.inside_wrappers = handle, inside_wrappers
    return mode


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own tensor work from autograd and from the op handlers."""
    hidden = torch._C._DisableTorchDispatch() if CAN_WATCH_OPS else contextlib.nullcontext()
    with hidden, torch.no_grad(), contextlib.ExitStack() as stack:
        while is_in_func_transform():
            stack.enter_context(outside_innermost_transform())
        yield


@contextlib.contextmanager
def ops_unhandled() -> Iterator[None]:
    """Leave the innermost `handling_ops` for a while, so that torch takes the paths that it usually does."""
    mode = _our_innermost_mode()
    if mode:
        mode.__exit__(None, None, None)
    try:
        yield
    finally:
        if mode:
            mode.__enter__()


def unhandle_ops_of_node() -> None:
    """Switch our op handlers off for one backward node, from its pre-hook. Autograd puts them back."""
    if _our_innermost_mode():
        torch._C._pop_torch_dispatch_stack(None)


def _our_innermost_mode() -> Any:
    depth = torch._C._len_torch_dispatch_stack() if CAN_WATCH_OPS else 0
    mode = torch._C._get_dispatch_stack_at(depth - 1) if depth else None
    return mode if mode and isinstance(mode, _mode_class(False)) else None


@functools.lru_cache(maxsize=None)
def op_name(op: Any) -> str:
    """As in `aten.relu_`: no overload, since backends and releases pick different ones."""
    return str(op._schema.name).replace("::", ".")


@functools.lru_cache(maxsize=None)
def op_family(op: Any) -> str:
    """As in `relu`, for both `aten.relu` and `aten.relu_`."""
    return op_name(op).split(".")[-1].rstrip("_")


@functools.lru_cache(maxsize=None)
def op_argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def op_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The op's arguments by name. Those that were left at their defaults may be missing."""
    return {**dict(zip(op_argument_names(op), args)), **kwargs}


def op_defaults(op: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments if each.has_default_value()}


def op_gives_one_tensor(op: Any) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]


@functools.lru_cache(maxsize=None)
def op_writes(op: Any) -> frozenset[int]:
    """The positions of the arguments that the op overwrites."""
    arguments = enumerate(op._schema.arguments)
    return frozenset(i for i, argument in arguments if argument.alias_info and argument.alias_info.is_write)


@functools.lru_cache(maxsize=None)
def op_has_tag(op: Any, tag: str) -> bool:
    return getattr(torch.Tag, tag) in op.tags


def op_has_formula(op: Any) -> bool:
    """Whether a backward formula was registered for the op."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd"))


def op_results(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


@functools.lru_cache(maxsize=None)
def op_is_always_a_view(op: Any) -> bool:
    """`to` and `reshape` count as views but may copy, and a handler's own calls of them arrive whole."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(op.is_view) and not has_kernel(op.name(), "CompositeImplicitAutograd")


def op_moves_no_data(op: Any) -> bool:
    return bool(op.is_view) or op_has_tag(op, "inplace_view") or bool(_BOOKKEEPING.search(op_name(op)))


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return importlib.import_module("torch._decomp").decomposition_table.get(op)


@contextlib.contextmanager
def interposed(names: Sequence[str], handler: OpHandler) -> Iterator[None]:
    """Send these ATen ops' kernels through the handler, in compiled code too, if this release can."""
    if RELEASE < (2, 5):
        yield
        return

    def kernel(name: str, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        handle = _interposed[name][-1]
        return handle(lambda op, args, kwargs: op.redispatch(below, *args, **kwargs), op, args, kwargs)

    # Dynamo would otherwise compile the handler, if the op runs between two graphs.
    uncompiled = torch.compiler.disable(kernel) if "torch._dynamo" in sys.modules else kernel
    library = torch.library.Library("aten", "IMPL")
    with contextlib.ExitStack() as undo:
        for name in names:
            family, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, family), overload or "default")
            handlers = _interposed.setdefault(name, [])
            handlers.append(handler)
            undo.callback(handlers.pop)
            if len(handlers) == 1:  # every op passes this key, just above its device's
                library.impl(name, functools.partial(uncompiled, name, op), "BackendSelect", with_keyset=True)
        undo.callback(library._destroy)
        yield


def version(tensor: torch.Tensor) -> int:
    return 0 if _is_inference(tensor) else tensor._version


def _is_inference(tensor: torch.Tensor) -> bool:
    return RELEASE >= (1, 10) and tensor.is_inference()


def writable(tensor: torch.Tensor) -> Any:
    """A tensor that was made in inference mode can be overwritten only in that mode."""
    return torch._C._InferenceMode(True) if _is_inference(tensor) else contextlib.nullcontext()


@contextlib.contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    """Make `inference_mode` act as `no_grad`. In it, versions are not counted, nor composite ops split."""
    mode: Any = getattr(torch, "inference_mode", None)
    if mode is None:
        yield
        return

    def enter(self: Any) -> None:
        self.had_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(not self.mode)

    def leave(self: Any, *error: Any) -> None:
        torch._C._set_grad_enabled(self.had_gradients)

    with patch.multiple(mode, __enter__=enter, __exit__=leave):
        yield


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors inside a wrapper subclass, such as a quantised weight. Empty for other tensors."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


def shard_of(tensor: Any) -> torch.Tensor:
    """This rank's own values, if the tensor is a DTensor or the pending result of a collective."""
    while type(tensor).__name__ in _SHARD_HOLDERS:
        tensor = tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor.trigger_wait()
    return tensor


def sharded_like(tensor: Any, whole: torch.Tensor) -> torch.Tensor:
    """The part of `whole` that this rank would hold, if it were laid out as `tensor` is. No collective."""
    if not hasattr(tensor, "placements"):
        return whole
    distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
    return shard_of(distribute(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def fsdp_compute_dtype(module: Any) -> torch.dtype | None:
    """The dtype to which FSDP2's mixed precision casts this unit's weights."""
    return module._get_fsdp_state()._mp_policy.param_dtype if is_fsdp_unit(module) else None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def asks_for_an_element_size(frame: types.FrameType) -> bool:
    """Whether this caller of `torch.finfo` is torch, sizing a storage."""
    return frame.f_code.co_name == "_element_size"


def accelerator_being(device: torch.device) -> Any:
    """A context in which a library that asks torch for the machine's accelerator is told of this device."""
    return patch.object(torch._C, "_get_accelerator", lambda *args: torch.device(device.type))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor that has no storage to show, such as one inside vmap."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def storage_key(value: Any) -> Any:
    """A key that all tensors over one storage share, and no later storage gets. None for subclasses."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(value):
        return None
    return StorageWeakRef(value.untyped_storage())


def has_no_memory(tensor: torch.Tensor) -> bool:
    """Whether it is torch's storage-less stand-in for zeros, as the gradient of `sgn` is."""
    return RELEASE >= (1, 11) and tensor._is_zerotensor()


def hooks_of(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def copy_gradient_hooks(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Copying a parameter drops its gradient hooks, which are part of the backward pass."""
    for hook in hooks_of(original):
        copy.register_hook(hook)
    for hook in accumulation_hooks_of(original).values():
        copy.register_post_accumulate_grad_hook(hook)


def accumulation_hooks_of(parameter: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live dict of the hooks that run once the parameter's `.grad` is stored."""
    return getattr(parameter, "_post_accumulate_grad_hooks", None) or {}


def global_step_pre_hooks() -> dict[int, Callable[..., Any]]:
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    return _global_optimizer_pre_hooks


def register_first_step_post_hook(optimizer: Any, hook: Callable[..., Any]) -> Any:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def is_in_func_transform() -> bool:
    """Whether we are inside a `torch.func` transform such as vmap, whose tensors cannot leave it."""
    return CAN_WATCH_OPS and torch._C._functorch.peek_interpreter_stack() is not None


def transform_depth() -> int:
    return int(torch._C._functorch.current_level())


def belongs_to_innermost_transform(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.maybe_get_level(tensor) == transform_depth()


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's tangent, if the innermost transform is `jvp`."""
    if torch._C._functorch.peek_interpreter_stack().key() != torch._C._functorch.TransformType.Jvp:
        return None
    with ops_unhandled():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent


def unwrapped_once(tensor: torch.Tensor) -> torch.Tensor:
    return torch._C._functorch.get_unwrapped(tensor) if belongs_to_innermost_transform(tensor) else tensor


def outside_innermost_transform() -> Any:
    return importlib.import_module("torch._functorch.pyfunctorch").temporarily_pop_interpreter_stack()


def communication_hooks_of(module: torch.nn.Module) -> list[tuple[Callable[..., Any], Any]]:
    """The communication hooks of a DistributedDataParallel, each with its state."""
    return list(getattr(module, "_comm_hooks", ()))


def node_name(node: Any) -> str:
    name = type(node).__name__
    if name != "CppFunction" or not hasattr(node, "name"):
        return name
    return str(node.name()).split("::")[-1].rstrip(">")  # as in torch::autograd::CppNode<space::Name>


def on_gradient(tensor: torch.Tensor, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Call `hook` with the gradient of the tensor's present value, even if it is overwritten later."""
    node: Any = tensor.grad_fn
    position = tensor.output_nr

    def before_node(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        replacement = None if gradients[position] is None else hook(gradients[position])
        if replacement is None:
            return None
        return (*gradients[:position], replacement, *gradients[position + 1 :])

    if RELEASE >= (2, 0):
        node.register_prehook(before_node)
        return
    # Here register_hook shares one table between all the values that a tensor has held.
    own_hooks = tensor._backward_hooks
    tensor._backward_hooks = OrderedDict([(0, lambda grad: None if grad is None else hook(grad))])
    node._register_hook_dict(tensor)
    tensor._backward_hooks = own_hooks


def before_node(node: Any, hook: Callable[[], None]) -> None:
    if RELEASE >= (2, 0):
        node.register_prehook(lambda gradients: hook())


def newest_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def running_backward_pass() -> int:
    """A reentrant checkpoint's pass has a number of its own. Old releases do not tell it."""
    return getattr(torch._C, "_current_graph_task_id", int)()


def node_number(node: Any) -> int:
    """Nodes are numbered as they are made."""
    return int(node._sequence_nr())


def metadata_of(node: Any) -> dict[Any, Any]:
    return node.metadata


def set_function_mode(mode: Any, is_on: bool) -> None:
    """Add or remove a function mode, below the user's modes, which may end at any time.

    Only the default device's mode stays lower, since torch requires that.
    """
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    stack = [each for each in reversed(stack) if each is not mode]
    if is_on:
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.insert(sum(each is default_device for each in stack[:1]), mode)
    for each in stack:
        torch._C._push_on_torch_function_stack(each)


def has_call_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, name) for name in kinds) or module._compiled_call_impl is not None


def is_lazy(module: torch.nn.Module) -> bool:
    """Whether it is a lazy layer that has yet to be called."""
    return "_initialize_hook" in vars(module)


def may_be_compiled(module: torch.nn.Module) -> bool:
    return "forward" in vars(module) or "_compiled_call_impl" in vars(module)


def materialise(module: Any, args: Any, kwargs: Any) -> None:
    """Give a lazy layer its weights, as the hook before its first call would."""
    if is_lazy(module):
        module._infer_parameters(module, args, kwargs)


def functional_call_site() -> tuple[Any, str]:
    """The module and the name under which `torch.func.functional_call` looks its work up."""
    return importlib.import_module("torch.nn.utils.stateless"), "_functional_call"


def compiled_module_in(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or else this one. A scripted `_modules` has no `get`."""
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if inner is None else inner


def on_each_new_parameter(hook: Callable[..., None]) -> Any:
    """A context that calls `hook(module, name, parameter)` for each one registered. From torch 2.0."""
    register = getattr(torch.nn.modules.module, "register_module_parameter_registration_hook", None)
    return register(hook) if register else contextlib.nullcontext()


def on_each_new_buffer(hook: Callable[..., None]) -> Any:
    return torch.nn.modules.module.register_module_buffer_registration_hook(hook)


def before_each_module_call(hook: Callable[..., None]) -> Any:
    """A context that calls `hook(module, inputs)` before any module runs. From torch 1.7."""
    register = getattr(torch.nn.modules.module, "register_module_forward_pre_hook", None)
    return register(hook) if register else contextlib.nullcontext()


def is_being_converted() -> bool:
    """Whether the running code is being compiled, exported or traced."""
    if RELEASE >= (2, 3) and torch.compiler.is_compiling():
        return True
    return bool(torch._C._get_tracing_state())


def own_parameters(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


def own_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def scripted_attributes(module: Any) -> dict[str, Any]:
    """What a scripted module keeps in C++, but for its children. An old release cannot list that."""
    listing = getattr(torch._C, "_jit_debug_module_iterators", None)
    if listing is None or not isinstance(module, torch.jit.ScriptModule):
        return {}
    attributes = listing(module._c)["named_attributes"]
    return {name: value for name, value in attributes if not isinstance(value, torch._C.ScriptModule)}


def lobpcg_site() -> tuple[Any, str]:
    """The module and the name under which `torch.lobpcg` looks its work up."""
    return sys.modules.get("torch._lobpcg"), "_lobpcg"


def fill_caches_of_functions() -> None:
    """Have torch cache its lists of functions, such as `torch.rand`, before we replace one of them.

    If a list held our stand-in, a default device or Dynamo would never know the real function again. Starting
    a process group empties Dynamo's.
    """
    if RELEASE >= (2, 0):
        importlib.import_module("torch.utils._device")._device_constructors()
        torch.overrides.get_overridable_functions()
    rules = getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_torch_obj_rule_map", None)
    if rules:
        rules()


def seeded_device_types() -> list[str]:
    """The device types that `torch.manual_seed` seeds, beside the CPU."""
    return ["cuda", "mps", "xpu", "mtia", torch._C._get_privateuse1_backend_name()]


def autocast(device: torch.device, dtype: str | None) -> Any:
    if dtype is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype=getattr(torch, dtype))


def autocast_dtype(device: torch.device, in_op: bool = False) -> str | None:
    """The active autocast dtype, or None. In an op handler, pass `in_op` to read the op's caller's."""
    if not CAN_READ_AUTOCAST or not torch.amp.is_autocast_available(device.type):
        return None
    with torch.overrides.enable_reentrant_dispatch() if in_op else contextlib.nullcontext():
        is_on = torch.is_autocast_enabled(device.type)
    return str(torch.get_autocast_dtype(device.type)).split(".")[-1] if is_on else None


def set_parameter(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    """Put any tensor in a parameter's place, which `setattr` refuses."""
    module._parameters[name] = value  # type: ignore[assignment]


def flags_unfrozen() -> Any:
    """Importing torch's own test helpers, as the tests of a backend do, forbids setting its flags."""
    return getattr(torch.backends, "__allow_nonbracketed_mutation", contextlib.nullcontext)()


def profiling_executor_switches() -> list[Callable[[bool], bool]]:
    """The setters of TorchScript's profiling executor, if any. Each returns the value that it replaced."""
    if not hasattr(torch._C, "_jit_set_profiling_executor"):
        return []
    return [torch._C._jit_set_profiling_executor, torch._C._jit_set_profiling_mode]


def inductor_config() -> Any:
    return importlib.import_module("torch._inductor.config") if hasattr(torch, "compile") else None


@functools.lru_cache(maxsize=None)  # a second start raises
def start_lazy_backend() -> None:
    backend = importlib.import_module("torch._lazy.ts_backend")
    try:
        torch.empty(1, device="lazy")
    except RuntimeError:  # the caller has not started it either
        backend.init()


def compiled_entries(module: torch.nn.Module) -> dict[str, Any]:
    """What `module.compile()`, `torch.compile(module)` or a compiled `forward` left, by attribute."""
    entries = {name: getattr(module, name, None) for name in ("_compiled_call_impl", "forward")}
    return {name: entry for name, entry in entries.items() if hasattr(entry, "_torchdynamo_orig_callable")}


def copy_compilation(original: torch.nn.Module, copy: torch.nn.Module) -> None:
    """Copying a module drops `module.compile()`, and leaves a compiled method bound to the original."""
    for name, entry in compiled_entries(original).items():
        method = inspect.unwrap(entry, stop=inspect.ismethod)
        if name in vars(original) and getattr(method, "__self__", None) is original:
            compile_alike = inspect.getclosurevars(entry).nonlocals["self"]
            setattr(copy, name, compile_alike(types.MethodType(method.__func__, copy)))


def compiling(is_on: bool) -> Any:
    """A context in which `torch.compile` is on, or in which compiled code runs eagerly. From torch 2.6."""
    if RELEASE < (2, 6) or "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("default" if is_on else "force_eager")


def makes_fake_tensors() -> bool:
    """Whether a compiler is tracing code with tensors that have no values."""
    keys = getattr(torch._C, "_TorchDispatchModeKey", None)
    return keys is not None and torch._C._get_dispatch_mode(keys.FAKE) is not None


def cuda_graphs_on(device: torch.device) -> Any:
    """Inductor's manager of CUDA graphs, or None. The next compiled call overwrites their outputs."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type == "cpu" or not torch._C._is_key_in_tls("tree_manager_containers"):
        return None
    return trees.get_manager(device.index or 0, create_if_none_exists=False)


def guarding_outputs_of(graphs: Any, refusal: Exception) -> Any:
    """A context in which a replay raises, if anything still holds an output of those CUDA graphs."""
    is_held = graphs is not None and graphs.current_node and list(graphs.current_node.path_live_weakrefs())
    return patch.object(graphs, "_run", side_effect=refusal) if is_held else contextlib.nullcontext()


def keeping_math_attention() -> Any:
    """A context in which `sdpa_kernel` cannot switch off the one kernel that takes every dtype and device."""
    return patch.object(torch._C, "_set_sdp_use_math", lambda is_on: None, create=True)


@contextlib.contextmanager
def never_compiling() -> Iterator[None]:
    """As `compiling(False)`, and nothing inside can switch it back on."""
    with compiling(False), patch.object(
        torch.compiler, "set_stance", lambda stance: contextlib.nullcontext()
    ):
        yield


def compile_backend(name: str) -> Callable[..., Any]:
    return importlib.import_module("torch._dynamo").lookup_backend(name)


def copy_of_graph(graph: Any) -> Any:
    """A copy of an FX graph module that shares the original's weights."""
    return torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))


def is_op(value: Any) -> bool:
    """Whether it is an op as `torch.ops` or `torch.library.custom_op` gives it."""
    return type(value).__name__ in ("OpOverload", "OpOverloadPacket", "CustomOpDef")


def name_of(function: Any) -> str:
    own = function._name if type(function).__name__ == "CustomOpDef" else getattr(function, "__name__", None)
    return own or type(function).__name__
