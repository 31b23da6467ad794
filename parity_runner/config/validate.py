"""Checks a job's values and gives each one spelling. The Python API comes here too, so there is no Hydra."""

import copy
import difflib
import math
import numbers
import os
import re
import shutil
from collections.abc import Collection, Mapping
from typing import Any

from ..verdicts import VERDICTS
from ..worker.protocol.executions import EXECUTIONS
from ..worker.protocol.formats import AS_BUILT
from ..worker.protocol.layout_names import GRADIENT_LAYOUTS, INPUT_LAYOUTS, OF_INPUT
from ..worker.protocol.ports import FOREIGN_SOURCES
from ..worker.protocol.ranks import SCHEMES
from ..worker.protocol.schema import Data, Job, Model, Optimizer, Override, Setup, Tolerance
from .catalog import BUILTIN_MODELS, torchvision_models

DTYPES = ("float32", "float64", "float16", "bfloat16")
POLICIES = ("calibrated", "bitwise", "assert_close", "absolute")
MODEL_SOURCES = ("torchvision", "builtin", "file", "timm", "hf", "target", "op", *FOREIGN_SOURCES)
OPTIMIZERS = ("none", "sgd", "adam", "adamw", "file", "target")

# Far above real use: they turn a slip of the finger into a message, not a full disk or a week's wait.
MAX_BATCH_SIZE = 1_000_000
MAX_IMAGE_SIZE = 16_384
MAX_SEQUENCE_LENGTH = 1_000_000
MAX_REPEATS = 10_000
MAX_STEPS = 1_000_000
MAX_RANKS = 64
MAX_THREADS = 4_096
MAX_SEED = 2**32 - 1  # the largest that every generator takes
MAX_TIMEOUT_S = 1_000_000
MAX_TRACE_GB = 100_000

_DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}
_MODE_SPELLINGS = {"training": "train", "evaluation": "eval", "inference": "eval"}
_EXECUTION_SPELLINGS = {
    "torchscript": "script",
    "jit": "script",
    "compiled": "compile",
    "aoti": "aot_inductor",
    "onnx": "onnxruntime",
}
_FORMAT_SPELLINGS = {"contiguous_format": "contiguous", "nchw": "contiguous", "nhwc": "channels_last"}
_PORT_FILES = {
    "arrays": "an .npz or .safetensors file, or a folder of .npy files",
    "onnx": "an ONNX file",
    "jax": "a Python file whose build() returns (function, weights)",
}
# The keys that only a torch model can obey.
_NOT_FOR_PORTS = (
    *("execution", "micro_batches", "memory_format", "steps", "loss_scale", "share_weights", "input_layout"),
    *("gradient_layout", "check_overwrites", "save_trace", "load_trace", "export_recorder", "ranks"),
)
# The keys that need one process, and what to do in their place.
_NOT_FOR_RANKS = {
    "execution": " Compile the model in its parallelize().",
    "micro_batches": " Accumulate gradients in the step that its parallelize() returns.",
    **dict.fromkeys(("check_overwrites", "save_trace", "load_trace", "export_recorder"), ""),
}
_NOT_FOR_GENERATION = {
    "execution": " Compile the model's forward in a model file's build().",
    **dict.fromkeys(("micro_batches", "ranks", "steps", "check_overwrites"), ""),
    **dict.fromkeys(("save_trace", "load_trace", "export_recorder"), ""),
}
# Arguments of generate()
_SET_BY_US = (
    "max_new_tokens",
    "max_length",
    "return_dict_in_generate",
    "output_logits",
    "logits_processor",
    "max_time",
)
_SEARCHES = (
    *("num_beams", "penalty_alpha", "guidance_scale", "prompt_lookup_num_tokens", "assistant_early_exit"),
    *("dola_layers", "custom_generate"),
)
_NOTHING = ("none", "null", "false", "off", "no", "")  # YAML reads `off` and `no` as false


class ConfigError(ValueError):
    """A key or value that cannot be used. The message is for the user, and complete without a traceback."""


