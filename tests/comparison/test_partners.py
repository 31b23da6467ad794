"""Which weights of two implementations belong together."""

import copy
import functools

import pytest
import torch
import torchvision
from nets import Lambda, around, chain, culprit, randn, says
from rewrites import FUSED, Decoder, tokens
from torch import nn
from torch.fx.experimental.optimization import fuse

from parity_runner import compare

shared = functools.partial(compare, share_weights=True)

WRAPPERS = {
    "data_parallel": nn.DataParallel,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "both": lambda net: nn.DataParallel(torch.compile(net, backend="eager")),
}


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrappers_prefix_needs_no_rename(wrapper, is_reference):
    ours, theirs = [WRAPPERS[wrapper](around(nn.Tanh())), around(nn.Tanh())][:: -1 if is_reference else 1]
    report = shared(ours, randn(6, 8), reference_model=theirs)
    assert report.verdict == "round_off" and not says(report, "Only one side has"), report


def test_a_fault_inside_a_wrapper_has_the_candidates_name():
    report = shared(nn.DataParallel(around(nn.Tanh())), randn(6, 8), reference_model=around(nn.Softsign()))
    assert culprit(report) == ("mismatch", "module.middle", "forward")


def with_lora(net, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["first"], **options))


def test_an_adapter_that_adds_nothing_yet_tests_nothing():
    adapted = with_lora(around(nn.Tanh()))
    report = compare(copy.deepcopy(adapted).merge_and_unload(), randn(6, 8), reference_model=adapted)
    assert report.verdict == "inconclusive" and "lora_B" in report.runs.summary[0], report


def test_a_weight_that_is_frozen_by_mistake_is_a_missing_gradient():
    ours = around(nn.Tanh())
    ours.last.weight.requires_grad_(False)
    report = shared(ours, randn(6, 8), reference_model=around(nn.Tanh()))
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "last", "backward", "missing")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_merged_adapter_keeps_its_own_weights(dtype):
    adapted = with_lora(around(nn.Tanh()), init_lora_weights=False, lora_alpha=1)
    merged = copy.deepcopy(adapted).merge_and_unload()
    report = compare(merged, randn(6, 8), reference_model=adapted, dtype=dtype)
    assert report.verdict == "round_off" and says(report, "kept its own values in `first.weight`"), report


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("eps", "verdict"), [(1e-5, "round_off"), (1e-3, "mismatch")])
def test_batch_norm_that_is_folded_into_a_convolution(is_trained, eps, verdict):
    net = chain(conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), act=nn.ReLU(), head=nn.Conv2d(8, 2, 1))
    if is_trained:
        net(randn(4, 3, 8, 8, seed=1) * 3)
    folded = copy.deepcopy(net.eval())
    folded.norm.eps = eps
    folded.conv, folded.norm = nn.utils.fuse_conv_bn_eval(folded.conv, folded.norm), nn.Identity()
    report = compare(folded, randn(4, 3, 8, 8), reference_model=net)
    assert report.verdict == verdict and not says(report, "were calibrated"), report


@pytest.mark.slow
def test_a_folded_net_passes_in_bfloat16_though_rounding_its_weights_flips_decisions():
    net = torchvision.models.resnet18(num_classes=4)
    images = randn(2, 3, 64, 64)
    for _ in range(20):
        net(images)
    report = compare(fuse(net.eval()), images, reference_model=net, dtype="bfloat16")
    assert report.verdict == "round_off" and says(report, "below bfloat16 round-off"), report


def test_batch_norm_is_calibrated_only_where_both_sides_get_it():
    theirs = around(nn.BatchNorm1d(16, affine=False)).eval()
    ours = around(Lambda(lambda x: x / (1 + 1e-5) ** 0.5)).eval()
    report = shared(ours, randn(6, 8), reference_model=theirs)
    assert not report.passed and not says(report, "were calibrated"), report
    assert says(compare(copy.deepcopy(theirs), randn(6, 8), reference_model=theirs), "were calibrated")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_equal_weights_pair_up_under_other_names(dtype):
    theirs = around(nn.Tanh())
    ours = chain(a=theirs.first, middle=nn.Tanh(), last=theirs.last)
    report = compare(ours, randn(6, 8), reference_model=theirs, dtype=dtype)
    assert report.verdict == "round_off" and not says(report, "Only one side has"), report
    assert report.runs.max_abs_diff[0] < 0.05


class Masked(nn.Module):
    def __init__(self, mask, persistent=True):
        super().__init__()
        self.register_buffer("mask", mask, persistent)

    def forward(self, x):
        return x.masked_fill(self.mask == 0, -1e4).softmax(-1)


@pytest.mark.parametrize(
    ("mask", "verdict"),
    [(torch.ones(6, 16).tril() > 0, "round_off"), (torch.ones(6, 16).tril(1), "mismatch")],
    ids=["another_form", "leaks"],
)
@pytest.mark.parametrize(("persistent", "same_weights"), [(True, True), (False, False)])
def test_a_constant_in_a_buffer_is_part_of_the_formula(mask, verdict, persistent, same_weights):
    theirs = around(Masked(torch.ones(6, 16).tril(), persistent))
    ours = copy.deepcopy(theirs) if same_weights else around(None)
    ours.middle = Masked(mask, persistent)
    report = shared(ours, randn(6, 8), reference_model=theirs)
    assert report.verdict == verdict and says(report, "kept its own values in `middle.mask`"), report


def test_live_models_with_unrelated_random_buffers_get_no_verdict():
    ours, theirs = (around(nn.utils.spectral_norm(nn.Linear(16, 16))) for _ in range(2))
    report = shared(ours, randn(6, 8), reference_model=theirs)
    assert report.verdict == "inconclusive" and says(report, "`middle.weight_u`"), report


def test_a_pointwise_convolution_takes_the_weight_of_a_linear():
    class Pointwise(nn.Conv1d):
        def forward(self, x):
            return super().forward(x[..., None])[..., 0]

    assert shared(around(Pointwise(16, 16, 1)), randn(6, 8), reference_model=around(nn.Linear(16, 16))).passed


def test_a_fused_weights_gradient_is_compared():
    ours = Decoder(fused=True)
    ours.blocks[2].attention.qkv.weight.register_hook(lambda gradient: gradient.roll(32, 0))
    report = shared(ours, tokens(), reference_model=Decoder(), reference={"model": {"rename": FUSED}})
    assert culprit(report) == ("mismatch", "blocks.2.attention.qkv", "backward")


def test_parts_that_cannot_make_the_fused_weight_are_an_error():
    def summary(parts):
        rename = {**FUSED, "blocks.0.attention.qkv": parts}
        keys = {"reference_model": Decoder(), "reference": {"model": {"rename": rename}}}
        return shared(Decoder(fused=True), tokens(), **keys).runs.summary[0]

    assert "(96, 32) on one side and (64, 32)" in summary(FUSED["blocks.0.attention.qkv"][:2])
    assert "cannot be joined along their first dimension" in summary(["blocks.0.up", "blocks.0.down"])
    with pytest.raises(ValueError, match="a list of names"):
        summary([])
