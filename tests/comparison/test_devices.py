"""Whole jobs on devices other than the CPU. Those on a GPU are in tests/gpu."""

import json
from pathlib import Path

import pytest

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


def test_the_lazy_device(run):
    report = run("mnist_cnn", device="lazy")
    assert report.verdict == "round_off", report


def test_a_missing_device_is_an_error(run):
    report = run("mnist_mlp", device="cuda:63")
    assert (report.verdict, report.row.exit_status) == ("error", 2)
    assert "cuda" in report.row.summary.lower() and "Traceback" not in report.row.summary
