"""Compilers and runtimes on a GPU run the kernels that the user asked about, and on the device named."""

import pytest
import torch
from nets import culprit, model_file

from parity_runner.worker.protocol.schema import Compile

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

LAYERS = """
    class Act(nn.Module):
        def forward(self, x):
            return x.tanh() * (1 if x.dtype == torch.float64 else {factor})

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8), Act())

    def inputs():
        return torch.randn(6, 8)
"""


@pytest.mark.parametrize(
    ("factor", "keys", "found"),
    [
        (1.001, {"backward": False}, ("mismatch", "3")),
        pytest.param(1, {"backward": False, "micro_batches": 2}, ("round_off", None), marks=pytest.mark.slow),
        pytest.param(1, {}, ("round_off", None), marks=pytest.mark.slow),
    ],
)
def test_under_cuda_graphs_a_layers_outputs_outlast_the_next_layers_call(on_gpu, factor, keys, found):
    graphs = Compile(mode="reduce-overhead")
    report = on_gpu(LAYERS.format(factor=factor), execution="compile", compile=graphs, **keys)
    assert culprit(report)[:2] == found, report


NO_UNTUNED_CHOICE = """
from torch._inductor.select_algorithm import AlgorithmSelectorCache
AlgorithmSelectorCache.pick_deterministic_choice = lambda self, choices: 1 / 0
"""


@needs_cuda
def test_on_a_real_gpu_max_autotune_chooses_by_timing(run, tmp_path):
    text = model_file("nn.Linear(64, 64)", "torch.randn(64, 64)", NO_UNTUNED_CHOICE)
    keys = {"compile": Compile(mode="max-autotune"), "env": {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}}
    report = run(text, device="cuda", execution="compile", backward=False, **keys)
    assert report.verdict == "round_off", report


@needs_cuda
def test_on_a_real_gpu_onnx_runtime_uses_no_tf32_or_says_that_it_cannot_start(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    text = model_file("nn.Linear(256, 256)", "torch.randn(64, 256)")
    last = f"cuda:{torch.cuda.device_count() - 1}"
    report = run(text, device=last, execution="onnxruntime", backward=False, mode="eval")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        assert report.verdict == "round_off", report
    else:
        assert report.verdict == "error" and "has no CUDAExecutionProvider" in report.row.summary
