"""Whole jobs on devices other than the CPU. Those on a GPU are in tests/gpu."""

import json
from pathlib import Path

import pytest
from nets import Spoilt, chain, model_file, randn, says, scaled
from torch import nn

from parity_runner import compare
from parity_runner.worker.base.compat import RELEASE


@pytest.fixture
def on_toy(run, monkeypatch):
    if RELEASE < (2, 10):
        pytest.skip("backends in Python need torch 2.10")
    monkeypatch.chdir(Path(__file__).parents[1] / "backends")
    return lambda model, **keys: run(model, device="toy", imports=["toy_backend"], **keys)


def test_a_backend_with_few_kernels_and_no_float64(on_toy):
    report = on_toy("mnist_bn")
    assert report.verdict == "round_off", report
    assert json.loads(report.row.candidate_environment)["device"].startswith("toy")


def test_a_backends_wrong_backward_kernel(on_toy, monkeypatch):
    monkeypatch.setenv("TOY_BACKEND_FAULT", "threshold_backward:1.0001")
    report = on_toy("mnist_cnn")
    assert (report.verdict, report.culprit_phase) == ("mismatch", "backward")
    assert report.culprit_op == "aten.threshold_backward"
    assert set(report.tensors.query("verdict == 'mismatch'").module_type) == {"ReLU"}


def test_an_op_that_the_backend_lacks(on_toy, monkeypatch):
    monkeypatch.setenv("TOY_BACKEND_MISSING", "native_batch_norm_backward")
    report = on_toy("mnist_bn")
    assert (report.verdict, report.row.cause) == ("crash", "unsupported_op")
    assert "no kernel for aten.native_batch_norm_backward" in report.row.summary


def test_one_run_lists_the_missing_ops_the_wrong_ones_and_those_on_the_cpu(on_toy):
    env = {
        "TOY_BACKEND_MISSING": "native_batch_norm,max_pool2d_with_indices_backward",
        "TOY_BACKEND_FAULT": "relu",
        "TOY_BACKEND_ON_CPU": "addmm",
    }
    report = on_toy("mnist_bn", env=env)
    assert (report.verdict, report.culprit_op) == ("crash", "aten.native_batch_norm")
    assert report.culprits[["op", "cause", "phase"]].values.tolist() == [
        ["aten.native_batch_norm", "unsupported_op", "forward"],
        ["aten.max_pool2d_with_indices_backward", "unsupported_op", "backward"],
        ["aten.relu", "wrong_value", "forward"],
    ]
    assert list(report.culprits.modules[0]) == ["bn1", "bn2"]
    assert list(report.row.ops_on_cpu) == ["aten.addmm"]
    assert "2 missing and 1 wrong" in report.row.summary and "aten.addmm" in repr(report)


def test_the_cpu_stands_in_for_any_layer_without_a_false_alarm(on_toy):
    report = on_toy("layers")
    assert set(report.culprits.cause) == {"unsupported_op"}
    assert {"aten.elu", "aten.elu_backward", "aten._thnn_fused_gru_cell_backward"} <= set(report.culprits.op)
    recurrent = report.tensors.query("module in ('lstm', 'gru') and role == 'param_grad'")
    assert len(recurrent) == 8 and set(recurrent.verdict) == {"round_off"}
    assert not len(report.row.ops_on_cpu)


def test_a_model_that_catches_a_missing_op_takes_its_own_way(on_toy):
    caught = """
def function(x):
    try:
        return torch.tanh(x)
    except NotImplementedError:
        return torch.sigmoid(x + x) * 2 - 1
"""
    report = on_toy(model_file("function", before=caught))
    assert report.verdict == "round_off", report


def test_a_dtype_that_the_cpu_lacks_is_a_missing_op():
    net = chain(pool=nn.AvgPool3d(2), after=Spoilt(scaled(0.2)))
    report = compare(net, randn(2, 3, 4, 4, 4), dtype="bfloat16")
    assert report.culprits[["cause", "phase"]].values.tolist() == [
        ["unsupported_op", "forward"],
        ["unsupported_op", "backward"],
        ["wrong_value", "forward"],
    ]


def test_the_lazy_device(run):
    report = run("mnist_cnn", device="lazy")
    assert report.verdict == "round_off", report


PADDED = """
def padded(x):
    y = torch.zeros(7, 8, dtype=x.dtype, device=x.device)
    y[1:] = x
    return y.exp()
"""


def test_observing_a_lazy_device_loses_no_write_to_a_view_of_a_new_tensor(run):
    report = run(model_file("padded", before=PADDED), device="lazy")
    assert report.verdict == "round_off" and not says(report, "other bits"), report


def test_an_op_that_torchs_own_fallback_sends_to_the_cpu(run):
    report = run(model_file("lambda x: torch.erfinv(x.tanh())"), device="lazy", backward=False)
    assert (report.verdict, list(report.row.ops_on_cpu)) == ("round_off", ["aten.erfinv"])


def test_a_missing_device_is_an_error(run):
    report = run("mnist_mlp", device="cuda:63")
    assert (report.verdict, report.row.exit_status) == ("error", 2)
    assert "cuda" in report.row.summary.lower() and "Traceback" not in report.row.summary
