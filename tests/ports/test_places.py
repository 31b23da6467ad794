"""Where a dump's fault is placed, when the tensor that is wrong is too far off to pair."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import chain, culprit, randn
from torch import nn

from parity_runner import compare


@pytest.fixture
def check(tmp_path):
    def check_dump(original, x, **arrays):
        np.savez(tmp_path / "dump.npz", **{name: each.detach().numpy() for name, each in arrays.items()})
        return compare(tmp_path / "dump.npz", x, reference_model=original.eval())

    return check_dump


def varied(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight, 0, 0.3)
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.feed = nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 24)

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.feed(self.norm(x))


@pytest.mark.parametrize(("slip", "place"), [("wiring", "block"), ("norm", "block.norm")])
def test_a_right_layer_that_is_given_another_tensor_is_not_blamed(check, slip, place):
    original, x = varied(chain(first=nn.Linear(8, 24), block=Block())), randn(4, 10, 8)
    block, first = original.block, original.first(x)
    mixed = block.mix(first)
    normed = block.norm(first) if slip == "wiring" else block.norm(first + mixed).cos()
    fed = block.feed(normed)
    report = check(
        original, x, first=first, mixed=mixed, total=first + mixed, n=normed, f=fed, y=first + mixed + fed
    )
    assert culprit(report) == ("mismatch", place, "forward"), report
    clears_it = "`block.norm` (LayerNorm) gives the candidate's result from the candidate's `first`"
    assert (clears_it in report.runs.summary[0]) == (slip == "wiring")
    assert report.culprits.source[0].startswith(__file__)


def image_net():
    layers = {"pool": nn.MaxPool2d(2), "second": nn.Conv2d(6, 5, 3), "mean": nn.AdaptiveAvgPool2d(1)}
    return varied(chain(first=nn.Conv2d(3, 6, 3), **layers, flatten=nn.Flatten(), head=nn.Linear(5, 20)))


def image_dump(net, x, shift=0, factor=1):
    first = net.first(x)
    pooled = F.max_pool2d(first.roll(shift, -1), 2)
    second = net.second(pooled)
    mean = second.mean((2, 3)) * factor
    planes = {"first": first, "pooled": pooled, "second": second}
    return {**{n: each.permute(0, 2, 3, 1) for n, each in planes.items()}, "mean": mean, "y": net.head(mean)}


@pytest.mark.parametrize(("slip", "place"), [({"shift": 1}, "pool"), ({"factor": 16}, "mean")], ids=str)
def test_a_wrong_pooling_is_named_though_it_has_no_weights(check, slip, place):
    net, x = image_net(), randn(8, 3, 14, 14)
    assert check(net, x, **image_dump(net, x)).verdict == "round_off"
    report = check(net, x, **image_dump(net, x, **slip))
    assert culprit(report) == ("mismatch", place, "forward"), report


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, x):
        return self.left(x) * self.right(x)


@pytest.mark.parametrize(("shows_right", "place"), [(True, "both.left"), (False, "both")])
def test_of_two_branches_that_are_missing_neither_is_blamed(check, shows_right, place):
    net, x = varied(chain(first=nn.Linear(8, 24), both=Branches(), last=nn.Linear(24, 9))), randn(40, 8)
    first = net.first(x)
    left, right = first @ net.both.left.weight, net.both.right(first)
    shown = right if shows_right else right.sin().exp()
    report = check(net, x, first=first, left=left, right=shown, both=left * right, y=net.last(left * right))
    assert culprit(report) == ("mismatch", place, "forward"), report


def test_a_far_pair_is_listed_only_if_what_follows_from_it_agrees(check):
    net, x = varied(chain(a=nn.Linear(8, 24), b=nn.Linear(24, 16), c=nn.Linear(16, 9))), randn(40, 8)
    true = net.a(x)
    real, like = (true + share * true.roll(1, 0) for share in (0.3, 0.2))
    rest = {"b": net.b(real), "c": net.c(net.b(real))}
    for name, array in (("real", real), ("like", like)):
        report = check(net, x, **{name: array}, **rest)
        assert report.verdict == "mismatch", report
        assert (name in set(report.pairs.dropna(subset="view").candidate)) == (name == "real")


def test_copies_and_look_alikes_do_not_crowd_out_a_sample_that_ran_alone(check):
    net, x = varied(chain(conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8))).eval(), randn(12, 3, 7, 7)
    made = {"conv": net.conv(x), "norm": net(x), "copy": net(x)}
    alone = {f"{name}{n}": each for name, whole in made.items() for n, each in enumerate(whole.split(1))}
    report = check(net, x, **alone)
    assert report.verdict == "round_off", report
    assert list(report.pairs.dropna(subset="view").reference.value_counts()) == [12, 12]


@pytest.mark.parametrize(("is_factor", "verdict"), [(True, "mismatch"), (False, "inconclusive")])
def test_another_algorithm_may_explain_slight_noise_but_no_slight_factor(check, is_factor, verdict):
    net, x = varied(chain(conv=nn.Conv2d(3, 8, 3))), randn(4, 3, 10, 10)
    true = net(x)
    assert check(net, x, y=true * (1 + 6e-6 * (1 if is_factor else randn(*true.shape)))).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (1.003, "mismatch")])
def test_a_long_sum_of_equal_terms_may_round_one_way(check, factor, verdict):
    x = randn(4, 8, 1, 1).abs().repeat(1, 1, 64, 64)
    mean = x.flatten(2).numpy().cumsum(2)[..., -1] / np.float32(64 * 64)
    assert np.abs(mean / x[..., 0, 0].numpy() - 1).max() > 2e-5
    net = chain(mean=nn.AdaptiveAvgPool2d(1))
    assert check(net, x, y=torch.from_numpy(mean * factor)).verdict == verdict


def test_a_first_layer_that_spoils_all_the_others_is_named(check):
    net, x = varied(chain(a=nn.Linear(8, 24), b=Block(), c=Block())), randn(40, 8)
    first = net.a(x) * 6
    report = check(net, x, a=first, b=net.b(first), c=net.c(net.b(first)))
    assert culprit(report) == ("mismatch", "a", "forward"), report


def test_a_look_alike_at_the_end_of_a_short_dump_is_no_fault(check):
    net, x = varied(chain(a=nn.Linear(8, 24), b=nn.Linear(24, 16), c=nn.Linear(16, 9))), randn(40, 8)
    assert check(net, x, a=net.a(x), product=net.a(x) @ net.b.weight.T).verdict == "inconclusive"


@pytest.mark.parametrize(("is_whole", "verdict"), [(True, "mismatch"), (False, "inconclusive")])
def test_samples_that_ran_alone_show_whether_a_dump_goes_on_behind_a_fault(check, is_whole, verdict):
    net = varied(chain(a=nn.Linear(8, 24), b=nn.Linear(24, 24), c=nn.Linear(24, 16), d=nn.Linear(16, 9)))
    x, made = randn(3, 12, 8), {}
    made["a"] = net.a(x)
    if is_whole:
        made["b"] = made["a"] @ net.b.weight
        made |= {"c": net.c(made["b"]), "d": net.d(net.c(made["b"]))}
    alone = {f"{name}{n}": each for name, whole in made.items() for n, each in enumerate(whole.split(1))}
    report = check(net, x, **alone)
    assert report.verdict == verdict and (report.culprit_module == "b") == is_whole, report
