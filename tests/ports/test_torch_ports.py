"""A port in torch, whose modules, weights and outputs all have other names."""

import copy

import pytest
import torch
from decoders import Columns, Original, TorchPort, tokens
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn

from parity_runner import compare


def against_original(port, **keys):
    return compare(port, tokens(), reference_model=Original(), **keys)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_port_passes(dtype):
    report = against_original(TorchPort(), dtype=dtype)
    assert report.verdict == "round_off" and not says(report, "Only one side"), report
    views = report.pairs.dropna(subset="view").set_index(["candidate", "reference"])["view"]
    assert views["stages.0.mixer.wqkv.weight", "blocks.0.attention.k.weight"] == "permuted"
    assert views["stages.2.feed.0.kernel", "blocks.2.mlp.up.weight"] == "transposed"
    assert views["0", "logits"] == "same"


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize(
    ("slip", "place", "phase"),
    [
        ("scale", "mixer", "forward"),
        ("mask", "mixer", "forward"),
        ("transposed", "mixer.wo", "forward"),
        ("epsilon", "between", "forward"),
        ("activation", "feed.1", "forward"),
        ("gradient", "feed.1", "backward"),
        ("weight_gradient", "feed.0", "backward"),
    ],
)
def test_a_slip_is_named_in_the_ports_modules(slip, place, phase, layer):
    report = against_original(TorchPort(slip, layer))
    assert culprit(report) == ("mismatch", f"stages.{layer}.{place}", phase), report
    assert len(report.culprits) == 1


def test_the_summary_says_how_the_culprits_weight_lies():
    summary = against_original(TorchPort("transposed")).runs.summary[0]
    assert (
        "`stages.1.mixer.wo.weight` is the reference's `blocks.1.attention.o.weight`, transposed" in summary
    )


def test_other_weights_under_other_names_decide_nothing():
    port = chain(a=nn.Linear(8, 16), b=nn.Tanh(), c=nn.Linear(16, 4))
    report = compare(port, randn(12, 8), reference_model=around(nn.Tanh()))
    assert report.verdict == "inconclusive" and "same checkpoint" in report.runs.summary[0], report


def test_a_port_that_is_wrong_only_in_float64_passes():
    original = around(nn.Tanh())
    odd = Lambda(lambda x: x.tanh() * (1.01 if x.dtype == torch.float64 else 1))
    port = chain(a=original.first, b=odd, c=original.last)
    assert compare(port, randn(12, 8), reference_model=original).verdict == "round_off"


def test_the_port_may_have_its_own_name_for_a_keyword():
    assert compare(TorchPort(), {"input_ids": tokens()}, reference_model=Original()).verdict == "round_off"


def two_outputs(x):
    return {"mean": x.tanh(), "spread": x.exp()}


@pytest.mark.parametrize(
    ("port", "verdict"),
    [
        (lambda x: (x.exp(), x.tanh()), "round_off"),
        (lambda x: [x.tanh().T, x.exp().flatten()], "round_off"),
        (lambda x: {"mean": x.tanh(), "scale": x.exp()}, "round_off"),
        (lambda x: {"mean": x.exp(), "scale": x.tanh()}, "mismatch"),
        (lambda x: {"mean": x.tanh().T, "spread": x.exp()}, "mismatch"),
        (lambda x: (x.exp(), x.tanh().flip(0)), "mismatch"),
        (lambda x: (x.exp(), x.tanh() * 1.001), "mismatch"),
        (lambda x: (x.exp(), x.tanh()[:6]), "mismatch"),
        (lambda x: (x.exp(), x.tanh().reshape(8, 12)), "mismatch"),
        (lambda x: x.tanh(), "mismatch"),
    ],
)
def test_outputs_pair_up_across_containers(port, verdict):
    assert compare(port, randn(12, 8), reference_model=two_outputs).verdict == verdict


def test_a_port_may_leave_zeros_at_the_padding():
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    inputs, original = {"input_ids": tokens(), "attention_mask": mask}, Original()
    for kept, verdict in ((mask, "round_off"), (mask.roll(-1, 1), "mismatch")):

        def port(input_ids, attention_mask, kept=kept):
            return {"logits": original(input_ids)["logits"] * kept[..., None]}

        assert compare(port, inputs, reference_model=original).verdict == verdict


@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "round_off"), (0.9, "mismatch")])
def test_running_statistics_are_compared_under_other_names(momentum, verdict):
    original = chain(first=nn.Linear(8, 16), norm=nn.BatchNorm1d(16))
    original.norm.weight.data, original.norm.bias.data = randn(16), randn(16, seed=1)
    port = chain(a=original.first, b=copy.deepcopy(original.norm))
    port.b.momentum = momentum
    assert compare(port, randn(12, 8), reference_model=original).verdict == verdict


@pytest.mark.parametrize(("is_tied", "verdict"), [(False, "round_off"), (True, "mismatch")])
def test_equal_weights_are_told_apart_by_their_gradients(is_tied, verdict):
    layer = nn.Linear(8, 8)
    original = chain(first=layer, act=nn.Tanh(), last=layer if is_tied else copy.deepcopy(layer))
    port = chain(a=Columns(layer), b=nn.Tanh(), c=Columns(layer))
    assert compare(port, randn(12, 8), reference_model=original).verdict == verdict