def checked(job: Job) -> Job:
    """A copy of the job with canonical spellings and absolute paths. Raises ConfigError for a bad value."""
    job = copy.deepcopy(job)
    job.save_batch = _path("save_batch", job.save_batch)
    if not (job.save_batch and job.reference.model):  # which needs only the reference
        _check_model(job.model, "model")
    if job.model.rename:
        raise ConfigError("model.rename has no effect: the map of names goes in reference.model.rename.")
    if job.reference.model is not None:
        _check_model(job.reference.model, "reference.model")
        job.reference.model.rename = _checked_rename(job.reference.model.rename)
    _check_data(job.data)
    _check_setup(job, "")
    _check_setup(job.reference, "reference.")
    if job.model.source == "op":  # each release has other samples
        job.reference.python = job.reference.python or job.python
    _check_tolerance(job.tolerance)
    _check_generation(job)
    _check_port(job)
    _check_ranks(job)
    _check_training(job)
    job.end_to_end = job.end_to_end or job.tolerance.policy in ("absolute", "budget")  # which judge by it
    for setup in (job, job.reference):
        if job.backward and not EXECUTIONS[setup.execution].has_backward:
            raise ConfigError(f"execution={setup.execution} has no backward pass, so set backward=false.")

    if job.batch_size is not None:
        job.batch_size = _whole("batch_size", job.batch_size, 1, MAX_BATCH_SIZE)
    if job.image_size is not None:
        job.image_size = _whole("image_size", job.image_size, 1, MAX_IMAGE_SIZE)
    job.input_scale = _positive("input_scale", job.input_scale, math.inf)
    layout, of, name = job.input_layout.partition(OF_INPUT)
    job.input_layout = _choice("input_layout", layout, INPUT_LAYOUTS) + (of + name if name else "")
    job.gradient_layout = _choice("gradient_layout", job.gradient_layout, GRADIENT_LAYOUTS)
    job.seed = _whole("seed", job.seed, 0, MAX_SEED)
    job.repeats = _whole("repeats", job.repeats, 1, MAX_REPEATS)
    job.timeout = _positive("timeout", job.timeout, MAX_TIMEOUT_S)
    job.max_trace_gb = _positive("max_trace_gb", job.max_trace_gb, MAX_TRACE_GB)
    job.mode = _choice("mode", job.mode, ("train", "eval"), _MODE_SPELLINGS)
    job.derivatives = _optional_choice("derivatives", job.derivatives, ("custom", "all", "none")) or "none"
    job.derivatives_exempt = _names("derivatives_exempt", job.derivatives_exempt)
    job.keep = _names("keep", job.keep)

    job.save_trace = _path("save_trace", job.save_trace)
    job.load_trace = _path("load_trace", job.load_trace)
    job.export_recorder = _path("export_recorder", job.export_recorder)
    for key in ("save_trace", "export_recorder"):
        if job.load_trace and getattr(job, key):
            raise ConfigError(f"load_trace judges a kept trace and records none, so it cannot go with {key}.")
    return job


def suggestion(word: str, choices: Collection[str], spellings: Mapping[str, str] | None = None) -> str:
    """The sentences that follow a refusal: the nearest valid choice, and all of them where they are few."""
    known = {choice.lower(): choice for choice in choices} | dict(spellings or {})
    few = len(choices) <= 10
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.6 if few else 0.5)
    sentences = [f"Did you mean {known[nearest[0]]}?"] if nearest else []
    if few:
        sentences.append(f"The choices are {', '.join(choices)}.")
    return " ".join(sentences or ["`python -m parity_runner --help` lists the choices."])


def _check_model(model: Model, key: str) -> None:
    if model.source == "live":  # a module that the Python API was handed
        return
    if model._target_:
        model.source, model.name = "target", None
    elif model.source == "torchvision" and model.name is None and model.path:
        model.source = "file"
    model.source = _choice(f"{key}.source", model.source, MODEL_SOURCES)

    # A sweep over several models sets model.path for all of them.
    model.path = _path(f"{key}.path", model.path) if model.source in ("file", *FOREIGN_SOURCES) else None
    if model.source in FOREIGN_SOURCES:
        if model.path is None:
            raise ConfigError(f"{key}={model.source} needs {key}.path=, {_PORT_FILES[model.source]}.")
    elif model.source == "file":
        if model.path is None:
            raise ConfigError(f"{key}=file needs {key}.path=FILE.py, which defines build() and inputs().")
    elif model.source == "target":
        if not model._target_:
            raise ConfigError(f"{key}=target needs {key}._target_=, the dotted path of a constructor.")
    elif not model.name:
        raise ConfigError(f"{key}={model.source} needs {key}.name=, the model's name.")
    elif model.source in ("timm", "hf"):
        if os.path.isdir(os.path.expanduser(model.name)):
            model.name = _path(f"{key}.name", model.name)
    elif model.source != "op":
        model.name = _choice(key, model.name, (*BUILTIN_MODELS, *torchvision_models()))
        model.source = "builtin" if model.name in BUILTIN_MODELS else "torchvision"

    if model.weights is not None and _is_weights_file(model):
        model.weights = _path(f"{key}.weights", model.weights)
    if model.input_shape is not None:
        model.input_shape = [_whole(f"{key}.input_shape", size, 1, 2**31) for size in model.input_shape]
    model.sequence_length = _whole(f"{key}.sequence_length", model.sequence_length, 1, MAX_SEQUENCE_LENGTH)


