"""torch's switches are set, reported and put back; devices are found or refused. No GPU is needed."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from parity_runner.worker.base import devices
from parity_runner.worker.protocol.errors import SetupError
from parity_runner.worker.protocol.runtimes import with_onnxruntime
from parity_runner.worker.protocol.schema import Compile, Determinism, Setup
from parity_runner.worker.setup import tf32
from parity_runner.worker.setup.environment import describe, resolve_device, versions
from parity_runner.worker.setup.switches import applied, current_values, narrowed_by_switches

STOCK = {field.name: None for field in fields(Determinism)}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def setup_with(determinism=None, **keys):
    return Setup(determinism=Determinism(**determinism or {}), **keys)


def in_new_process(script):
    """For what cannot be undone: registering a backend, or importing a module."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "backends")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, value) for key, default in asdict(Determinism()).items() if isinstance(default, bool)
          for value in (True, False)),
        ("cublas_workspace", ":16:8"),
        ("attention_backend", "math"),
    ],
)  # fmt: skip
def test_each_switch_is_set_alone_and_put_back(key, value):
    before = current_values()
    with applied(setup_with({**STOCK, key: value})) as notes:
        expected = {**before, key: value, **({"rnn_tf32": value} if key == "conv_tf32" else {})}
        assert (current_values(), notes) == (expected, [])
    assert current_values() == before


def test_everything_is_put_back_after_an_error():
    before = current_values()
    threads = before["threads"] + 1
    with pytest.raises(KeyError), applied(setup_with(threads=threads, mkldnn=False, legacy_executor=True)):
        inside = current_values()
        assert (inside["threads"], inside["mkldnn"], inside["legacy_executor"]) == (threads, False, True)
        raise KeyError
    assert current_values() == before
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_an_op_without_a_deterministic_kernel_warns_and_runs():
    with applied(setup_with()), pytest.warns(UserWarning, match="deterministic"):
        assert not torch.utils.deterministic.fill_uninitialized_memory
        assert torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)).tolist() == [1, 0]


@pytest.mark.parametrize("wanted", [True, False])
def test_both_tf32_apis_stay_readable(wanted):
    with applied(setup_with({"conv_tf32": wanted, "matmul_tf32": wanted})):
        assert torch.backends.cudnn.allow_tf32 is torch.backends.cuda.matmul.allow_tf32 is wanted
        assert torch.get_float32_matmul_precision() == ("high" if wanted else "highest")
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_a_callers_own_precision_is_overruled_and_put_back():
    with applied(setup_with()):  # puts back what this test sets
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.conv.fp32_precision = "tf32"
        with applied(setup_with()):
            assert tf32.families() == []
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
        assert (tf32.allowed("conv"), tf32.allowed("rnn")) == (True, False)


def test_a_global_fp32_precision_does_not_leak_into_strict():
    with torch.backends.flags(fp32_precision="tf32"):
        with applied(setup_with()):
            assert tf32.families() == []
        assert tf32.families() == ["conv", "matmul", "rnn"]
    assert not tf32.allowed("matmul")
    assert torch.backends.cudnn.allow_tf32  # torch.export reads this, and it raises while the APIs disagree


@pytest.mark.parametrize(
    ("switches", "families"),
    [
        ({}, []),
        ({"conv_tf32": True}, ["conv", "rnn"]),
        ({"conv_tf32": True, "cudnn_enabled": False}, []),
        ({"matmul_tf32": True}, ["conv", "matmul", "rnn"]),
    ],
)
def test_which_families_may_use_tf32(switches, families):
    with applied(setup_with(switches)):
        assert tf32.families() == families
        assert narrowed_by_switches(setup_with(switches)) == {}


@pytest.mark.parametrize(
    ("capability", "override", "exists"), [((8, 0), "", True), ((7, 5), "", False), ((9, 0), "0", False)]
)
def test_which_gpus_have_tf32(monkeypatch, capability, override, exists):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert devices.of(torch.device("cuda")).has_tf32 is exists


@pytest.mark.parametrize(("name", "message"), [("flsh", "Did you mean 'flash'"), ("cudnn", "CPU has no")])
def test_a_bad_attention_backend_is_refused(name, message):
    with pytest.raises(SetupError, match=message), applied(setup_with({"attention_backend": name})):
        pass


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"device": "cuda:63"}, "cuda:63 (is not available|does not exist)"),
        ({"device": "cuda:256"}, "out of range|Unknown device|has no device"),
        ({"device": "gpu"}, "Did you mean 'cuda'"),
        ({"device": "cdua:1"}, "Did you mean 'cuda'"),
        ({"device": "ocl:0"}, r"imports=\["),
        ({"device": "meta"}, "no values"),
        ({"device": "xla"}, "No module named 'torch_xla'"),
        ({"device": "hpu"}, "cannot be used"),
        ({"dtype": "float128"}, "has no float128"),
        ({"autocast": "float64"}, "autocast=float64 is not available on cpu"),
        ({"imports": ["no_such_backend"]}, "no_such_backend, which is not installed"),
    ],
)
def test_what_cannot_run_is_refused(keys, message):
    with pytest.raises(SetupError, match=message):
        resolve_device(setup_with(**keys))