@pytest.mark.parametrize(("cut", "verdict"), [(0, "round_off"), (0.01, "inconclusive"), (1, "inconclusive")])
def test_a_weight_that_is_stored_in_another_form_needs_a_true_gradient(cut, verdict):
    class Offset(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.offset = nn.Parameter(gain.detach() - 1)

        def forward(self, x):
            return nn.functional.layer_norm(x, (16,)) * (1 + self.offset.lerp(self.offset.detach(), cut))

    original = chain(first=nn.Linear(8, 16), norm=nn.LayerNorm(16, bias=False))
    original.norm.weight.data = 1 + randn(16).div(8).bfloat16().float()
    report = compare(
        chain(a=original.first, b=Offset(original.norm.weight)), randn(12, 8), reference_model=original
    )
    assert report.verdict == verdict and says(report, "gradient of `b.offset` has no partner"), report


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_new_weight_norm_is_not_held_to_the_plain_weights_gradient(normed):
    plain = chain(a=nn.Linear(8, 16), b=nn.Tanh(), c=nn.Linear(16, 4))
    other = copy.deepcopy(plain)
    normed(other.a)
    for port, original in ((plain, other), (other, plain)):
        report = compare(port, randn(12, 8), reference_model=original)
        assert report.verdict == "round_off", report


class Normed(nn.Module):
    def __init__(self, linear, is_cut):
        super().__init__()
        self.v, self.is_cut = nn.Parameter(linear.weight.detach() * 4), is_cut
        self.g = nn.Parameter(linear.weight.detach().norm(dim=1, keepdim=True))

    def forward(self, x):
        norm = self.v.norm(dim=1, keepdim=True)
        return x @ (self.g * self.v / (norm.detach() if self.is_cut else norm)).T


@pytest.mark.parametrize(
    ("is_cut", "keys", "verdict"),
    [
        (False, {}, "round_off"),
        (True, {}, "inconclusive"),
        (True, {"derivatives_exempt": ["last"]}, "round_off"),
        (True, {"derivatives": "none"}, "round_off"),
    ],
)
def test_a_false_gradient_is_found_in_a_later_layer_of_the_same_class(is_cut, keys, verdict):
    original = chain(a=nn.Linear(8, 16, bias=False), b=nn.Tanh(), c=nn.Linear(16, 16, bias=False))
    port = chain(first=Normed(original.a, False), bend=nn.Tanh(), last=Normed(original.c, is_cut))
    assert compare(port, randn(12, 8), reference_model=original, **keys).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (2, "mismatch")])
def test_a_kernel_with_no_float64_needs_a_true_gradient_for_a_weight_in_another_form(factor, verdict):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x, offset):
            context.save_for_backward(x, offset)
            x, offset = (each.numpy(force=True).astype("float32") for each in (x, offset))
            return torch.from_numpy(x * (1 + offset))

        @staticmethod
        def backward(context, gradient):
            x, offset = context.saved_tensors
            return gradient * (1 + offset), factor * (gradient * x).sum(0)

    class Scale(nn.Module):
        def __init__(self, name, values, function):
            super().__init__()
            self.register_parameter(name, nn.Parameter(values))
            self.function = function

        def forward(self, x):
            return self.function(x, *self.parameters())

    offset = randn(8).div(8).bfloat16().float()
    port, original = Scale("offset", offset, Kernel.apply), Scale("gain", 1 + offset, torch.mul)
    report = compare(chain(a=port), randn(12, 8), reference_model=chain(a=original))
    assert report.verdict == verdict and says(report, "could not be compared in float64"), report
    assert factor == 1 or culprit(report) == ("mismatch", "a", "backward")


def test_a_slight_fault_that_the_outputs_hide_is_still_named_in_the_forward_pass():
    torch.manual_seed(0)
    first, last = nn.Linear(8, 64), nn.Linear(64, 8)
    norms = [nn.LayerNorm(64, eps, elementwise_affine=False) for eps in (1e-5, 1.1e-5)]
    original = chain(first=first, norm=norms[0], act=nn.Tanh(), last=last)
    port = chain(a=copy.deepcopy(first), b=norms[1], c=nn.Tanh(), d=copy.deepcopy(last))
    assert culprit(compare(port, randn(12, 8), reference_model=original)) == ("mismatch", "b", "forward")


class OneByOne(TorchPort):
    def forward(self, input_ids, attention_mask):
        samples = zip(input_ids, attention_mask, strict=True)
        return [TorchPort.forward(self, ids[mask == 1][None])[0] for ids, mask in samples]


@pytest.mark.parametrize(("slip", "verdict"), [(None, "round_off"), ("scale", "mismatch")])
def test_samples_that_run_alone_pair_with_a_padded_batch(slip, verdict):
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    report = compare(
        OneByOne(slip), {"input_ids": tokens(), "attention_mask": mask}, reference_model=Original()
    )
    assert report.verdict == verdict and report.culprit_module == (slip and "stages.1.mixer"), report
