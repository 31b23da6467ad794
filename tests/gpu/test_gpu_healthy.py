"""Healthy models pass on a GPU, though it runs them in other ways than the CPU does."""

import pytest
from nets import STOCK, culprit, model_file, says


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_convolutional_net(on_gpu, dtype):
    report = on_gpu("mnist_bn", dtype=dtype)
    assert report.verdict in ("round_off", "identical") and not says(report, "CUDA has already run"), report


def test_with_the_reference_on_the_gpu_too(on_gpu):
    report = on_gpu("mnist_cnn", reference_too=True, determinism=STOCK)
    assert report.verdict in ("round_off", "nondeterministic"), report


@pytest.mark.parametrize("keys", [{}, {"autocast": "float16", "loss_scale": 256, "clip_grad_norm": 1}])
def test_training(on_gpu, keys):
    report = on_gpu("mnist_bn", optimizer="adamw", steps=3, **keys)
    assert report.passed and len(report.steps) == 3, report
    assert {"update", "optimizer_state"} <= set(report.tensors.role)


TIED = """
    def build():
        first, last = nn.Linear(8, 8), nn.Linear(8, 8)
        last.weight = first.weight
        return nn.Sequential(first, nn.Tanh(), last)

    def inputs():
        return torch.randn(4, 8)
"""


def test_tied_weights_stay_tied(on_gpu):
    assert on_gpu(TIED).verdict in ("round_off", "identical")


def test_a_device_that_unties_weights_gets_a_note_and_keeps_their_hooks(run):
    report = run(TIED, device="lazy")
    assert report.verdict == "round_off" and says(report, "`2.weight` was tied again"), report
    hook = "first.weight.register_hook(lambda g: g * (1 if g.dtype == torch.float64 else 1.01))"
    hooked = TIED.replace("last.weight = first.weight", hook)
    assert culprit(run(hooked, device="lazy")) == ("mismatch", "0", "backward")


NAMES_ITS_DEVICE = """
    {preamble}

    class Placed(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.offsets = torch.arange(8, device=GPU)

        def forward(self, x):
            y = super().forward(x.to(GPU)) * torch.tensor([2.0], device=GPU) + self.offsets
            return y * torch.ones(8, device=GPU) * (1 if x.dtype == torch.float64 else {factor})

    def build():
        return nn.DataParallel(nn.Sequential(Placed(), nn.Tanh()), device_ids=[0])

    def inputs():
        return torch.randn(4, 8)
"""


@pytest.mark.parametrize(("factor", "found"), [(1, ("round_off", None)), (1.001, ("mismatch", "module.0"))])
def test_the_reference_stays_on_the_cpu_though_the_model_names_a_gpu(on_gpu, factor, found):
    report = on_gpu(NAMES_ITS_DEVICE.format(preamble=on_gpu.preamble, factor=factor))
    assert culprit(report)[:2] == found, report


@pytest.mark.parametrize(
    "overwrites",
    [
        "y.to(GPU).mul_(2)",
        "y.to(device=GPU, dtype=y.dtype).mul_(2)",
        "y.to(GPU, torch.float32).mul_(2)",
        "torch.as_tensor(y, device=GPU).mul_(2)",
        "(ones := torch.ones(8)).cpu().mul_(2).sum() * y * ones.to(y)",
        "y * (ones := torch.ones(8)).to(GPU).mul_(2) * ones.sum()",
    ],
)
def test_a_move_copies_on_the_reference_only_if_it_does_on_the_gpu(on_gpu, overwrites):
    report = on_gpu(model_file(f"lambda x: ((y := x.sin()), {overwrites})[1] + y", before=on_gpu.preamble))
    assert report.verdict == "round_off" and report.row.output_max_abs_diff < 1e-4, report


def test_a_model_that_writes_to_a_tensor_there_is_told_which_key_helps(on_gpu):
    text = NAMES_ITS_DEVICE.format(preamble=on_gpu.preamble, factor=1)
    report = on_gpu(text.replace("+ self.offsets", "+ self.offsets.add_(x[0].long() * 0)"))
    assert report.verdict == "error" and "set reference.device" in report.row.summary, report


