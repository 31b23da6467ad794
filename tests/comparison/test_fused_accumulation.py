"""A backward function that adds to its weight's `.grad` itself, as fused kernels do."""

import pytest
import torch
from nets import around, culprit, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_runner import compare, watch
from parity_runner.api.watching.tape import Tape


class AddsToGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, slip):
        ctx.save_for_backward(x)
        ctx.weight, ctx.slip = weight, slip
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.weight
        is_scaled = ctx.slip == "scaled" or (ctx.slip == "scaled_if_narrow" and x.dtype != torch.float64)
        own = (grad.t() @ x.to(grad.dtype)).to(weight.dtype) * (1.05 if is_scaled else 1)
        if weight.is_leaf and weight.grad is not None and ctx.slip != "overwrites":
            weight.grad.data += own
        else:
            weight.grad = own.clone()
        return (grad @ weight.to(grad.dtype)).to(x.dtype), own if ctx.slip == "returned_too" else None, None


class Marked(nn.Parameter):
    pass


class Fused(nn.Module):
    def __init__(self, slip=None, kind=nn.Parameter):
        super().__init__()
        self.weight, self.slip = kind(randn(16, 16) / 4), slip

    def forward(self, x):
        return AddsToGrad.apply(x, self.weight * 1 if self.slip == "into_a_copy" else self.weight, self.slip)


def assert_judged_rightly(report, slip):
    assert culprit(report) == ("mismatch", "middle", "backward") if slip else report.verdict == "round_off"


@pytest.mark.parametrize("keys", [{}, {"derivatives": "all"}, {"autocast": "bfloat16"}], ids=str)
@pytest.mark.parametrize("slip", [None, "scaled", "scaled_if_narrow", "returned_too", "into_a_copy"])
def test_what_it_adds_counts_as_the_gradient(slip, keys):
    assert_judged_rightly(compare(around(Fused(slip)), randn(6, 8), **keys), slip)


@pytest.mark.parametrize("slip", [None, "returned_too"])
def test_the_weight_may_be_of_a_subclass(slip):
    assert_judged_rightly(compare(around(Fused(slip, Marked)), randn(6, 8)), slip)


def test_under_autocast_a_hook_on_an_ordinary_gradient_is_still_held_to_float32():
    def spoil(weight):
        weight.grad *= 1 if weight.dtype == torch.float64 else 1.001

    net = around(nn.Linear(16, 16))
    net.middle.weight.register_post_accumulate_grad_hook(spoil)
    assert_judged_rightly(compare(net, randn(6, 8), autocast="bfloat16"), "spoilt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("slip", [None, "scaled_if_narrow", "overwrites"])
def test_a_watched_loop_may_accumulate_so_over_several_batches(slip, dtype):
    net = around(Fused(slip)).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    with watch(net) as watched:
        for seed, scale in enumerate([1, 1, 1, 1e-3]):
            (net(randn(6, 8, seed=seed).to(dtype)).float().square().mean() * scale).backward()
        optimizer.step()
    assert_judged_rightly(watched.reports[0], slip)


def test_a_watched_kernel_may_run_in_several_reentrant_checkpoints():
    class Twice(Fused):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(super().forward, x, use_reentrant=True).tanh()
            return x

    net = around(Twice())
    with watch(net) as watched:
        net(randn(6, 8)).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
    assert watched.reports[0].verdict == "round_off"


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("slip", [None, "overwrites"])
def test_a_kernel_that_the_loop_calls_itself_is_checked_in_every_batch(slip, is_checkpointed):
    net = nn.ModuleDict({"body": nn.Linear(16, 16), "head": nn.Linear(16, 16, bias=False)})

    def head(x):
        return AddsToGrad.apply(x, net.head.weight, slip)

    with watch(net) as watched:
        for seed in range(3):
            x = net.body(randn(6, 16, seed=seed))
            (
                checkpoint(head, x, use_reentrant=True) if is_checkpointed else head(x)
            ).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
    assert watched.reports[0].verdict == ("mismatch" if slip else "round_off")


def test_a_gradient_that_the_copy_of_a_step_lacks_is_no_pass(monkeypatch):
    """The tape is made to take a function's weight for a constant."""
    monkeypatch.setattr(
        Tape, "in_node", property(lambda tape: False, lambda tape, value: None), raising=False
    )
    net = nn.ModuleDict({"body": nn.Linear(16, 16), "head": nn.Linear(16, 16, bias=False)})
    with watch(net) as watched:
        for seed in range(2):
            AddsToGrad.apply(
                net.body(randn(6, 16, seed=seed)), net.head.weight, None
            ).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
    report = watched.reports[0]
    assert report.verdict == "inconclusive" and "`head.weight`" in report.runs.summary[0]
