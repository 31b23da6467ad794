"""Scripts that show one culprit's fault with nothing of ours installed.

A set-up may come from someone else's trace, so each of its values is written as a literal.
"""

from pathlib import Path
from typing import Any, NamedTuple

from .wording import subscript
from .worker.protocol.executions import avoids_cudnn_attention
from .worker.protocol.formats import AS_BUILT, FORMATS
from .worker.protocol.keys import Key, Phase
from .worker.protocol.messages import CallScript, OpScript
from .worker.protocol.records import Description, TraceSummary
from .worker.protocol.schema import Setup

_HEAD = """{title!r}
# Exits with a status other than 0 while the fault is there. Its tensors are in the .npz file beside it.

import importlib
import os
import sys

{env}import numpy as np
import torch

{imports}DEVICE = {device!r}
saved = np.load(os.path.join(os.path.dirname(os.path.abspath(__file__)), {data!r}))


def tensor(name, dtype, shape, stride, offset):
    return torch.from_numpy(saved[name]).to(dtype).to(DEVICE).as_strided(shape, stride, offset).detach()


"""

_MODULE = """if not isinstance(model, torch.nn.Module):
    function, model = getattr(model, "apply", model), torch.nn.Module()
    model.forward = function
{mode}module = dict(model.named_modules())[{module!r}]
{cast}\
for name, value in list(module.named_parameters()) + list(module.named_buffers()):
    if "state." + name in saved and type(value.data) is torch.Tensor:
        value.data.copy_(torch.from_numpy(saved["state." + name]))
{prepare}module.to(DEVICE)
{rnns}program = {program}


def named(value, name=""):
    if isinstance(value, torch.Tensor):
        return {{name or "0": value}}
    if isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    found = {{}}
    for key, item in value.items() if isinstance(value, dict) else ():
        found.update(named(item, (name + "." + str(key)).lstrip(".")))
    return found


for _ in range({runs}):
    module.zero_grad()
    leaves = {{
{inputs}    }}
    # A leaf may not be overwritten in place, and a clone would lose an unusual layout.
    plain = [name for name, leaf in leaves.items() if leaf.is_contiguous() and not leaf.storage_offset()]
    inputs = {{name: leaf.clone() if name in plain else leaf for name, leaf in leaves.items()}}
    with torch.set_grad_enabled({grad_enabled}){autocast}:
        outputs = named(program({arguments}))
{backward}"""

_MODE = """if model.training != {training}:
    model.train({training})
"""

_CAST_MOST = """kept_wide = {kept!r}
for name, value in list(model.named_parameters()) + list(model.named_buffers()):
    if value.is_floating_point():
        value.data = value.data.to(getattr(torch, kept_wide.get(name, {dtype!r})))
"""

_TRAIN_RNNS = """for layer in module.modules():  # cuDNN's have no backward pass in eval mode
    if isinstance(layer, torch.nn.RNNBase):
        layer.training, layer.dropout = True, 0.0
"""

_BACKWARD = """    gradients = {{
{seeds}    }}
    names = [name for name in gradients if outputs[name].requires_grad]
    torch.autograd.backward([outputs[name] for name in names], [gradients[name] for name in names])
"""

_BOTH = """expected = torch.from_numpy(saved["expected"]).double()
actual = torch.zeros_like(expected) if actual is None else actual.detach().cpu().double()
if actual.shape != expected.shape:
    sys.exit("expected shape %s, actual shape %s" % (tuple(expected.shape), tuple(actual.shape)))
"""
_FLATTENED = "expected, actual = expected{part}.reshape(-1), actual{part}.reshape(-1)\n"

_EQUAL = """differing = int((expected != actual).sum())
print("expected %s, actual %s" % (expected[:8].tolist(), actual[:8].tolist()))
print("%d of %d elements differ" % (differing, len(expected)))
sys.exit(1 if differing else 0)
"""

_CLOSE = """lost_infinity = (expected.abs() == float("inf")) & (actual != expected)
one_sided = int((((expected != expected) != (actual != actual)) | lost_infinity).sum())
if one_sided:
    sys.exit("%d of %d elements are NaN or infinite on one side only" % (one_sided, len(expected)))
ordinary = expected.abs() < 1e30
expected, actual = expected[ordinary], actual[ordinary]
error, norm = actual - expected, {size!r} * len(expected) ** 0.5
elementwise = error.abs() / (expected.abs() + {typical!r})
worst = int(elementwise.argmax())
print("expected %r, actual %r at the worst element" % (float(expected[worst]), float(actual[worst])))
checks = [
    ("worst element", float(elementwise.max()), {peak:.3g}),
    ("root mean square", float(error.norm()) / norm, {rms:.3g}),
    ("along the truth", abs(float(error.dot(expected))) / (float(expected.norm()) or 1) / norm, {bias:.3g}),
]
for name, found, allowed in checks:
    print("relative error, %s: %.3g (allowed %.3g)" % (name, found, allowed))
sys.exit(0 if all(found <= allowed for _, found, allowed in checks) else 1)
"""