PACKED = """
    from torch.nn.utils import rnn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.rnn = nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True)

        def forward(self, tokens, lengths):
            packed = rnn.pack_padded_sequence(self.words(tokens), {lengths}, batch_first=True)
            return self.rnn(packed)[1]

    def build():
        return Tagger()

    def inputs():
        return {{"tokens": torch.randint(20, (3, 5)), "lengths": torch.tensor([5, 4, 2])}}
"""


@pytest.mark.parametrize("reference_too", [False, True])
def test_lengths_are_left_on_the_cpu_and_tokens_are_not(on_gpu, reference_too):
    report = on_gpu(PACKED.format(lengths="lengths"), reference_too)
    assert report.verdict == "round_off" and says(report, "asked for `lengths` on the CPU"), report


def test_a_model_that_moves_its_lengths_off_the_cpu_crashes(on_gpu):
    report = on_gpu(PACKED.format(lengths="lengths.to(self.words.weight.device)"))
    assert (report.verdict, report.culprit_op) == ("crash", "aten._pack_padded_sequence")
    assert not says(report, "left there")


# With a smaller state, cuDNN would approximate tanh.
LSTM = model_file("nn.LSTM(8, 512, num_layers=2, dropout=0.2)", "torch.randn(6, 3, 8)")


def test_an_rnn_in_eval_mode_gets_a_backward_pass(on_gpu):
    report = on_gpu(LSTM, mode="eval")
    assert report.verdict == "round_off" and says(report, "RNNs ran in training mode"), report
    assert "backward" in set(report.tensors.phase)


def test_an_rnn_stays_in_eval_mode_without_a_backward_pass(on_gpu):
    report = on_gpu(LSTM, mode="eval", backward=False)
    assert report.verdict == "round_off" and not says(report, "training mode"), report


def test_autocast_to_bfloat16_runs_an_rnn_in_float16(on_gpu):
    report = on_gpu(LSTM, autocast="bfloat16")
    assert report.verdict == "round_off", report


def test_batched_nms_takes_the_gpus_path_on_both_sides(on_gpu):
    """The CPU's path begins above 1,000 boxes, and orders equal scores in another way."""
    text = """
        import torchvision

        def build():
            def best_boxes(corners, scores, classes):
                boxes = torch.cat([corners, corners + 30], 1)
                return boxes[torchvision.ops.batched_nms(boxes, scores, classes, 0.5)]
            return best_boxes

        def inputs():
            return torch.rand(1500, 2) * 600, torch.randint(40, (1500,)) / 64, torch.randint(4, (1500,))
    """
    report = on_gpu(text, backward=False)
    assert report.verdict == "round_off", report


def test_roi_align_takes_the_gpus_path_on_both_sides(on_gpu):
    """Deterministic algorithms put a compiled formula in its place, which gives the boxes a gradient."""
    align = "lambda x, boxes: torchvision.ops.roi_align(x, [torch.cat([boxes, boxes + 5], 1)], 3, 1.0, 2)"
    report = on_gpu(
        model_file(align, "torch.randn(1, 4, 16, 16), torch.rand(5, 2) * 9", "import torchvision")
    )
    assert report.passed, report


def test_a_model_may_compile_a_function_while_dropout_is_switched_off(on_gpu):
    report = on_gpu(model_file("lambda x: torch.compile(lambda y: torch.tanh(y), backend='eager')(x) + x"))
    assert report.verdict == "round_off", report


def test_random_layers_share_their_draws(on_gpu):
    layers = "nn.RReLU(), nn.Dropout(), nn.Linear(8, 8), nn.RReLU(inplace=True), nn.AlphaDropout()"
    report = on_gpu(model_file(f"nn.Sequential(nn.Linear(8, 8), {layers})"))
    assert report.verdict == "round_off", report


def test_the_reference_runs_though_the_model_asks_for_a_kernel_that_only_a_gpu_has(on_gpu):
    only = "attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION)"
    attend = f"{only}(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))"
    report = on_gpu(model_file(attend, "torch.randn(2, 2, 16, 32)", "from torch.nn import attention"))
    assert report.verdict == "round_off", report


def test_dropout_inside_fused_attention_is_switched_off(on_gpu):
    attend = "lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)"
    report = on_gpu(model_file(attend, "torch.randn(2, 2, 16, 32)"))
    assert report.verdict == "round_off" and says(report, "off in scaled_dot_product_attention"), report