def _checked_rename(rename: Any) -> dict[str, str | list[str]]:
    """The map with all names as text. A Sequential's child `0` may have been read as a number."""
    if not isinstance(rename, Mapping):
        raise ConfigError(f"reference.model.rename={rename} is not valid: it must be a map of names.")
    checked: dict[str, str | list[str]] = {}
    for name, value in rename.items():
        parts = value if isinstance(value, list) else [value]
        if not parts or not all(type(part) in (str, int) for part in parts):
            raise ConfigError(
                f"reference.model.rename.{name}={value} is not valid: it must be a name, "
                "or a list of names such as [q,k,v]."
            )
        checked[str(name)] = [str(part) for part in parts] if len(parts) > 1 else str(parts[0])
    return checked


def _is_weights_file(model: Model) -> bool:
    """Whether `weights` is a path, rather than a name such as DEFAULT or ResNet18_Weights.IMAGENET1K_V1."""
    weights = str(model.weights)
    return os.path.exists(weights) or not re.fullmatch(r"(\w+_Weights\.)?\w+", weights)


def _check_data(data: Data) -> None:
    data.source = _choice("data.source", data.source, ("random", "images", "mnist", "tensors", "text"))
    data.path = None if data.source == "random" else _path("data.path", data.path)
    if data.source != "random" and data.path is None:
        raise ConfigError(f"data={data.source} needs data.path=, where the data lies.")


def _check_setup(setup: Setup, side: str) -> None:
    setup.device = _device(f"{side}device", setup.device)
    setup.dtype = _choice(f"{side}dtype", setup.dtype, (*DTYPES, AS_BUILT), _DTYPE_SPELLINGS)
    setup.autocast = _optional_choice(
        f"{side}autocast", setup.autocast, ("bfloat16", "float16"), _DTYPE_SPELLINGS
    )
    setup.execution = _choice(f"{side}execution", setup.execution, tuple(EXECUTIONS), _EXECUTION_SPELLINGS)
    setup.memory_format = _choice(
        f"{side}memory_format", setup.memory_format, ("contiguous", "channels_last"), _FORMAT_SPELLINGS
    )
    setup.micro_batches = _whole(f"{side}micro_batches", setup.micro_batches, 1, MAX_BATCH_SIZE)
    if setup.threads is not None:
        setup.threads = _whole(f"{side}threads", setup.threads, 1, MAX_THREADS)
    setup.python = _interpreter(f"{side}python", setup.python)
    setup.imports = _names(f"{side}imports", setup.imports)
    setup.env = _variables(f"{side}env", setup.env)
    if setup.compile.mode and setup.compile.options:
        raise ConfigError(f"torch.compile takes {side}compile.mode or {side}compile.options, and not both.")

    switches = setup.determinism
    switches.attention_backend = _optional_choice(
        f"{side}determinism.attention_backend",
        switches.attention_backend,
        ("math", "flash", "efficient", "cudnn"),
    )
    if switches.cublas_workspace is not None and not re.fullmatch(r"(:\d+:\d+)+", switches.cublas_workspace):
        raise ConfigError(
            f"{side}determinism.cublas_workspace={switches.cublas_workspace} is not of the form "
            ":SIZE:COUNT. The deterministic ones are :4096:8 and :16:8."
        )


