"""Weights are compared before any is replaced."""

import copy

import pytest
import torch
from nets import Spoilt, around, chain, culprit, randn, says, scaled
from torch import nn

from parity_runner import compare
from parity_runner.worker.protocol.schema import Model


def square_net():
    return chain(first=nn.Linear(8, 8), act=nn.Tanh(), second=nn.Linear(8, 8), last=nn.Linear(8, 4))


def converted(change):
    original = square_net()
    port = copy.deepcopy(original)
    port.second.weight.data = change(port.second.weight.data, original).contiguous()
    return compare(port, randn(6, 8), reference_model=original)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w, net: w.T, "transposed"),
        (lambda w, net: w.roll(1, 0), "another order"),
        (lambda w, net: net.first.weight.data.clone(), "the reference's `first.weight`"),
        (lambda w, net: w / 4, "scaled by 0.25"),
        (lambda w, net: w + 1, "shifted by 1"),
        (lambda w, net: w.bfloat16().float(), "rounded"),
        (lambda w, net: w + randn(8, 8) / 1000, "a few updates"),
        (lambda w, net: w.index_fill(0, torch.tensor(3), 0), "some of its elements"),
        (lambda w, net: randn(8, 8) / 4, "never loaded"),
    ],
)
def test_a_wrongly_converted_weight_is_named_with_what_happened_to_it(change, words):
    report = converted(change)
    assert culprit(report) == ("mismatch", "second", "forward"), report
    assert "`second.weight`" in report.runs.summary[0] and words in report.runs.summary[0], report


@pytest.mark.parametrize(
    ("share", "verdict"), [(None, "inconclusive"), (False, "inconclusive"), (True, "round_off")]
)
def test_two_live_models_keep_their_own_random_weights(share, verdict):
    report = compare(square_net(), randn(6, 8), reference_model=square_net(), share_weights=share)
    assert report.verdict == verdict and not len(report.culprits), report
    assert ("share_weights=true" in report.runs.summary[0]) != bool(share)


def test_unrelated_weights_do_not_excuse_a_wrong_kernel():
    report = compare(around(Spoilt(scaled(0.01))), randn(6, 8), reference_model=around(nn.Tanh()))
    assert culprit(report) == ("mismatch", "middle", "forward"), report


def with_permuted_units(original):
    port, order = copy.deepcopy(original), torch.randperm(16)
    for tensor in (port.first.weight, port.first.bias, *port.middle.parameters()):
        tensor.data = tensor.data[order]
    port.last.weight.data = port.last.weight.data[:, order]
    return port


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_differ_are_no_fault_while_the_results_agree(dtype):
    original = around(nn.Tanh())
    report = compare(with_permuted_units(original), randn(6, 8), reference_model=original, dtype=dtype)
    assert report.verdict == "round_off" and says(report, "kept its own values in `first.weight`"), report


@pytest.mark.parametrize("fault", ["frozen", "halved", "kernel"])
def test_the_gradient_of_a_weight_that_differs_is_still_checked(fault):
    original = around(nn.Tanh())
    port = with_permuted_units(original)
    if fault == "frozen":
        port.last.weight.requires_grad_(False)
    else:
        port.last.weight.register_hook(
            lambda g: g if fault == "kernel" and g.dtype == torch.float64 else g / 2
        )
    assert culprit(compare(port, randn(6, 8), reference_model=original)) == ("mismatch", "last", "backward")


def test_a_fault_behind_a_right_permutation_is_blamed_alone():
    original = chain(net=around(nn.Tanh()), act=nn.GELU(), head=nn.Linear(4, 2))
    port = chain(net=with_permuted_units(original.net), act=nn.ReLU(), head=original.head)
    report = compare(port, randn(6, 8), reference_model=original)
    assert culprit(report) == ("mismatch", "act", "forward") and len(report.culprits) == 1, report


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_norm_that_is_folded_into_the_next_layer(dtype):
    original = chain(norm=nn.LayerNorm(8), net=around(nn.GELU()))
    original.norm.weight.data, original.norm.bias.data = 1 + randn(8) / 10, randn(8, seed=1) / 10
    port = copy.deepcopy(original)
    port.net.first.bias.data += port.net.first.weight.data @ port.norm.bias.data
    port.net.first.weight.data *= port.norm.weight.data
    port.norm = nn.LayerNorm(8, elementwise_affine=False)
    assert compare(port, randn(24, 8), reference_model=original, dtype=dtype).passed


