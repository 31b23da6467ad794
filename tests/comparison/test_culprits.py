"""Naming the op, the wrong formula and the crash, and the scripts that reproduce them."""

import os
import shutil
import sys

import pytest
import torch
from nets import Lambda, around, assert_reproduces, culprit, randn

from parity_runner import compare
from parity_runner.worker.protocol.schema import Determinism

WRONG_KERNEL = """
    import os

    def tanh_backward(grad, y):
        is_faulty = grad.dtype == torch.float32 and not os.environ.get("FIXED")
        return grad * (1 - y * y) * (1.002 if is_faulty else 1)

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("tanh_backward", tanh_backward, "CPU")

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8)

        def forward(self, x):
            return x + self.fc(x).t().tanh().t().sin()  # the line

    def build():
        return nn.Sequential(Block(), nn.Tanh(), Block())

    def inputs():
        return (torch.randn(5, 8),)
"""

LAYER = """
    import os, signal, time

    class Layer(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if y.dtype == torch.float32 and not os.environ.get("FIXED"):
                {fault}
            return y.sigmoid()

    def build():
        return nn.Sequential(nn.Linear(8, 8), Layer(8, 8), nn.Linear(8, 2))

    def inputs():
        return (torch.randn(5, 8),)
"""


def test_a_wrong_kernel_is_one_culprit_with_its_op_arguments_and_line(run):
    report = run(WRONG_KERNEL)
    (row,) = report.culprits.itertuples()
    assert (*culprit(report), report.culprit_op) == ("mismatch", "2", "backward", "aten.tanh_backward")
    assert sorted(row.modules) == ["0", "1", "2"]
    assert "float32[8, 5] stride (1, 8)" in row.arguments
    path, line = row.source.rsplit(":", 1)
    with open(path) as file:
        assert "# the line" in file.readlines()[int(line) - 1]
    assert "expected" in assert_reproduces(report)


def test_a_reproducer_sets_the_switches_that_its_fault_needs(run):
    fault = "y = y + (torch.get_deterministic_debug_mode() > torch.backends.cuda.flash_sdp_enabled())"
    assert_reproduces(run(LAYER.format(fault=fault), determinism=Determinism(attention_backend="math")))


def test_a_patched_kernel_does_not_reach_the_next_job(run):
    assert run(WRONG_KERNEL).verdict == "mismatch"
    assert run(WRONG_KERNEL.replace("kernels.impl", "print")).verdict == "round_off"


@pytest.mark.parametrize("fault", ["y = y + 0.01", "y.register_hook(lambda grad: grad * 1.01)"])
@pytest.mark.slow
def test_a_modules_own_fault_gets_a_reproducer(run, fault):
    report = run(LAYER.format(fault=fault))
    assert (report.verdict, report.culprit_module) == ("mismatch", "1")
    assert "relative error" in assert_reproduces(report)


@pytest.mark.parametrize(
    ("fault", "phase", "cause", "words"),
    [
        ("raise ValueError('no way')", "forward", "raised", "ValueError: no way"),
        ("y = y.exp(); y.add_(1)", "backward", "raised", "inplace operation"),
        ("y.register_hook(lambda g: os.kill(os.getpid(), signal.SIGSEGV))", "backward", "died", "SIGSEGV"),
        ("y.register_hook(lambda g: time.sleep(600))", "backward", "hung", "no progress"),
    ],
)
def test_a_crash_has_its_place_its_error_and_what_came_before(run, fault, phase, cause, words):
    report = run(LAYER.format(fault=fault), timeout=4 if cause == "hung" else 600)
    assert (*culprit(report), report.row.cause) == ("crash", "1", phase, cause)
    assert words in report.row.error
    assert report.tensors.query("module == '0' and role == 'output'").verdict.item() == "round_off"
    if cause == "died":
        assert report.culprit_op == "aten.sigmoid_backward"
        assert_reproduces(report)


