"""A GPU's errors come late, and break the device for the whole process."""

import os
import subprocess
import sys

import pytest
from nets import culprit, model_file, says

from parity_runner.launch import server
from parity_runner.launch.workers import ProcessWorker

STRAY_INDEX = """
    class Shuffle(nn.Module):
        def forward(self, x):
            order = torch.arange(8, device=x.device) + (0 if x.is_cpu else 1)
            return x.index_select(1, order).tanh()

    def build():
        return nn.Sequential(nn.Linear(8, 8), Shuffle(), nn.Linear(8, 2))

    def inputs():
        return torch.randn(5, 8)
"""


def test_a_device_side_assert_is_a_crash_at_its_op(on_gpu):
    report = on_gpu(STRAY_INDEX)
    assert (*culprit(report), report.culprit_op) == ("crash", "1", "forward", "aten.index_select"), report
    assert "device-side assert" in report.row.error


def test_an_input_that_breaks_both_sides_is_an_error(on_gpu):
    report = on_gpu(model_file("nn.Embedding(4, 8)", "torch.tensor([1, 7])"), reference_too=True)
    assert report.verdict == "error" and "Both sides raise" in report.row.summary, report


def test_a_broken_device_in_the_callers_own_process(on_gpu):
    setup = on_gpu("mnist_mlp").row.config
    script = f"""
import json, torch, parity_runner
keys = {{name: json.loads({setup!r})[name] for name in ("device", "imports")}}
shifted = lambda x: x.index_select(0, torch.arange(4, device=x.device) + (0 if x.is_cpu else 1))
report = parity_runner.compare(shifted, torch.randn(4), **keys)
print(report.verdict, report.culprit_op, report)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "crash aten.index_select" in done.stdout, done.stderr


OWN_KERNEL = """
    import sim_gpu

    def launch(x, phase):
        if phase == {phase!r} and not x.is_cpu:
            sim_gpu.device.fail_later("an illegal memory access was encountered")
        return x

    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x * 2, "forward"))
        backward = staticmethod(lambda ctx, grad: launch(grad * 2, "backward"))

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(Kernel.apply(x))

    def build():
        return nn.Sequential(nn.Linear(8, 8), Block(8, 8), nn.Linear(8, 2))

    def inputs():
        return torch.randn(5, 8)
"""


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_illegal_access_outside_any_op_is_charged_to_its_layer_and_to_no_op(on_sim, phase):
    report = on_sim(OWN_KERNEL.format(phase=phase), derivatives="none")
    assert culprit(report) == ("crash", "1", phase), report
    assert not str(report.culprit_op).startswith("aten.") and "illegal memory access" in report.row.error


def test_trial_data_that_breaks_the_device_spoils_no_later_trial(on_gpu):
    text = """
        class ElevenBits(nn.Module):
            def forward(self, x):
                return x * 1 if x.is_cpu else (x.view(torch.int32) + 0x1000 & ~0x1FFF).view(x.dtype)

        class Picky(ElevenBits):
            def forward(self, x):
                x.index_select(0, (x[:1, 0] != 1).long() * 99)
                return super().forward(x * 1.1)

        def build():
            return nn.Sequential(Picky(), nn.Linear(64, 64), ElevenBits())

        def inputs():
            return torch.randn(8, 64).index_fill(1, torch.tensor(0), 1)
    """
    report = on_gpu(text, backward=False)
    first, last = (report.tensors.query(f"module == '{name}' and role == 'output'").iloc[0] for name in "02")
    assert first.verdict == "mismatch"  # for want of its own trials
    assert (last.verdict, last.cause) == ("precision_loss", "narrowing"), report


RAISES = """
    def build():
        def layer(x):
            if not x.is_cpu:
                {before}
                raise RuntimeError({words!r})
            return x * 2
        return layer

    def inputs():
        return torch.randn(4)
"""
NO_HANDLE = "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "error"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "error"),
        (NO_HANDLE, "error"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", "crash"),
    ],
)
def test_a_full_gpu_is_an_error_in_any_librarys_words(on_sim, words, verdict):
    report = on_sim(RAISES.format(before="pass", words=words))
    assert (report.verdict, "Out of memory" in report.row.summary) == (verdict, verdict == "error")


def test_the_same_words_from_a_broken_gpu_are_a_crash(on_sim):
    before = "import sim_gpu; sim_gpu.device.fail_later('device-side assert triggered')"
    report = on_sim(RAISES.format(before=before, words=NO_HANDLE))
    assert report.verdict == "crash" and not says(report, "memory"), report


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_worker_is_not_a_fork_of_a_server_that_started_the_driver(on_gpu, tmp_path, monkeypatch):
    (tmp_path / "asks_for_cuda.py").write_text("import torch\ntorch.cuda.is_available()\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setattr(server, "_servers", {})
    process = server.start_worker(server.Interpreter(), ["asks_for_cuda"], uses_accelerator=False)
    ProcessWorker("first", process, tmp_path, 60, print).close()

    report = on_gpu(model_file("lambda x: x * (2 if x.is_cpu else 2 + torch.cuda._is_in_bad_fork())"))
    assert report.verdict in ("identical", "round_off"), report
    server._servers[server.Interpreter()].close()
