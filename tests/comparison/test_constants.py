"""No constant hides a fault, and varying one makes none."""

import copy

import pytest
import torch
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn
from torch.nn import functional as F

from parity_runner import compare


class Holder(nn.Module):
    def __init__(self, formula, name, tensor, kind):
        super().__init__()
        self.formula, self.name = formula, name
        if kind == "buffer":
            self.register_buffer(name, tensor.clone())
        else:
            self.register_parameter(name, nn.Parameter(tensor.clone(), requires_grad=kind == "trained"))

    def forward(self, x):
        return self.formula(x, getattr(self, self.name))


def in_one_net(ours, theirs, **keys):
    net = around(theirs)
    port = copy.deepcopy(net)
    port.middle = ours
    return compare(port, randn(6, 8), reference_model=net, **keys)


HIDDEN = {  # the constant, its formula, another form of that, and a slip that the constant hides
    "ones": (torch.ones(16), torch.mul, lambda x, c: x / (1 / c), lambda x, c: x * c * c),
    "zeros": (torch.zeros(16), torch.sub, lambda x, c: -c + x, torch.add),
    "one_number": (torch.ones(()), torch.div, lambda x, c: x * c**-1, torch.mul),
}


@pytest.mark.parametrize("kind", ["trained", "frozen", "buffer"])
@pytest.mark.parametrize("name", ["weight", "renamed"])
@pytest.mark.parametrize("case", HIDDEN)
def test_a_slip_behind_a_constant_is_found_and_its_right_form_passes(case, name, kind):
    tensor, formula, right, wrong = HIDDEN[case]
    theirs = Holder(formula, "weight", tensor, kind)
    assert in_one_net(Holder(right, name, tensor, kind), theirs, backward=False).passed
    report = in_one_net(Holder(wrong, name, tensor, kind), theirs, backward=False)
    if (name, kind) == ("renamed", "buffer"):  # it might be the other's inverse
        assert report.verdict == "inconclusive", report
    else:
        assert culprit(report) == ("mismatch", "middle", "forward"), report


def test_a_dropped_bias_is_a_mismatch_and_one_that_cancels_is_none():
    report = in_one_net(nn.LayerNorm(16, bias=False), nn.LayerNorm(16))
    assert culprit(report) == ("mismatch", "middle", "forward") and "`middle.bias`" in report.runs.summary[0]
    shifted = Holder(lambda x, c: (x + c).softmax(-1), "bias", torch.zeros(1), "trained")
    assert in_one_net(nn.Softmax(-1), shifted).passed


@pytest.mark.parametrize(("formula", "passes"), [(lambda x, c: x * (1 + c), True), (lambda x, c: x, False)])
def test_a_gain_that_is_stored_as_its_offset_from_one(formula, passes):
    ours = chain(inner=Holder(formula, "offset", torch.zeros(16), "trained"))
    report = in_one_net(ours, Holder(torch.mul, "weight", torch.ones(16), "trained"), backward=False)
    assert report.verdict == ("round_off" if passes else "inconclusive"), report


def test_a_mask_of_ones_is_not_varied():
    ours = Holder(lambda x, mask: x.masked_fill(mask == 0, 0), "mask", torch.ones(16), "buffer")
    assert in_one_net(ours, Holder(torch.mul, "mask", torch.ones(16), "buffer")).passed


def test_a_frozen_filter_may_stand_for_a_number():
    average = Holder(torch.matmul, "weight", torch.full((16, 16), 1 / 16), "frozen")
    assert in_one_net(average, Lambda(lambda x: x.mean(-1, True).expand_as(x))).passed


def test_a_decay_stays_below_one():
    net = around(Holder(lambda x, a: x * (1 - a**2).sqrt(), "decay", torch.full((16,), 0.99), "trained"))
    report = compare(net, randn(6, 8))
    assert report.verdict == "round_off" and says(report, "`middle.decay`") and not says(report, "NaN")


def test_a_variance_stays_positive():
    net = around(Holder(lambda x, c: x * (c + 1e-5).rsqrt(), "variance", torch.zeros(16), "buffer"))
    report = compare(net, randn(6, 8))
    assert report.verdict == "round_off" and says(report, "`middle.variance`") and not says(report, "NaN")


@pytest.mark.parametrize(("norm", "verdict"), [("after", "round_off"), ("between", "inconclusive")])
def test_in_a_port_that_permutes_its_weights_only_its_own_weights_can_convict(norm, verdict):
    layers = {
        "first": nn.Linear(8, 16),
        "between": nn.LayerNorm(16),
        "last": nn.Linear(16, 4),
        "after": nn.LayerNorm(4),
    }
    original = chain(**{name: each for name, each in layers.items() if name in ("first", "last", norm)})
    port = copy.deepcopy(original)
    for tensor, dim in ((port.first.weight, 0), (port.first.bias, 0), (port.last.weight, 1)):
        tensor.data = tensor.data.flip(dim)
    report = compare(port, randn(6, 8), reference_model=original)
    assert report.verdict == verdict, report
    assert ("trained or random weights" in report.runs.summary[0]) == (verdict == "inconclusive")


class Scaled(nn.Module):
    """Its scale is tiny and no constant, as early in training."""

    def __init__(self, act, moved=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down, self.moved = nn.Linear(8, 16), Lambda(act), nn.Linear(16, 8), moved
        self.scale = nn.Parameter(1e-7 * torch.randn(8))

    def forward(self, x):
        return x + self.scale * self.down(self.act(self.up(x)) / self.moved)


def test_a_gross_fault_counts_though_it_fades_before_the_outputs():
    report = compare(Scaled(F.relu), randn(6, 8), reference_model=Scaled(F.gelu), backward=False)
    assert culprit(report) == ("mismatch", "act", "forward"), report


def test_a_gross_difference_that_is_undone_does_not():
    ours = Scaled(lambda x: 3 * F.gelu(x), moved=3.000001)
    ours.scale.data *= 1e7
    theirs = copy.deepcopy(ours)
    theirs.act, theirs.moved = Lambda(F.gelu), 1.0
    report = compare(ours, randn(6, 8), reference_model=theirs, backward=False)
    assert report.verdict == "round_off" and says(report, "below float32 round-off"), report
