"""Each layer is judged by the switches that held while it ran, and `strict` hides no kernel."""

import json

import pytest
from nets import STOCK, assert_reproduces, culprit, model_file, says

from parity_runner.worker.protocol.schema import Determinism, Tolerance

TF32 = Determinism(conv_tf32=True, matmul_tf32=True)

LAYER = """
    {on_import}

    class Layer(nn.Linear):
        def forward(self, x):
            before = torch.backends.cuda.matmul.allow_tf32
            {before}
            y = super().forward(x)
            {after}
            return y * (1 if x.dtype == torch.float64 else {factor})

    def build():
        return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), Layer(64, 64))

    def inputs():
        return torch.randn(32, 64)
"""
SWITCH = "torch.backends.cuda.matmul.allow_tf32 = "
ALLOWS_TF32 = "torch.set_float32_matmul_precision('high')"


def layer(on_import="", before="", after="", factor=1):
    return LAYER.format(on_import=on_import, before=before, after=after, factor=factor)


def test_a_model_files_switch_holds_under_stock(on_gpu):
    report = on_gpu(layer(ALLOWS_TF32), determinism=STOCK)
    assert report.verdict == "round_off" and says(report, "TF32 is on"), report


def test_strict_overrules_a_model_files_switch_and_gives_no_allowance_for_it(on_gpu):
    report = on_gpu(layer(ALLOWS_TF32, factor=1.0005))
    assert culprit(report) == ("mismatch", "2", "forward")
    assert says(report, "determinism.matmul_tf32=False overrules")
    assert json.loads(report.row.candidate_environment)["matmul_tf32"] is False


@pytest.mark.parametrize("after", [SWITCH + "before", ""])
def test_a_layer_that_switches_tf32_on_is_allowed_it_and_no_other_is(on_gpu, after):
    report = on_gpu(layer(before=SWITCH + "True", after=after))
    assert report.verdict == "round_off", report
    allowed = report.tensors.query("phase == 'forward' and role == 'output'").set_index("module").allowance
    assert allowed["0"] < 1e-4 < allowed["2"]


def test_a_layer_that_switches_tf32_off_is_held_to_float32(on_gpu):
    report = on_gpu(layer(before=SWITCH + "False", after=SWITCH + "before", factor=1.0005), determinism=TF32)
    assert culprit(report) == ("mismatch", "2", "forward")


@pytest.mark.parametrize("function", ["nn.Bilinear(64, 64, 16)", "torch.cdist"])
def test_tf32_reaches_ops_that_call_a_product_inside(on_gpu, function):
    report = on_gpu(model_file(function, "torch.randn(48, 64), torch.randn(48, 64)"), determinism=TF32)
    assert report.verdict == "round_off" and says(report, "TF32 is on"), report


ATTENTION = """
    def build():
        def attend(x):
            y = nn.functional.scaled_dot_product_attention(x, x.flip(-1), x.flip(-2))
            return y, x.new_zeros(2).put_(torch.tensor([0], device=x.device), x.new_ones(1))
        return attend

    def inputs():
        return torch.randn(1, 2, 512, 32)
"""


def test_strict_makes_fused_attention_repeat_beside_an_op_that_can_only_warn(on_gpu):
    report = on_gpu(ATTENTION, repeats=6)
    assert (report.verdict, report.row.distinct_values) == ("round_off", 1), report


def test_strict_leaves_out_cudnns_attention_which_cannot_repeat(on_gpu):
    report = on_gpu(ATTENTION, dtype="float16", repeats=6)
    assert (report.verdict, report.row.distinct_values) == ("round_off", 1), report


@pytest.mark.parametrize("kind", ["cudnn", "efficient"])
def test_a_fault_is_found_in_cudnns_attention_and_in_the_kernel_that_replaces_it(on_sim, kind):
    op = f"_scaled_dot_product_{kind}_attention"
    spoil = f"import spoilt_kernels; spoilt_kernels.spoil({op!r}, lambda y: y * 1.1)"
    attend = "lambda x: nn.functional.scaled_dot_product_attention(x, x.flip(-1), x.flip(-2))"
    report = on_sim(model_file(attend, "torch.randn(1, 2, 32, 32)", spoil), dtype="float16")
    assert (report.verdict, report.culprit_op) == ("mismatch", f"aten.{op}"), report


def test_without_strict_it_varies(on_sim):
    report = on_sim(ATTENTION, determinism=STOCK, repeats=4)
    assert report.verdict == "nondeterministic" and says(report, "strict removes the variation"), report


def upsampling(change):
    spoil = f"import spoilt_kernels; spoilt_kernels.spoil('upsample_bilinear2d', {change})"
    layers = "nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2, mode='bilinear'))"
    return model_file(layers, "torch.randn(2, 3, 8, 8)", spoil)


def test_a_kernel_that_strict_replaces_is_checked_too(on_gpu):
    report = on_gpu(upsampling("lambda y: y"))
    assert (report.verdict, report.row.distinct_values) == ("round_off", 1), report
    assert says(report, "replace the usual kernels in `1`, so both were checked")


def test_a_fixed_tolerance_says_that_it_leaves_that_kernel_out(on_gpu):
    report = on_gpu(upsampling("lambda y: y * 2"), tolerance=Tolerance("absolute"))
    assert report.passed and says(report, "To check those too, set determinism=stock"), report


def test_a_fault_in_it_is_found(on_gpu):
    report = on_gpu(upsampling("lambda y: y * 1.0001"))
    assert (*culprit(report), report.culprit_op) == ("mismatch", "1", "forward", "aten.upsample_bilinear2d")
    assert says(report, "the usual ones do not")
    assert_reproduces(report)


def test_a_crash_in_it_is_found(on_gpu):
    report = on_gpu(upsampling("lambda y: 1 / 0"))
    assert (*culprit(report), report.culprit_op) == ("crash", "1", "forward", "aten.upsample_bilinear2d")


def test_a_saved_trace_says_that_it_cannot_check_it(on_gpu, run, tmp_path):
    on_gpu(upsampling("lambda y: y"), save_trace=str(tmp_path / "trace"))
    report = on_gpu(upsampling("lambda y: y"), load_trace=str(tmp_path / "trace"))
    assert report.verdict == "round_off" and says(report, "a saved trace cannot check those"), report