def test_the_reference_alone_failing_is_an_error(run):
    report = run(
        LAYER.format(fault="raise ValueError('no way')").replace("== torch.float32", "== torch.float64")
    )
    assert report.verdict == "error" and "The reference alone raises" in report.row.summary


FORMULA = """
    import os

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3 if os.environ.get("FIXED") else {forward}

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] ** 2 * (3 if os.environ.get("FIXED") else {factor})

    def build():
        return Cube.apply

    def inputs():
        return (torch.randn(5, 8, dtype=torch.float64),)
"""


@pytest.mark.parametrize(
    ("forward", "factor", "verdict"),
    [("x**3", 3.01, "mismatch"), ("x.float().pow(3).double()", 3, "precision_loss")],
)
def test_a_fault_that_both_sides_share_gets_a_reproducer(run, forward, factor, verdict):
    report = run(FORMULA.format(forward=forward, factor=factor), dtype="float64")
    assert (*culprit(report), report.culprit_op) == (verdict, "", "backward", "Cube.backward")
    assert "derivative by" in assert_reproduces(report)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_gradient_that_is_false_on_purpose_can_be_exempted():
    net = around(Lambda(StraightThrough.apply))
    report = compare(net, randn(6, 8))
    assert (*culprit(report), report.culprit_op) == (
        "mismatch",
        "middle",
        "backward",
        "StraightThrough.backward",
    )
    for keys in (
        {"derivatives_exempt": ["Straight*"]},
        {"derivatives_exempt": ["middle"]},
        {"derivatives": "none"},
    ):
        assert compare(net, randn(6, 8), **keys).verdict == "round_off"


def test_checking_every_module_finds_a_gradient_cut_by_data():
    net = around(Lambda(lambda x: x - x.data.mean()))
    assert compare(net, randn(6, 8)).verdict == "round_off"
    report = compare(net, randn(6, 8), derivatives="all")
    assert culprit(report) == ("mismatch", "middle", "backward")
    assert set(report.tensors.query("verdict == 'mismatch'").module) == {"middle"}


# Running sums of squares. Until it is fixed, the backward pass reads the gradient at i where it needs j.
KERNEL = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

at::Tensor forward(const at::Tensor& x) {
  auto y = at::zeros_like(x);
  float total = 0;
  const float* values = x.data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = total += values[i] * values[i];
  return y;
}

at::Tensor backward(const at::Tensor& x, const at::Tensor& grad, bool fixed) {
  auto out = at::zeros_like(x);
  for (int64_t i = 0; i < x.numel(); ++i)
    for (int64_t j = i; j < x.numel(); ++j)
      out.data_ptr<float>()[i] += 2 * x.data_ptr<float>()[i] * grad.data_ptr<float>()[fixed ? j : i];
  return out;
}

TORCH_LIBRARY(squares, m) {
  m.def("forward", forward);
  m.def("backward", backward);
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.slow
def test_a_float32_cpp_extension_with_a_wrong_loop_index(tmp_path, monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])  # for ninja
    (tmp_path / "squares.cpp").write_text(KERNEL)
    cpp_extension.load(
        "squares", [str(tmp_path / "squares.cpp")], build_directory=str(tmp_path), is_python_module=False
    )

    class Squares(torch.autograd.Function):
        fixed = False

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.ops.squares.forward(x.float().contiguous()).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            single = [tensor.float().contiguous() for tensor in (x, grad)]
            return torch.ops.squares.backward(*single, Squares.fixed).to(x.dtype)

    net = around(Lambda(Squares.apply))
    wrong = compare(net, randn(3, 8), dtype="float64")
    assert culprit(wrong) == ("mismatch", "middle", "backward")
    assert "The formula is wrong" in wrong.runs.summary[0]
    Squares.fixed = True
    fixed = compare(net, randn(3, 8), dtype="float64")
    assert (fixed.verdict, fixed.culprit_module) == ("precision_loss", "middle")
    assert "The formula is right, but it computes in float32" in fixed.runs.summary[0]
    assert compare(net, randn(3, 8)).verdict == "round_off"
