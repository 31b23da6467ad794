"""Each value of the key `execution`, and all that depends on it.

The driver reads these too, so each `convert` imports torch for itself.
"""

from __future__ import annotations

import inspect
import itertools
import re
import types
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence, Tuple

from . import runtimes
from .error_hints import require
from .errors import SetupError
from .schema import Setup

_entries = itertools.count()
_MODES_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}

Example = Callable[[], Tuple[Any, Any]]  # gives copies of a call's args and kwargs


class Execution:
    sees_ops = False  # whether the module runs as written, so that each of its ops can be watched
    has_backward = True
    keeps_shapes = False  # its programs take no keywords, and are rebuilt for other input shapes
    draws = "no_dropout"  # how far it can share random draws: see `draw_sharing`
    uses_inductor = False

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        raise NotImplementedError

    def source(self, setup: Setup) -> str:
        """An expression that converts `module` in a reproducer."""
        raise NotImplementedError

    def definitions(self) -> str:
        """The lines that its `source` needs before it."""
        return ""

    def warm_up_runs(self, setup: Setup) -> int:
        """How many runs the program needs before it takes its final form."""
        return 0

    def outside_backend(self, setup: Setup) -> str | None:
        """The name of the compiler that it hands its graphs to, unless that is one of torch's own."""
        return None


class Eager(Execution):
    sees_ops = True
    draws = "replayed"

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        return module

    def source(self, setup: Setup) -> str:
        return "module"


class _TorchScript(Execution):
    def warm_up_runs(self, setup: Setup) -> int:
        return 3  # it profiles first, and optimises on its third run


class Script(_TorchScript):
    draws = "no_layers"

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        import torch

        return torch.jit.script(module)

    def source(self, setup: Setup) -> str:
        return "torch.jit.script(module)"


class Trace(_TorchScript):
    keeps_shapes = True

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        import torch

        options: dict[str, Any] = {"check_trace": False}
        if "strict" in inspect.signature(torch.jit.trace).parameters:
            options["strict"] = False  # admits dict outputs
        args, kwargs = example()
        if not kwargs:
            return torch.jit.trace(module, args, **options)
        named = dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
        return torch.jit.trace(module, example_kwarg_inputs=named, **options)

    def source(self, setup: Setup) -> str:
        return "lambda *args: torch.jit.trace(module, tuple(a.clone() for a in args), strict=False)(*args)"


class Compiled(Execution):
    uses_inductor = True

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        import torch

        return torch.compile(_entry_to(module), **_compile_arguments(setup))

    def source(self, setup: Setup) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in _compile_arguments(setup).items())
        return f"torch.compile(module{arguments})"

    def warm_up_runs(self, setup: Setup) -> int:
        given = _compile_arguments(setup)  # either may turn on CUDA graphs, which record first
        return 2 if "mode" in given or "triton.cudagraphs" in given.get("options", ()) else 0

    def outside_backend(self, setup: Setup) -> str | None:
        name = setup.compile.backend
        return None if re.fullmatch("inductor|cudagraphs|(aot_)?eager.*", name) else name


def _compile_arguments(setup: Setup) -> dict[str, Any]:
    """The keyword arguments for `torch.compile`, without those that are unset."""
    given = {name: value for name, value in vars(setup.compile).items() if value and name != "dynamic"}
    if setup.compile.dynamic is not None:
        given["dynamic"] = setup.compile.dynamic
    if given["backend"] == "inductor" and "options" in given:
        given["options"] = _dotted(given["options"])
    return given


def without_graphs(setup: Setup) -> Setup:
    """The set-up without CUDA graphs, for single layers: a graph's replay overwrites its earlier outputs."""
    given = replace(
        setup.compile, mode=_MODES_WITHOUT_GRAPHS.get(setup.compile.mode or "", setup.compile.mode)
    )
    if given.backend == "inductor":
        given.options = {n: value for n, value in _dotted(given.options).items() if n != "triton.cudagraphs"}
    elif given.backend == "cudagraphs":
        given.backend = "aot_eager"
    return replace(setup, compile=given)


def _dotted(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Inductor's options have dots in their names, which a config reads as nesting."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        is_section = isinstance(value, dict) and value and not prefix
        flat.update(_dotted(value, f"{name}.") if is_section else {prefix + name: value})
    return flat


class Exported(Execution):
    """A program of `torch.export`'s, and one of the functions in `runtimes.py` to run it."""

    has_backward = False
    keeps_shapes = True

    def __init__(self, runtime: Callable[[Any, Any], Any], needs: Sequence[str] = ()) -> None:
        self._runtime, self._needs = runtime, needs
        self.uses_inductor = runtime is runtimes.with_aot_inductor

    def build(self, exported: Any, device: Any) -> Callable[..., Any]:
        for package in self._needs:
            require(package, "This execution", " ".join(self._needs))
        return self._runtime(exported, device)

    def convert(self, module: Any, setup: Setup, example: Example) -> Callable[..., Any]:
        import torch

        exported = torch.export.export(module, *example())
        if module.training and self._runtime is not runtimes.with_torch:
            changed = list(exported.run_decompositions({}).graph_signature.buffers_to_mutate.values())
            if changed:
                raise SetupError(
                    f"execution={setup.execution} keeps the model's buffers to itself, so the change to "
                    f"`{changed[0]}` in train mode cannot be checked. Set mode=eval."
                )
        return self.build(exported, torch.device(setup.device))

    def source(self, setup: Setup) -> str:
        program = f"{self._runtime.__name__}(torch.export.export(module, args, kwargs), torch.device(DEVICE))"
        return f"lambda *args, **kwargs: {program}(*args, **kwargs)"

    def definitions(self) -> str:
        return f"from typing import Any\n\n\n{inspect.getsource(self._runtime)}\n\n"


EXECUTIONS: dict[str, Execution] = {
    "eager": Eager(),
    "script": Script(),
    "trace": Trace(),
    "compile": Compiled(),
    "export": Exported(runtimes.with_torch),
    "aot_inductor": Exported(runtimes.with_aot_inductor),
    "onnxruntime": Exported(runtimes.with_onnxruntime, needs=("onnxruntime", "onnxscript")),
}


def avoids_cudnn_attention(setup: Setup) -> bool:
    """Whether to keep cuDNN's attention off. Recent GPUs prefer it, and its backward pass is not repeatable.

    It is left out only of an eager model, where the check of the usual kernels then covers it.
    """
    is_asked = setup.determinism.deterministic_algorithms and setup.determinism.attention_backend is None
    return bool(is_asked) and setup.device != "cpu" and EXECUTIONS[setup.execution].sees_ops


def _entry_to(module: Any) -> Callable[..., Any]:
    """A function that calls the module, with a code object of its own.

    Dynamo keeps its state by code object, and all of torch's layers enter it through one. After eight
    variants, or one layer with no ops, it would run every later layer or model eagerly without a word.
    """

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"layer_{next(_entries)}")
    return types.FunctionType(code, entry.__globals__, closure=entry.__closure__)