_DIFFERENCES = """
def total():
    inputs = {{name: leaf.clone() for name, leaf in leaves.items()}}
    outputs = named(program({arguments}))
    return sum(float((outputs[name].detach().double() * gradients[name].double()).sum()) for name in names)


def difference(value, change):
    original, ends = value.data.clone(), []
    for sign in (1, -1):
        value.data.copy_(original + sign * change)
        ends.append(total())
    value.data.copy_(original)
    return (ends[0] - ends[1]) / 2


torch.manual_seed(0)
errors = []
for name, value in list(leaves.items()) + list(module.named_parameters()):
    for _ in range(5 if value.requires_grad else 0):
        direction = torch.randn_like(value) * (float(value.data.abs().mean()) or 1)
        terms = direction * (0 if value.grad is None else value.grad)
        actual = float(terms.sum())
        # One of the steps is short enough to miss kinks, and long enough to outweigh rounding.
        expected = min((difference(value, direction * h) / h for h in {steps}), key=lambda d: abs(d - actual))
        errors.append(abs(actual - expected) / (max(float(terms.norm()), abs(expected)) or 1))
        print("derivative by %s: expected %r, actual %r" % (name, expected, actual))
print("largest relative error: %.3g (allowed {allowed:.3g})" % max(errors))
sys.exit(0 if max(errors) <= {allowed:.3g} else 1)
"""

_CUDA_FLAGS = {
    "cudnn_enabled": "cudnn.enabled",
    "cudnn_deterministic": "cudnn.deterministic",
    "cudnn_benchmark": "cudnn.benchmark",
    "conv_tf32": "cudnn.allow_tf32",
    "matmul_tf32": "cuda.matmul.allow_tf32",
}
_ATTENTION_FLAGS = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}


class FiniteDifferences(NamedTuple):
    steps: list[float]
    allowed: float


def write_reproducer(
    data: Path,
    script: OpScript | CallScript,
    module: str,
    phase: Phase,
    summary: TraceSummary,
    differences: FiniteDifferences | None = None,
) -> Path:
    """Write the script beside `data`, the file of its tensors.

    With `differences`, the script checks the gradients by finite differences, and not against stored values.
    """
    side = summary.side
    what = script.op if isinstance(script, OpScript) else f"The {phase} pass of {module or 'the model'}"
    text = script_head(what, data, side)
    # A model file may be what registers the faulty kernel.
    if side.recipe and (isinstance(script, CallScript) or summary.origin.job.model.source == "file"):
        text += side.recipe.strip() + "\n\n"
    text += _op_call(script) if isinstance(script, OpScript) else _module_call(script, module, summary)
    if differences:
        text += _DIFFERENCES.format(arguments=", ".join(script.arguments), **differences._asdict())
    elif script.check and not script.check.allowed:
        text += _BOTH + _FLATTENED.format(part="") + _EQUAL
    elif script.check:
        (size, typical, bulk), allowed = script.check.scales, script.check.allowed
        allowed = {**allowed, "peak": allowed["bulk" if bulk < typical else "peak"]}
        text += _BOTH + _FLATTENED.format(part=subscript(script.check.part) if script.check.part else "")
        text += _CLOSE.format(size=size, typical=bulk, **allowed)
    else:
        text += 'print("expected it to finish, and it did")\n'
    path = data.with_suffix(".py")
    path.write_text(text, encoding="utf-8")
    return path


def script_head(what: str, data: Path, side: Description) -> str:
    """The imports and switches, and a function that loads a tensor from `data`."""
    setup = side.setup
    title = f"{what} in {setup.dtype} on {setup.device}, with torch {side.environment['torch']}."
    imports = "".join(f"importlib.import_module({name!r})\n" for name in setup.imports)
    text = _HEAD.format(
        title=title,
        data=data.name,
        env=f"os.environ.update({setup.env!r})\n\n" if setup.env else "",
        imports=imports and imports + "\n",
        device=setup.device,
    )
    return text + _switches(setup, side.environment)