def test_the_lazy_device_can_be_resolved_twice():
    device = resolve_device(setup_with(device="lazy"))
    assert resolve_device(setup_with(device="lazy")) == device
    assert (torch.ones(2).to(device) * 3).cpu().tolist() == [3, 3]


def test_the_description_is_flat_json_with_the_real_values():
    with applied(setup_with(mkldnn=False)):
        description = describe(setup_with())
    assert json.loads(json.dumps(description)) == description
    assert all(isinstance(value, str | int | None) for value in description.values())
    assert description.keys() >= {*STOCK, *versions(), "device_name", "cpu_capability", "cuda", "cudnn"}
    assert (description["mkldnn"], description["torch"]) == (False, torch.__version__)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="backends in Python came with torch 2.10")
def test_a_backend_written_in_python():
    found = in_new_process("""
import json, sys
from parity_runner.worker.protocol import errors
from parity_runner.worker.setup import environment, switches
from parity_runner.worker.protocol.schema import Setup
setup = Setup(device="toy", imports=["toy_backend"])
found = {"refused": []}
with switches.applied(setup):
    found["device"] = str(environment.resolve_device(setup))
    found["name"] = environment.describe(setup)["device_name"]
found["inductor"] = "torch._inductor" in sys.modules
for change in ({"device": "toy:1"}, {"dtype": "float64"}):
    try:
        environment.resolve_device(Setup(**{**vars(setup), **change}))
    except errors.SetupError as error:
        found["refused"].append(str(error))
print(json.dumps(found))
""")
    assert (found["device"], found["name"], found["inductor"]) == ("toy:0", "toy", False)
    assert "the last one is toy:0" in found["refused"][0]
    assert "cannot hold float64" in found["refused"][1]


@needs_cuda
def test_the_last_real_gpu_becomes_current():
    before, last = torch.cuda.current_device(), torch.cuda.device_count() - 1
    try:
        assert resolve_device(setup_with(device=f"cuda:{last}")).index == torch.cuda.current_device() == last
    finally:
        torch.cuda.set_device(before)


@needs_cuda
@pytest.mark.parametrize("wanted", [True, False])
def test_a_real_gpu_narrows_no_more_than_is_reported(wanted):
    on_gpu = setup_with({"conv_tf32": wanted, "matmul_tf32": wanted}, device="cuda")
    x = torch.randn(64, 64, 3, 3, device="cuda")
    operations = {
        "conv": lambda x: functional.conv2d(x, x),
        "matmul": lambda x: x.flatten(1) @ x.flatten(1).T,
    }
    with applied(on_gpu):
        narrowed = narrowed_by_switches(on_gpu)
        for family, operation in operations.items():
            exact = operation(x.double())
            assert (operation(x) - exact).norm() < 20 * narrowed.get(family, 2**-24) * exact.norm()
    assert wanted or not narrowed


@pytest.mark.parametrize(
    ("asked", "is_fixed"),
    [({}, True), ({"mode": "max-autotune"}, False), ({"options": {"max_autotune_gemm": True}}, False)],
)
def test_strict_leaves_inductor_the_tuning_that_was_asked_for(asked, is_fixed):
    from torch._inductor import config

    with applied(setup_with(execution="compile", compile=Compile(**asked))):
        assert config.deterministic == is_fixed


def test_so_it_does_where_a_variable_or_a_model_file_asks_for_it():
    from torch._inductor import config

    with config.patch(max_autotune=True), applied(setup_with(execution="compile")):
        assert not config.deterministic


def test_onnx_runtime_gets_the_device_and_the_tf32_switch_and_may_not_fall_back(monkeypatch):
    onnxruntime, asked = pytest.importorskip("onnxruntime"), []
    session = onnxruntime.InferenceSession

    def failing_to_start(model, options, providers):
        asked.extend(providers)
        return session(model, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", failing_to_start)
    exported = torch.export.export(torch.nn.Tanh().eval(), (torch.ones(2),))
    with applied(setup_with()), pytest.raises(RuntimeError, match="fell back to the CPU"):
        with_onnxruntime(exported, torch.device("cuda:1"))
    assert asked == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]