def _check_generation(job: Job) -> None:
    generate = job.generate
    if generate.tokens is None:  # as in one job of a sweep
        return
    generate.tokens = _whole("generate.tokens", generate.tokens, 1, MAX_SEQUENCE_LENGTH)
    job.mode, job.backward, job.derivatives = "eval", False, "none"
    unusable = [key for key in _NOT_FOR_GENERATION if getattr(job, key) != getattr(Job(), key)]
    unusable += ["optimizer"] * job.has_optimizer + ["reference.micro_batches"] * (
        job.reference.micro_batches > 1
    )
    unusable += [f"model={job.model.source}"] * (job.model.source in FOREIGN_SOURCES)
    unusable += ["reference.execution"] * (job.reference.execution != "eager")
    if unusable:
        hint = _NOT_FOR_GENERATION.get(unusable[0], "")
        raise ConfigError(f"{unusable[0]} cannot go with generate.tokens.{hint}")
    for name in generate.args.keys() & _SET_BY_US:
        raise ConfigError(f"generate.args.{name} cannot be set: generate.tokens decides that.")
    for name in (name for name in _SEARCHES if generate.args.get(name) not in (None, 1)):
        raise ConfigError(
            f"generate.args.{name} is not supported. Greedy search and sampling are, one token at a time."
        )


def _check_port(job: Job) -> None:
    source, other = job.model.source, job.reference.model
    if other and other.source in FOREIGN_SOURCES:
        raise ConfigError(
            f"reference.model={other.source} is not valid: the reference must be a torch model."
        )
    if source not in FOREIGN_SOURCES:
        return
    if other is None:
        raise ConfigError(
            f"model={source} needs the torch original as reference.model, such as reference.model.path=."
        )
    unusable = [key for key in _NOT_FOR_PORTS if getattr(job, key) != getattr(Job(), key)]
    unusable += ["optimizer"] * job.has_optimizer + ["model.weights"] * bool(job.model.weights)
    unusable += ["reference.model.rename"] * bool(other.rename) + ["reference.micro_batches"] * (
        job.reference.micro_batches > 1
    )
    if unusable:
        raise ConfigError(f"{unusable[0]} is for torch models, so it cannot go with model={source}.")
    job.backward, job.derivatives = job.backward and source == "jax", "none"


def _check_ranks(job: Job) -> None:
    job.ranks = _whole("ranks", job.ranks, 1, MAX_RANKS)
    job.parallel = _optional_choice("parallel", job.parallel, SCHEMES)
    if job.reference.ranks != 1 or job.reference.parallel:
        raise ConfigError(
            "The reference is one device, so reference.ranks and reference.parallel cannot be set."
        )
    if job.ranks == 1:
        return
    if job.model.source == "live":
        raise ConfigError("ranks starts processes that each build the model, so it needs the command line.")
    unusable = [key for key in _NOT_FOR_RANKS if getattr(job, key) != getattr(Job(), key)]
    if unusable:
        raise ConfigError(f"{unusable[0]} cannot go with ranks.{_NOT_FOR_RANKS[unusable[0]]}")


def _check_training(job: Job) -> None:
    job.steps = _whole("steps", job.steps, 1, MAX_STEPS)
    for key in ("clip_grad_norm", "loss_scale"):
        if getattr(job, key) is not None:
            setattr(job, key, _positive(key, getattr(job, key), math.inf))
    _check_optimizer(job.optimizer, "optimizer", job.model)
    _check_optimizer(job.reference.optimizer, "reference.optimizer", job.reference.model or job.model)
    job.optimizer.name = job.optimizer.name or "none"
    if job.load_trace:  # the trace says whether there is an optimizer
        return
    if not job.backward and (job.has_optimizer or job.loss_scale):
        key = "optimizer" if job.has_optimizer else "loss_scale"
        raise ConfigError(f"{key} needs gradients, so it cannot go with backward=false.")
    needing = {
        "clip_grad_norm": job.clip_grad_norm,
        "optimizer.args": job.optimizer.args,
        "reference.optimizer": job.reference.optimizer.args
        or job.reference.optimizer.name not in (None, "none"),
    }
    for key, is_set in needing.items():
        if is_set and not job.has_optimizer:
            raise ConfigError(f"{key} has no effect without an optimizer. Add one, such as optimizer=adamw.")
    if job.has_optimizer and job.reference.optimizer.name == "none":
        raise ConfigError("reference.optimizer=none leaves nothing to hold the candidate's updates against.")


def _check_optimizer(optimizer: Optimizer, key: str, model: Model) -> None:
    if optimizer._target_:
        optimizer.name = "target"
    elif optimizer.name is not None:
        optimizer.name = _choice(key, optimizer.name, OPTIMIZERS)
    if optimizer.name == "target" and not optimizer._target_:
        raise ConfigError(f"{key}=target needs {key}._target_=, the dotted path of an optimizer's class.")
    if optimizer.name == "file" and model.source != "file":
        raise ConfigError(f"{key}=file needs a model file that defines optimizer(model).")


