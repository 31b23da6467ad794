"""Sets torch's global switches for one side, and puts every one of them back."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Callable, Iterator

import torch
import torch.backends.cudnn

from ..base import compat, devices
from ..protocol.error_hints import unknown_choice
from ..protocol.errors import SetupError
from ..protocol.executions import EXECUTIONS
from ..protocol.formats import AS_BUILT, TF32_UNIT
from ..protocol.schema import Compile, Setup
from . import attention, tf32

with suppress(ImportError):  # torch 1.3 has it, but does not import it
    import torch.backends.mkldnn

ATTENTION_BACKENDS = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
CPU_ATTENTION_BACKENDS = ("math", "flash")
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
REDUCTION_FLAGS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
# A variable or a model file may set these too.
_TUNING_OPTIONS = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")


@contextmanager
def applied(setup: Setup) -> Iterator[list[str]]:
    """Set the switches for a while. Yields a note on each that matters here and could not be set."""
    wanted = {key: getattr(setup, key) for key in ("threads", "mkldnn", "legacy_executor")}
    wanted.update(vars(setup.determinism))
    wanted = {key: value for key, value in wanted.items() if value is not None}
    if "attention_backend" in wanted:
        _check_attention_backend(wanted["attention_backend"], _device_type(setup))
    notes = []
    if "cublas_workspace" in wanted and _too_late_for_workspace(wanted["cublas_workspace"], setup):
        notes.append(f"CUDA has already run in this process, so it may ignore a new {CUBLAS_WORKSPACE}.")

    with compat.flags_unfrozen(), ExitStack() as undo:
        for key, value in wanted.items():
            if not SETTERS[key](value, undo) and _absence_matters(key, value, setup):
                notes.append(f"torch {torch.__version__} has no switch for {key}={value}; it was left out.")
        if EXECUTIONS[setup.execution].uses_inductor and "deterministic_algorithms" in wanted:
            is_fixed = wanted["deterministic_algorithms"] and not _asks_for_tuning(setup.compile)
            _set_attribute(compat.inductor_config(), "deterministic", is_fixed, undo)
        if wanted.get("deterministic_algorithms") and _device_type(setup) != "cpu":
            undo.enter_context(attention.repeatable_backward())
        with compat.flags_unfrozen():  # or an import in here could freeze them before they are put back
            yield notes


def current_values() -> dict[str, Any]:
    """What torch reports right now, under the config's names. None where this release has no such switch."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = [
        name for name, own in ATTENTION_BACKENDS.items() if getattr(cuda, f"{own}_sdp_enabled", bool)()
    ]
    return {
        "threads": torch.get_num_threads(),
        "mkldnn": getattr(getattr(torch.backends, "mkldnn", None), "enabled", None),
        "legacy_executor": _uses_legacy_executor(),
        "cudnn_enabled": cudnn.enabled,
        "cudnn_deterministic": cudnn.deterministic,
        "cudnn_benchmark": cudnn.benchmark,
        "deterministic_algorithms": getattr(torch, "are_deterministic_algorithms_enabled", lambda: None)(),
        "cublas_workspace": os.environ.get(CUBLAS_WORKSPACE),
        "conv_tf32": tf32.allowed("conv"),
        "rnn_tf32": tf32.allowed("rnn"),
        "matmul_tf32": tf32.allowed("matmul"),
        "reduced_precision_reduction": tf32.flag(getattr(cuda, "matmul", None), REDUCTION_FLAGS[0]),
        "attention_backend": ",".join(attention) or None,
    }


def narrowed_by_switches(setup: Setup) -> dict[str, float]:
    """The op families that may use TF32 on this device right now, with its unit round-off."""
    applies = setup.dtype in ("float32", AS_BUILT) and devices.of(torch.device(setup.device)).has_tf32
    return dict.fromkeys(tf32.families(), TF32_UNIT) if applies else {}


def overruled(setup: Setup, before: dict[str, Any]) -> list[str]:
    """Notes on the switches that have changed from `before`, and that `applied` will set again."""
    now = current_values()
    return [
        f"The model's code sets {key}={now[key]} as it loads, and determinism.{key}={wanted} overrules that."
        for key, wanted in vars(setup.determinism).items()
        if wanted is not None and now[key] != before[key]
    ]


def _asks_for_tuning(compile: Compile) -> bool:
    """Whether the job wants autotuning. A deterministic Inductor would skip the kernels that it picks."""
    options = [name for name, value in compile.options.items() if value]
    options += [name for name in _TUNING_OPTIONS if tf32.flag(compat.inductor_config(), name)]
    return any("autotune" in name or "tuning" in name for name in (compile.mode or "", *options))


def _device_type(setup: Setup) -> str:
    return setup.device.partition(":")[0]


def _absence_matters(key: str, value: Any, setup: Setup) -> bool:
    """A release that lacks a switch mostly lacks the feature too, which is as good as switching it off."""
    device = _device_type(setup)
    if key == "mkldnn":
        return device == "cpu" and not value
    if key in ("conv_tf32", "matmul_tf32"):
        return device == "cuda" and value
    if key == "reduced_precision_reduction":
        return (
            device == "cuda"
            and not value
            and bool({setup.dtype, setup.autocast} & {"float16", "bfloat16", AS_BUILT})
        )
    return bool(value)