@pytest.mark.parametrize(("is_trained", "dtype"), [(True, "float32"), (False, "bfloat16")])
def test_a_folded_batch_norm_may_leave_its_container(is_trained, dtype):
    original = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    if is_trained:
        original(3 * randn(4, 3, 8, 8) + 1)
    port = nn.Sequential(nn.utils.fuse_conv_bn_eval(*original.eval()[:2]), *original[2:]).eval()
    assert compare(port, randn(4, 3, 8, 8), reference_model=original, dtype=dtype).passed


@pytest.mark.parametrize("trains", [False, True])
def test_a_weight_with_no_partner_must_train_if_the_references_does(trains):
    class Dense(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel, self.bias = nn.Parameter(linear.weight.T.clone(), trains), linear.bias

        def forward(self, x):
            return x @ self.kernel + self.bias

    original = around(nn.Tanh())
    port = chain(first=original.first, middle=original.middle, last=Dense(original.last))
    report = compare(port, randn(6, 8), reference_model=original)
    assert culprit(report) == (("round_off", None, None) if trains else ("mismatch", "last", "backward")), (
        report
    )


def test_each_live_model_keeps_its_own_mode_unless_one_is_given():
    ours = around(nn.Dropout(0.5))
    theirs = copy.deepcopy(ours).eval()
    report = compare(ours, randn(6, 8), reference_model=theirs)
    assert culprit(report) == ("mismatch", "middle", "forward") and says(report, "the reference is not"), (
        report
    )
    assert compare(ours, randn(6, 8), reference_model=theirs, mode="eval").passed


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize(("backward", "verdict"), [(True, "mismatch"), (False, "round_off")])
def test_a_weight_that_was_never_registered_does_not_train(backward, verdict):
    original = around(Gain(nn.Parameter(randn(16))))
    port = copy.deepcopy(original)
    port.middle = Gain(randn(16))
    assert compare(port, randn(6, 8), reference_model=original, backward=backward).verdict == verdict


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_running_statistics_are_compared_too(mode):
    original = around(nn.BatchNorm1d(16))
    (
        nn.init.uniform_(original.middle.weight),
        nn.init.uniform_(original.middle.bias),
        original(randn(6, 8, seed=1)),
    )
    port = copy.deepcopy(original)
    port.middle.num_batches_tracked.zero_()
    assert compare(port, randn(6, 8), reference_model=original, mode=mode).passed
    port.middle.running_var.sqrt_()
    report = compare(port, randn(6, 8), reference_model=original, mode=mode)
    assert culprit(report) == ("mismatch", "middle", "forward"), report
    assert compare(port, randn(6, 8), reference_model=original, mode=mode, share_weights=True).passed


@pytest.mark.parametrize("is_trained", [False, True])
def test_statistics_that_the_candidate_does_not_track_are_missing(is_trained):
    ours, theirs = (around(nn.BatchNorm1d(16, track_running_stats=tracks)) for tracks in (False, True))
    if is_trained:
        theirs(randn(6, 8))
    report = compare(ours, randn(6, 8), reference_model=theirs, share_weights=True)
    assert culprit(report) == ("mismatch", "middle", "forward"), report


class Turn(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("rates", (0.7 ** torch.arange(16.0)).to(dtype), persistent=False)

    def forward(self, x):
        return x * (900 * torch.arange(len(x))[:, None] * self.rates.float()).cos().to(x.dtype)


@pytest.mark.parametrize(("dtype", "passes"), [(torch.bfloat16, False), (torch.float32, True)])
def test_the_reference_keeps_a_buffer_as_wide_as_it_was_built(dtype, passes):
    theirs = around(nn.Identity()).bfloat16()
    ours = copy.deepcopy(theirs)
    ours.middle, theirs.middle = Turn(dtype), Turn(torch.float32)
    report = compare(ours, randn(6, 8).bfloat16(), reference_model=theirs, dtype="as_built")
    assert (report.passed, report.culprit_module) == (passes, None if passes else "middle"), report


BUILT = """
import os
class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", float(os.environ.get("BASE", 2)) ** -torch.arange(8.0))
        self.register_buffer("features", torch.randn(8))
        self.register_buffer("order", torch.randperm(8))
        seeded = torch.Generator().manual_seed(int(os.environ.get("SEED", 0)))
        self.register_buffer("table", torch.rand(8, generator=seeded), persistent=False)
    def forward(self, x):
        return (x * self.rates + self.features).cos()[:, self.order] + self.table
def build():
    torch.randn(int(os.environ.get("EXTRA_DRAWS", 0)))
    net = nn.Sequential(nn.Linear(8, 8), Wave(), nn.Linear(8, 4))
    net[2].weight.data *= float(os.environ.get("FACTOR", 1))
    return net
def inputs():
    return torch.randn(6, 8)
"""


def test_weights_that_both_sides_drew_are_shared_unless_that_is_refused(run):
    report = run(BUILT, env={"EXTRA_DRAWS": "3"})
    assert report.verdict == "round_off" and says(report, "took the reference's values"), report
    assert run(BUILT, env={"EXTRA_DRAWS": "3"}, share_weights=False).verdict == "inconclusive"


@pytest.mark.parametrize("variable", ["BASE", "SEED"])
def test_a_computed_buffer_is_never_shared(run, variable):
    assert culprit(run(BUILT, env={variable: "3"}, share_weights=True)) == ("mismatch", "1", "forward")


def test_a_fused_draw_is_shared_though_its_first_part_is_the_references(run, tmp_path):
    fused = """
    class Both(nn.Module):
        def __init__(self, sizes):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(8, size) for size in sizes)
        def forward(self, x):
            return torch.cat([part(x) for part in self.parts], 1).tanh()
    def build(sizes=(16,)):
        return Both(sizes)
    def inputs():
        return torch.randn(6, 8)
    """
    names = {"parts.0": ["parts.0", "parts.1"]}
    apart = Model(source="file", path=str(tmp_path / "net.py"), args={"sizes": [12, 4]}, rename=names)
    assert run(fused, reference={"model": apart}).verdict == "round_off"


def test_a_drawn_weight_that_was_scaled_is_kept(run):
    assert culprit(run(BUILT, env={"FACTOR": "0.5"})) == ("mismatch", "2", "forward")


def test_a_trace_keeps_its_own_build_and_gives_the_reference_its_checkpoint(run, tmp_path):
    run(BUILT, env={"BASE": "3"}, reference={"env": {"BASE": "3"}}, save_trace=str(tmp_path / "other"))
    assert culprit(run(BUILT, load_trace=str(tmp_path / "other"))) == ("mismatch", "1", "forward")

    plain = "def build():\n    return nn.Linear(8, 4)\ndef inputs():\n    return torch.randn(6, 8)\n"
    run(plain)
    torch.save(nn.Linear(8, 4).state_dict(), tmp_path / "trained.pt")
    trained = Model(source="file", path=str(tmp_path / "net.py"), weights=str(tmp_path / "trained.pt"))
    run(trained, save_trace=str(tmp_path / "trained"))
    assert run(plain, load_trace=str(tmp_path / "trained")).verdict == "round_off"


class Rescaled(nn.Linear):
    def __init__(self, factor, share_of_gradient=1.0):
        super().__init__(16, 16)
        self.factor, self.share = factor, share_of_gradient

    def forward(self, x):
        weight = self.weight * self.share + self.weight.detach() * (1 - self.share)
        return nn.functional.linear(x, weight / self.factor, self.bias)


@pytest.mark.parametrize("factor", [4, 3])
@pytest.mark.parametrize(("share", "verdict"), [(1.0, "round_off"), (0.5, "mismatch")])
def test_the_gradient_of_a_scaled_weight_is_divided_by_its_factor(factor, share, verdict):
    original = around(Rescaled(1))
    port = copy.deepcopy(original)
    port.middle.factor, port.middle.share = factor, share
    port.middle.weight.data *= factor
    assert compare(port, randn(6, 8), reference_model=original).verdict == verdict