def _check_tolerance(tolerance: Tolerance) -> None:
    _check_policy(tolerance, "tolerance")
    for index, override in enumerate(tolerance.overrides):
        _check_policy(override, f"tolerance.overrides.{index}")
    tolerance.max_kl = _positive("tolerance.max_kl", tolerance.max_kl, math.inf)
    tolerance.exempt = _names("tolerance.exempt", tolerance.exempt)
    fail_on = _names("tolerance.fail_on", tolerance.fail_on)
    tolerance.fail_on = [_choice("tolerance.fail_on", verdict, VERDICTS) for verdict in fail_on]


def _check_policy(rule: Tolerance | Override, key: str) -> None:
    inherits = isinstance(rule, Override)
    if not (inherits and rule.policy is None):
        rule.policy = _choice(f"{key}.policy", rule.policy, POLICIES if inherits else (*POLICIES, "budget"))
    if not (inherits and rule.scale is None):
        rule.scale = _positive(f"{key}.scale", rule.scale, math.inf)
    for name in ("rtol", "atol"):
        value = getattr(rule, name)
        if value is not None and not (_is_finite(value) and value >= 0):
            raise ConfigError(f"{key}.{name}={value} is not valid: it must be a number, 0 or more.")


def _spelt(value: Any) -> str:
    return str(value).strip().lower().removeprefix("torch.").replace("-", "_")


def _choice(
    key: str, value: Any, choices: Collection[str], spellings: Mapping[str, str] | None = None
) -> str:
    spellings = {word: choice for word, choice in (spellings or {}).items() if choice in choices}
    word = spellings.get(_spelt(value), _spelt(value))
    if word not in choices:
        raise ConfigError(f"{key}={value} is not valid. {suggestion(word, choices, spellings)}")
    return word


def _optional_choice(
    key: str, value: Any, choices: Collection[str], spellings: Mapping[str, str] | None = None
) -> str | None:
    return None if _spelt(value) in _NOTHING else _choice(key, value, choices, spellings)


def _whole(key: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ConfigError(f"{key}={value} is not valid: it must be a whole number from {least} to {most:,}.")
    return int(value)


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _positive(key: str, value: Any, most: float) -> float:
    if not (_is_finite(value) and 0 < value <= most):
        limit = "" if math.isinf(most) else f" and at most {most:,}"
        raise ConfigError(f"{key}={value} is not valid: it must be a number above 0{limit}.")
    return float(value)


def _names(key: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{key}={value} is not valid: it must be a list of names, such as [a,b].")
    return list(names)


def _variables(key: str, variables: Mapping[Any, Any]) -> dict[str, str]:
    """Environment variables as text. A null one is left unset, so that a sweep can try both ways."""
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise ConfigError(f"{key}.{name} is not valid: a variable's name has letters, digits and _.")
        if isinstance(value, dict | list) or "\0" in str(value):
            raise ConfigError(f"{key}.{name}={value!r} is not valid: a variable holds one piece of text.")
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in variables.items()
        if value is not None
    }


def _device(key: str, value: Any) -> str:
    """Only the form is checked: an outside backend adds its own device type when it is imported."""
    device = str(value).strip().lower()
    if device.partition(":")[0] == "gpu":
        raise ConfigError(f"{key}={value} is not a torch device. Did you mean cuda{device[3:]}, or mps?")
    if not re.fullmatch(r"[a-z_]\w*(:(0|[1-9]\d*))?", device):
        raise ConfigError(f"{key}={value} is not a torch device, such as cpu, cuda, cuda:1 or mps.")
    return device


def _path(key: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in os.fspath(value):
        raise ConfigError(f"{key}={value!r} is not a path.")
    # Links stay as they are: an environment's bin/python is a link to an interpreter that lacks its packages.
    return os.path.abspath(os.path.expanduser(value))


def _interpreter(key: str, value: Any) -> str | None:
    if isinstance(value, str) and not os.path.dirname(value) and not os.path.exists(value):
        value = shutil.which(value) or value
    path = _path(key, value)
    if path is None or not os.path.isdir(path):
        return path
    for inside in ("bin/python", "Scripts/python.exe", "python.exe", "python"):
        if os.path.isfile(os.path.join(path, inside)):
            return os.path.join(path, inside)
    raise ConfigError(f"{key}={value} is a folder, but not an environment's: it has no bin/python.")
