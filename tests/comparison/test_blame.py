"""Which op is named, and which of a call's passes are listed."""

import contextlib

import pytest
import torch
from nets import Lambda, Spoilt, around, chain, randn, scaled
from torch import nn

from parity_runner import compare


@torch.library.custom_op("blame::pair", mutates_args=())
def pair(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its second result is far off below float64."""
    return x.sin(), x.cos() * (1 if x.dtype == torch.float64 else 3)


@torch.library.custom_op("blame::slightly_off", mutates_args=())
def slightly_off(x: torch.Tensor) -> torch.Tensor:
    return x * (1 if x.dtype == torch.float64 else 1.01)


@torch.library.custom_op("blame::with_slope", mutates_args=())
def with_slope(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its backward formula ignores the gradient of the second result."""
    return x.sin(), x.cos()


with_slope.register_autograd(
    lambda ctx, of_sine, of_slope: of_sine * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


@contextlib.contextmanager
def spoilt_on_the_cpu(name, spoil):
    """`spoil(args, result)` is called after that kernel has run in float32."""
    op = getattr(torch.ops.aten, name).default
    healthy = torch.library.get_kernel(op, "CPU")

    def kernel(keys, *args, **kwargs):
        result = healthy.call_boxed(keys, *args, **kwargs)
        if args[0].dtype == torch.float32:
            spoil(args, result)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CPU", with_keyset=True, allow_override=True)
        yield


@pytest.mark.parametrize(("used", "op"), [(0, "blame.slightly_off"), (1, "blame.pair")])
def test_an_op_is_blamed_only_for_a_result_that_is_used(used, op):
    report = compare(lambda x: slightly_off(pair(x)[used]), randn(6, 8), backward=False)
    assert (report.verdict, report.culprit_op) == ("mismatch", op)


@pytest.mark.parametrize(
    ("function", "verdict"), [(lambda x: with_slope(x)[0], "round_off"), (with_slope, "mismatch")]
)
def test_a_formula_answers_only_for_the_results_that_are_used(function, verdict):
    assert compare(function, randn(6, 8)).verdict == verdict


def test_an_op_is_blamed_for_the_statistics_that_it_overwrites():
    with spoilt_on_the_cpu("native_batch_norm", lambda args, result: args[4].mul_(1.01)):
        report = compare(chain(norm=nn.BatchNorm1d(8)), randn(6, 8))
    assert (report.verdict, report.culprit_op) == ("mismatch", "aten.native_batch_norm")


def test_a_forward_finding_is_listed_beside_a_worse_backward_one():
    narrowed = Spoilt(
        scaled(0.01), "backward", lambda x: x.tanh() if x.dtype == torch.float64 else x.half().float().tanh()
    )
    report = compare(around(narrowed), randn(6, 8))
    assert report.culprits[["verdict", "phase"]].values.tolist() == [
        ["mismatch", "backward"],
        ["precision_loss", "forward"],
    ]


@pytest.mark.parametrize("ops", [["tanh"], ["tanh", "tanh_backward"]])
def test_a_backward_pass_after_a_wrong_forward_one_is_listed_only_if_its_own_op_is_wrong(ops):
    with contextlib.ExitStack() as stack:
        for name in ops:
            stack.enter_context(spoilt_on_the_cpu(name, lambda args, result: result.mul_(1.01)))
        report = compare(around(Lambda(lambda x: (x.tanh() * 2).sin())), randn(6, 8))
    assert list(report.culprits.op) == [f"aten.{name}" for name in ops]


def test_calls_of_one_class_with_other_ops_are_each_blamed():
    net = chain(one=Lambda(slightly_off), two=Lambda(lambda x: pair(x)[1]))
    report = compare(net, randn(6, 8), backward=False)
    assert list(report.culprits.op) == ["blame.slightly_off", "blame.pair"]


def test_an_op_is_blamed_beside_a_mask_of_infinities():
    mask = torch.full((8, 8), -torch.inf).triu(1)
    masked = Lambda(lambda x: (x + mask.to(x.dtype)).softmax(-1).sin())
    with spoilt_on_the_cpu("_softmax", lambda args, result: result.mul_(1.01)):
        report = compare(around(masked, width=8), randn(8, 8), backward=False)
    assert (report.verdict, report.culprit_op) == ("mismatch", "aten._softmax")