def _switches(setup: Setup, environment: dict[str, Any]) -> str:
    """`environment` has torch's own values, with null for a switch that the release lacks."""
    lines = []
    if setup.device == "lazy":
        lines += ["import torch._lazy.ts_backend", "torch._lazy.ts_backend.init()"]
    if setup.device.startswith("xla"):
        lines.append("import torch_xla")
    if not setup.mkldnn:
        lines.append("torch.backends.mkldnn.enabled = False")
    if setup.threads:
        lines.append(f"torch.set_num_threads({setup.threads!r})")
    if setup.legacy_executor:
        lines.append("torch._C._jit_set_profiling_executor(False)")
    if environment.get("cuda_capability"):
        values = {flag: getattr(setup.determinism, key) for key, flag in _CUDA_FLAGS.items()}
        lines += [f"torch.backends.{flag} = {value!r}" for flag, value in values.items() if value is not None]
        allowed = environment.get("reduced_precision_reduction")
        narrow = {"float16": "fp16", "bfloat16": "bf16"}.get(setup.autocast or setup.dtype)
        if narrow and allowed is not None:
            lines.append(
                f"torch.backends.cuda.matmul.allow_{narrow}_reduced_precision_reduction = {allowed!r}"
            )
    if environment.get("deterministic_algorithms"):
        lines.append('torch.set_deterministic_debug_mode("warn")')
    chosen = setup.determinism.attention_backend
    for name, flag in _ATTENTION_FLAGS.items() if chosen and environment.get("attention_backend") else ():
        lines.append(f"torch.backends.cuda.enable_{flag}_sdp({name == chosen})")
    if environment.get("cuda_capability") and avoids_cudnn_attention(setup):
        lines.append("torch.backends.cuda.enable_cudnn_sdp(False)")
    return "".join(f"{line}\n" for line in lines)


def _op_call(script: OpScript) -> str:
    arguments = "".join(f"    {argument},\n" for argument in script.arguments)
    if script.is_argument:
        call = f"arguments = [\n{arguments}]\ntorch.ops.{script.op}(*arguments)\n"
        return f"{call}actual = arguments[{script.index}]\n\n"
    index = "" if script.index is None else f"[{script.index}]"
    return f"actual = torch.ops.{script.op}(\n{arguments}){index}\n\n"


def _module_call(script: CallScript, module: str, summary: TraceSummary) -> str:
    setup, execution = summary.side.setup, summary.side.execution
    is_training = summary.origin.job.mode == "train"
    inputs = "".join(
        f"        {name!r}: {given.source}{'.requires_grad_()' if given.requires_grad else ''},\n"
        for name, given in script.inputs.items()
    )
    seeds = "".join(f"        {name!r}: {source},\n" for name, source in script.seeds.items())
    autocast = script.autocast or setup.autocast
    channels_last = "module.to(memory_format=torch.channels_last)\n"
    text = execution.definitions() + _MODULE.format(
        module=module,
        mode="" if summary.loaded.refuses_train else _MODE.format(training=is_training),
        cast=_cast(summary.side),
        prepare=channels_last if setup.memory_format == "channels_last" else "",
        rnns=_TRAIN_RNNS if summary.loaded.trains_rnns and not is_training else "",
        program=execution.source(setup),
        runs=execution.warm_up_runs(setup) + 1,
        inputs=inputs,
        grad_enabled=script.grad_enabled,
        autocast=f", torch.autocast(torch.device(DEVICE).type, dtype={_dtype(autocast)})" if autocast else "",
        arguments=", ".join(script.arguments),
        backward=_BACKWARD.format(seeds=seeds) if seeds else "",
    )
    return f"{text}\nactual = {_result(script.result, module)}\n" if script.result else text + "\n"


def _cast(side: Description) -> str:
    if side.setup.dtype == AS_BUILT:
        return ""
    if side.built_dtypes:
        return _CAST_MOST.format(kept=side.built_dtypes, dtype=side.setup.dtype)
    return f"module = module.to({_dtype(side.setup.dtype)})\n"


def _dtype(name: str) -> str:
    return f"torch.{name}" if name in FORMATS else f"getattr(torch, {name!r})"


def _result(key: Key, module: str) -> str:
    """The script's expression for the tensor that is wrong."""
    if key.role == "output":
        return f"outputs[{key.name!r}]"
    if key.role != "grad_output":
        return f"dict(module.named_buffers())[{key.name!r}]"
    tensor = key.differentiated
    if tensor.role == "input":
        return f"leaves[{tensor.name!r}].grad"
    return f"dict(module.named_parameters())[{tensor.name.removeprefix(f'{module}.')!r}].grad"
