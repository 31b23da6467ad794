"""torch_xla, OpenVINO and Triton's interpreter. Each test skips without its backend."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import only_loopback

from parity_runner import load_report
from parity_runner.worker.protocol.schema import Model

pytestmark = pytest.mark.slow

XLA_LAYERS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.elu = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ELU()
        self.dropout, self.glu = nn.Dropout(), nn.GLU()

    def forward(self, x):
        # XLA's views are a wrapper's work, which observing the ops must leave on.
        padded = torch.zeros(len(x) + 1, 8, dtype=x.dtype, device=x.device)
        padded[1:] = self.linear(x)
        return self.glu(self.dropout(self.elu(self.norm(padded))))

def build(is_spared=False):
    net = Net()
    if is_spared:
        net.norm = net.elu = nn.Identity()
    return net

def inputs():
    return torch.randn(5, 6)
"""


@pytest.fixture
def command(tmp_path):
    def run(*words):
        words = [sys.executable, "-m", "parity_runner", *words, f"hydra.run.dir={tmp_path / 'out'}"]
        subprocess.run([*only_loopback(), *words], cwd=tmp_path)
        return load_report(tmp_path / "out")

    return run


@pytest.fixture
def on_xla(command, tmp_path):
    python = Path(os.environ.get("PARITY_ENVS", "envs"), "xla", "bin", "python").absolute()
    if not python.exists():
        pytest.skip("no torch_xla: set PARITY_ENVS to a folder that holds xla/bin/python")
    (tmp_path / "net.py").write_text(XLA_LAYERS)
    env = ["PJRT_DEVICE=CPU", "TPU_SKIP_MDS_QUERY=1", "XLA_REGISTER_INSTALLED_PLUGINS=0", "NO_GCE_CHECK=true"]
    words = ["model.path=net.py", f"python={python}", "device=xla", *(f"env.{each}" for each in env)]
    return lambda *more: command(*words, *more)


def test_xlas_right_layers_pass_with_their_draws_and_its_fallback_is_listed(on_xla):
    report = on_xla("model.args.is_spared=true")
    assert report.verdict == "round_off", report
    assert list(report.runs.ops_on_cpu[0]) == ["aten.glu_backward"]


def test_one_run_finds_both_of_xlas_known_faults(on_xla):
    report = on_xla()
    assert list(report.culprits.op) == ["aten.native_batch_norm", "aten.elu_backward"], report
    assert "`running_var`" in report.runs.summary[0] and report.culprits.reproducer.notna().all()


def test_a_layer_that_openvino_declines_is_not_passed(command):
    if not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    report = command(
        *("model=mnist_cnn", "mode=eval", "backward=false", "execution=compile", "imports=[openvino.torch]"),
        *("compile.backend=openvino", "compile.options.config.INFERENCE_PRECISION_HINT=f32"),
    )
    assert report.verdict == "round_off", report
    assert set(report.tensors.query("module == 'conv1'").cause) == {"declined"}
    assert set(report.tensors.query("module == 'fc1'").verdict) == {"round_off"}


@pytest.mark.parametrize(("layout", "verdict"), [("offset", "round_off"), ("sliced", "mismatch")])
def test_the_guides_triton_kernel_in_the_interpreter(run, layout, verdict):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "custom-kernel.md").read_text()
    kernel = guide.partition("# softmax.py\n")[2].partition("```")[0]
    plain = Model(_target_="torch.nn.Softmax", args={"dim": -1}, input_shape=[50])
    report = run(kernel, {"model": plain}, env={"TRITON_INTERPRET": 1}, backward=False, input_layout=layout)
    assert report.verdict == verdict, report