def _check_attention_backend(name: str, device: str) -> None:
    if name not in ATTENTION_BACKENDS:
        raise unknown_choice("attention_backend", name, ATTENTION_BACKENDS)
    if device == "cpu" and name not in CPU_ATTENTION_BACKENDS:
        raise SetupError(
            f"The CPU has no attention_backend={name}. Use {' or '.join(CPU_ATTENTION_BACKENDS)}."
        )


def _too_late_for_workspace(value: str, setup: Setup) -> bool:
    if _device_type(setup) != "cuda" or os.environ.get(CUBLAS_WORKSPACE) == value:
        return False
    return getattr(torch.cuda, "is_initialized", bool)() and torch.cuda.max_memory_allocated() > 0


# Each setter leaves in `undo` the way back, and returns whether this release has the switch.


def _set_attribute(owner: Any, name: str, value: Any, undo: ExitStack) -> bool:
    before = tf32.flag(owner, name)
    if before is None:
        return False
    undo.callback(setattr, owner, name, before)
    setattr(owner, name, value)
    return True


def _set_threads(count: int, undo: ExitStack) -> bool:
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(count)
    return True


def _set_legacy_executor(wanted: bool, undo: ExitStack) -> bool:
    for switch in compat.profiling_executor_switches() if wanted else ():
        undo.callback(switch, switch(False))
    return True


def _uses_legacy_executor() -> bool:
    switches = compat.profiling_executor_switches()
    if not switches:
        return True
    profiling = switches[0](False)  # there is no getter
    switches[0](profiling)
    return not profiling


def _set_deterministic_algorithms(wanted: bool, undo: ExitStack) -> bool:
    # Before 1.11, an op with no deterministic kernel could only raise, which would look like a crash.
    if not hasattr(torch, "set_deterministic_debug_mode"):
        return False
    # The same flag as use_deterministic_algorithms(warn_only=True), which takes seconds to import Inductor.
    undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    torch.set_deterministic_debug_mode("warn" if wanted else "default")
    # Filling every new tensor with NaN costs a pass over it, and is not what the user's own runs do.
    _set_attribute(getattr(torch.utils, "deterministic", None), "fill_uninitialized_memory", False, undo)
    return True


def _set_cublas_workspace(value: str, undo: ExitStack) -> bool:
    if CUBLAS_WORKSPACE in os.environ:
        undo.callback(os.environ.update, {CUBLAS_WORKSPACE: os.environ[CUBLAS_WORKSPACE]})
    else:
        undo.callback(os.environ.pop, CUBLAS_WORKSPACE, None)
    os.environ[CUBLAS_WORKSPACE] = value
    return True


def _set_reduced_precision_reduction(wanted: bool, undo: ExitStack) -> bool:
    matmul = getattr(torch.backends.cuda, "matmul", None)
    flags = [flag for flag in REDUCTION_FLAGS if tf32.flag(matmul, flag) is not None]
    for flag in flags:
        # Where there is a split-K flag, a plain bool also switches that on.
        without_split_k = tf32.flag(matmul, f"{flag}_split_k") is False
        undo.callback(setattr, matmul, flag, (False, False) if without_split_k else getattr(matmul, flag))
        setattr(matmul, flag, wanted)
    if not wanted:
        _set_attribute(matmul, "allow_fp16_accumulation", False, undo)
    return bool(flags)


def _set_attention_backend(wanted: str, undo: ExitStack) -> bool:
    cuda = torch.backends.cuda
    present = {name: own for name, own in ATTENTION_BACKENDS.items() if hasattr(cuda, f"enable_{own}_sdp")}
    if wanted not in present:
        return False
    for name, own in present.items():
        enable = getattr(cuda, f"enable_{own}_sdp")
        undo.callback(enable, getattr(cuda, f"{own}_sdp_enabled")())
        enable(name == wanted)
    return True


SETTERS: dict[str, Callable[[Any, ExitStack], bool]] = {
    "threads": _set_threads,
    "mkldnn": partial(_set_attribute, getattr(torch.backends, "mkldnn", None), "enabled"),
    "legacy_executor": _set_legacy_executor,
    # One at a time, as cudnn.flags() would reset those that it is not given.
    "cudnn_enabled": partial(_set_attribute, torch.backends.cudnn, "enabled"),
    "cudnn_deterministic": partial(_set_attribute, torch.backends.cudnn, "deterministic"),
    "cudnn_benchmark": partial(_set_attribute, torch.backends.cudnn, "benchmark"),
    "deterministic_algorithms": _set_deterministic_algorithms,
    "cublas_workspace": _set_cublas_workspace,
    "conv_tf32": tf32.set_for_cudnn,
    "matmul_tf32": tf32.set_for_matmul,
    "reduced_precision_reduction": _set_reduced_precision_reduction,
    "attention_backend": _set_attention_backend,
}
