"""Planted faults are found, called by the right name, and charged to the right module."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Lambda, Spoilt, around, chain, culprit, randn, scaled
from torch import nn
from torch.nn import functional
from torchvision.ops import StochasticDepth

from parity_runner import compare
from parity_runner.verdicts import VERDICTS

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def setting(index, value):
    def spoil(values):
        values = values.clone()
        values[index] = value
        return values

    return spoil


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-5), ("bfloat16", 0.03), ("float16", 0.005)])
def test_a_small_factor_is_found(dtype, size, phase):
    report = compare(around(Spoilt(scaled(size), phase)), randn(32, 8), dtype=dtype)
    assert culprit(report) == ("mismatch", "middle", phase)
    assert set(report.tensors.query("verdict == 'mismatch'").module) == {"middle"}


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_one_non_finite_gradient_is_charged_to_its_maker_alone(value):
    report = compare(around(Spoilt(setting((1, 2), value), "backward")), randn(6, 8))
    assert culprit(report) == ("mismatch", "middle", "backward")
    (row,) = report.tensors.query("verdict == 'mismatch'").itertuples()
    assert (row.cause, list(row.worst_index)) == ("non_finite", [1, 2])


def test_one_element_in_half_a_million():
    def nudge_corner(values):
        return setting((-1, -1), values[-1, -1] + 0.002 * values.std())(values)

    report = compare(around(Spoilt(nudge_corner), 2048), randn(256, 8))
    assert culprit(report) == ("mismatch", "middle", "forward")
    assert "one element, [255, 2047]" in report.culprits.pattern[0]


@pytest.mark.parametrize(
    ("index", "words"),
    [((slice(None), 3), "channel 3"), ((-1,), "the last sample"), ((..., -1), "the border")],
)
def test_the_pattern_says_where(index, words):
    net = chain(conv=nn.Conv2d(3, 6, 1), middle=Spoilt(setting(index, 0.0)))
    assert compare(net, randn(3, 3, 7, 7)).culprits.pattern[0].startswith(f"zeros in {words}")


def test_the_pattern_gives_a_constant_factor():
    assert "factor of 1.01" in compare(around(Spoilt(scaled(0.01))), randn(6, 8)).culprits.pattern[0]


def test_a_pole_in_one_element_does_not_hide_a_fault_in_the_others():
    x = setting((0, 0), -1.0)(randn(8, 8).abs())
    layer = Spoilt(scaled(0.05), "backward", torch.log1p)
    assert culprit(compare(chain(log=layer), x, dtype="bfloat16")) == ("mismatch", "log", "backward")


def test_noisy_attention_does_not_hide_a_factor():
    layer = Spoilt(scaled(0.05), "backward", lambda x: functional.scaled_dot_product_attention(*x))
    report = compare(chain(attend=layer), randn(3, 4, 4, 6, 8) * 3, dtype="bfloat16")
    assert culprit(report) == ("mismatch", "attend", "backward")


def test_the_loss_does_not_count_toward_what_was_seen():
    assert compare(lambda x: (x * 1e-9).prod(), randn(8)).verdict == "inconclusive"


def test_a_fault_beside_a_huge_mask():
    def scores(x):
        wrong = x + 0.001 * x.detach() * (x.dtype != torch.float64)
        return wrong.masked_fill(torch.ones(16, 16).triu(-4) > 0, -1e9)

    net = chain(fc=nn.Linear(8, 16), scores=Lambda(scores), softmax=nn.Softmax(0))
    assert culprit(compare(net, randn(16, 8))) == ("mismatch", "scores", "forward")


def test_a_kernel_that_ignores_strides_gets_the_real_strides():
    def kernel(x):
        if x.dtype == torch.float32:
            x = x - x.detach() + x.detach().as_strided(x.shape, (x.size(1), 1))
        return x.sin()

    net = chain(fc=nn.Linear(8, 12), half_of=Lambda(lambda x: x[:, :6]), kernel=Lambda(kernel))
    assert culprit(compare(net, randn(5, 8))) == ("mismatch", "kernel", "forward")


def test_ties_do_not_excuse_a_wrong_pool_backward():
    pool = Spoilt(scaled(0.5), "backward", lambda x: functional.max_pool2d(x, 2))
    report = compare(chain(conv=nn.Conv2d(1, 4, 1), pool=pool), torch.ones(2, 1, 8, 8))
    assert culprit(report) == ("mismatch", "pool", "backward")


def test_a_changed_rule_at_a_boundary_is_a_mismatch():
    def rectify(x):  # passes the gradient at exactly zero, in float32 only
        return x * (x >= 0) if x.dtype == torch.float32 else x.relu()

    assert culprit(compare(chain(act=Lambda(rectify)), randn(9, 8).round())) == (
        "mismatch",
        "act",
        "backward",
    )


def test_one_branch_of_a_residual_is_told_from_the_other():
    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Tanh(), Spoilt(scaled(1e-4), "backward")

        def forward(self, x):
            return self.left(x) + self.right(x) + x

    report = compare(around(Fork()), randn(6, 8))
    assert set(report.tensors.query("verdict == 'mismatch'").module) == {"middle.right"}


@pytest.mark.parametrize("hooked", ["input", "output"])
def test_a_hook_on_a_boundary_tensor_is_charged_to_the_module_that_set_it(hooked):
    def layer(x):
        y = x.tanh()
        if x.dtype == torch.float32:
            (x if hooked == "input" else y).register_hook(scaled(0.01))
        return y

    assert culprit(compare(around(Lambda(layer)), randn(6, 8))) == ("mismatch", "middle", "backward")


def test_a_fault_in_an_in_place_layer_after_a_view():
    class Leaky(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * (2 if grad.dtype == torch.float64 else 2.001)

    report = compare(around(Lambda(Leaky.apply)), randn(3, 5, 8))
    assert culprit(report) == ("mismatch", "middle", "backward")


def test_a_parameter_gradient_and_a_buffer():
    net = around(nn.BatchNorm1d(16))
    net.first.bias.register_hook(lambda grad: grad if grad.dtype == torch.float64 else grad + 1e-3)

    def drift(module, args, output):
        if output.dtype == torch.float32:
            module.running_var.data.mul_(1.001)

    net.middle.register_forward_hook(drift)
    wrong = compare(net, randn(6, 8)).tensors.query("verdict == 'mismatch'")
    assert set(zip(wrong.module, wrong["name"], strict=True)) == {
        ("first", "bias"),
        ("middle", "running_var"),
    }


@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
@pytest.mark.parametrize("cut_in", [torch.float32, torch.float64])
def test_a_gradient_on_one_side_only_is_charged_where_it_is_cut(cut_in, shape):
    report = compare(around(Lambda(lambda x: (x.detach() if x.dtype == cut_in else x).sin())), randn(*shape))
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "middle", "backward", "missing")


def test_passing_on_the_wrong_tensor():
    class Picks(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            y = self.act(x)
            return x if x.dtype == torch.float32 else y

    assert culprit(compare(around(Picks()), randn(6, 8), backward=False)) == ("mismatch", "middle", "forward")


def test_a_draw_that_cannot_be_shared_is_no_pass():
    noisy = around(Lambda(lambda x: x + torch.randn_like(x)))
    report = compare(around(Lambda(lambda x: x * 1)), randn(6, 8), reference_model=noisy, share_weights=True)
    assert culprit(report) == ("inconclusive", "middle", "forward")


def test_a_changed_shape_is_charged_once():
    trim = Lambda(lambda x: x[:, :-1].sin() if x.dtype == torch.float32 else x.sin())
    net = chain(
        fc=nn.Linear(8, 8), trim=trim, act=nn.Tanh(), pool=Lambda(lambda x: x.mean(1)), out=nn.Linear(6, 2)
    )
    report = compare(net, randn(6, 8))
    assert culprit(report) == ("mismatch", "trim", "forward")
    assert list(report.tensors.query("verdict == 'mismatch'").cause) == ["shape"]


def test_another_dtype_is_a_mismatch():
    counts = Lambda(
        lambda x: (x.sin(), (x > 0).sum(1, dtype=torch.int32 if x.dtype == torch.float32 else None))
    )
    assert compare(chain(count=counts), randn(6, 8)).runs.cause[0] == "dtype"
    report = compare(
        lambda x: x.sin().double(), randn(6), reference_model=torch.sin, reference={"dtype": "float32"}
    )
    assert (report.verdict, report.runs.cause[0]) == ("mismatch", "dtype")


def test_zero_weights_do_not_hide_a_fault():
    net = around(Spoilt(scaled(0.01), "backward"))
    nn.init.zeros_(net.last.weight)
    assert culprit(compare(net, randn(6, 8))) == ("mismatch", "middle", "backward")


@pytest.mark.parametrize("size", [0.0, 1e-4])
def test_a_branch_that_stochastic_depth_drops_is_still_checked(size):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.drop = Spoilt(scaled(size), "backward"), StochasticDepth(0.999, "row")

        def forward(self, x):
            return x + self.drop(self.act(x))

    report = compare(around(Residual()), randn(2, 8))
    assert culprit(report) == (("mismatch", "middle.act", "backward") if size else ("round_off", None, None))
    assert report.runs.tensors_inconclusive[0] == 0
    assert "dropped whole branches" in report.runs.notes[0][0]


class Summing(torch.autograd.Function):
    """Adds a bias, and sums its gradient in the way that it is told to."""

    @staticmethod
    def forward(ctx, x, bias, add_up):
        ctx.add_up = add_up
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0) if grad.dtype == torch.float64 else ctx.add_up(grad), None


class Bias(nn.Module):
    def __init__(self, add_up):
        super().__init__()
        self.bias, self.add_up = nn.Parameter(torch.randn(4)), add_up

    def forward(self, x):
        return Summing.apply(x, self.bias, self.add_up)


def one_by_one(terms):
    return torch.from_numpy(terms.numpy().cumsum(0)[-1])


def summed(add_up, count=200_000, **keys):
    return compare(chain(bias=Bias(add_up)), randn(count, 4), derivatives="none", **keys)


def test_one_term_lost_in_a_long_sum():
    assert culprit(summed(lambda terms: terms[:-1].sum(0))) == ("mismatch", "bias", "backward")


@pytest.mark.parametrize("fewest", [1, 400])  # with 400, the repeats agree on most of their error
def test_a_race_that_loses_terms_is_a_mismatch(fewest):
    scheduler = np.random.default_rng(0)
    report = summed(lambda terms: terms[scheduler.integers(fewest, 500) :].sum(0), repeats=4)
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "bias", "backward", "race")


def test_a_varying_order_is_nondeterministic():
    scheduler = np.random.default_rng(0)

    def shuffled(terms):
        return one_by_one(terms[scheduler.permutation(len(terms))] * 1.1) / 1.1

    report = summed(shuffled, 5000, repeats=5, determinism="stock")
    assert culprit(report) == ("nondeterministic", "bias", "backward") and report.passed
    assert report.tensors.query("role == 'param_grad'").distinct_values.item() > 1
    assert "determinism=strict does not remove the variation." in report.runs.notes[0]


def test_strict_determinism_removes_the_variation_of_indexing():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(5, 16))

        def forward(self, index):
            return self.rows[index].sin()

    # On a busy machine the threads may run one after the other. With more work, they have to take turns.
    for count in (100_000, 400_000, 1_600_000):
        index = torch.randint(0, 5, (count,))
        stock = compare(chain(lookup=Lookup()), index, determinism="stock", threads=2, repeats=8)
        if stock.verdict != "round_off":
            break
    assert culprit(stock) == ("nondeterministic", "lookup", "backward")
    assert "determinism=strict removes the variation." in stock.runs.notes[0]
    assert compare(chain(lookup=Lookup()), index, threads=2, repeats=4).verdict == "round_off"


def test_a_hidden_cast_is_named_with_its_line():
    report = compare(around(Lambda(lambda x: x.float().tanh().to(x.dtype))), randn(6, 8), dtype="float64")
    assert culprit(report) == ("precision_loss", "middle", "forward")
    assert "delivers 7 digits, as float32 does" in report.runs.summary[0]
    assert "test_faults.py:" in report.runs.summary[0]


def test_a_float32_constant_in_a_float64_run_is_precision_loss():
    report = compare(around(Lambda(lambda x: x * torch.tensor([0.1]))), randn(6, 8), dtype="float64")
    assert culprit(report) == ("precision_loss", "middle", "forward")


def test_narrowing_inside_a_kernel_is_precision_loss():
    def eleven_bits(values):
        return (values.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)

    report = compare(around(Spoilt(eleven_bits), 64), randn(32, 8))
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "middle", "forward", "narrowing")


@pytest.mark.parametrize("where", ["operand", "result"])
def test_digits_that_are_cut_off_are_precision_loss(where):
    def cut(values):
        return (values.view(torch.int32) & ~0x1FFF).view(torch.float32)

    def sine(x):
        return (x + (cut(x.detach()) - x.detach()) if x.dtype == torch.float32 else x).sin()

    report = compare(around(Spoilt(cut) if where == "result" else Lambda(sine)), randn(32, 8))
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "middle", "forward", "narrowing")


def test_an_accumulator_that_stalls_is_precision_loss():
    net = chain(table=nn.Embedding(2, 8), mean=Lambda(lambda x: x.mean(0)))
    report = compare(net, torch.arange(6000) % 2, dtype="bfloat16")
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "table", "backward", "accumulator")


class Normed(nn.LayerNorm):
    """Adds its weight's gradient up row by row in the given dtype, and may leave the last rows out."""

    def __init__(self, accumulator, rows=None):
        super().__init__(8, bias=False)
        self.accumulator, self.rows = accumulator, rows

    def forward(self, x):
        weights = self.weight.expand_as(x) * 1
        if x.dtype != torch.float64:
            weights.register_hook(self.added_up)
        return functional.layer_norm(x, (8,)) * weights

    def added_up(self, terms):
        total = sum(terms[: self.rows].to(self.accumulator))
        return functional.pad(total[None].to(terms.dtype), (0, 0, 0, len(terms) - 1))


@pytest.mark.parametrize(
    ("norm", "verdict"),
    [
        (Normed(torch.float32), "round_off"),
        (Normed(torch.bfloat16), "precision_loss"),
        (Normed(torch.float32, rows=1200), "mismatch"),
    ],
    ids=["right", "stalls", "loses terms"],
)
def test_a_stalled_sum_is_told_from_lost_terms_where_integers_cannot_count(norm, verdict):
    net = chain(norm=norm, mean=Lambda(lambda x: x.mean(0)))
    assert compare(net, randn(2048, 8) + 3 * randn(8, seed=1), dtype="bfloat16").verdict == verdict


class Saturating(Normed):
    """Its weight's gradient is cut off at a fixed size, which short sums and small integers never reach."""

    def added_up(self, terms):
        return super().added_up(terms).clamp(-0.34, 0.34)


def test_a_narrow_gradient_is_allowed_a_large_error_only_if_its_accumulator_is_seen_to_be_narrow():
    def report_on(norm):
        torch.manual_seed(0)
        net = chain(norm=norm, mean=Lambda(lambda x: x.mean(0)))
        return compare(net, randn(400, 8) + 3 * randn(8, seed=1), dtype="bfloat16")

    for report, passes in (
        (report_on(Normed(torch.bfloat16)), True),
        (report_on(Saturating(torch.float32)), False),
    ):
        error = report.tensors.query("role == 'param_grad'").error.max()
        assert 0.05 < error < 0.25 and report.passed == passes, report


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 17), ("bfloat16", 4)])
def test_a_result_with_a_few_digits_too_few_is_no_matter_of_order(dtype, bits):
    def rounded(values):  # on the bits, as inside a kernel: a round() would be seen, as quantising
        last = 1 << 24 - bits
        return (values.float().view(torch.int32) + last // 2 & -last).view(torch.float32).to(values.dtype)

    report = compare(
        around(Spoilt(rounded, "backward", lambda x: functional.layer_norm(x, (64,))), 64),
        randn(32, 8),
        dtype=dtype,
    )
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "middle", "backward", "narrowing")


@pytest.mark.parametrize("channel", [3, 100, 500])
def test_one_wrong_channel_shows_in_the_tail_of_honest_noise(channel):
    def spoil(grad):
        return setting((slice(None), channel), scaled(0.05)(grad[:, channel]))(grad)

    layer = Spoilt(spoil, "backward", lambda x: functional.batch_norm(x, None, None, training=True))
    report = compare(chain(norm=layer), randn(4, 960, 2, 2), dtype="bfloat16")
    assert culprit(report) == ("mismatch", "norm", "backward")


def test_cancellation_does_not_hide_a_factor_in_a_parameters_gradient():
    """The second normalisation all but undoes the first one's scale."""
    net = chain(scale=nn.BatchNorm1d(256), act=nn.ReLU(), again=nn.BatchNorm1d(256, eps=1e-2))
    assert compare(net, randn(16, 256), dtype="bfloat16").verdict == "round_off"
    net.scale.weight.register_hook(lambda grad: grad if grad.dtype == torch.float64 else scaled(0.05)(grad))
    assert culprit(compare(net, randn(16, 256), dtype="bfloat16")) == ("mismatch", "scale", "backward")


def test_an_unstable_variance_is_precision_loss():
    def variance(x):
        return x.var(1, correction=0) if x.dtype == torch.float64 else (x * x).mean(1) - x.mean(1) ** 2

    assert culprit(compare(chain(var=Lambda(variance)), randn(64, 50) + 500)) == (
        "precision_loss",
        "var",
        "forward",
    )


def test_overflow_is_precision_loss():
    report = compare(chain(grow=Lambda(torch.exp)), randn(6, 8) * 9, dtype="float16")
    assert (report.verdict, report.culprit_module, report.runs.cause[0]) == (
        "precision_loss",
        "grow",
        "overflow",
    )


@pytest.mark.parametrize(
    ("function", "dtype", "cause", "op"),
    [
        (lambda x: x * (x * 300).pow(2).mean(1, keepdim=True).rsqrt(), "float16", "overflow", "aten.pow"),
        (lambda x: (x * 70).exp() / (x * 70).exp().sum(1, keepdim=True), "float32", "overflow", "aten.exp"),
        (lambda x: (1 - (x + 18).sigmoid()).log(), "float32", "unstable", None),
    ],
    ids=["a square overflows to a finite result", "a naive softmax", "rounding lands on a pole"],
)
def test_a_right_formula_that_breaks_down_between_ops_is_precision_loss(function, dtype, cause, op):
    report = compare(chain(layer=Lambda(function)), randn(16, 8), dtype=dtype)
    assert (*culprit(report), report.runs.cause[0]) == ("precision_loss", "layer", "forward", cause), report
    assert op in (None, report.culprit_op)


def test_an_overflow_does_not_excuse_a_fault_beside_it():
    layer = Spoilt(scaled(0.5), function=lambda x: x * (x * 150).pow(2).mean(1, keepdim=True).rsqrt())
    assert culprit(compare(chain(layer=layer), randn(16, 8), dtype="float16")) == (
        "mismatch",
        "layer",
        "forward",
    )


def test_a_fault_that_observation_hides_still_counts():
    def shy(x):
        is_watched = torch._C._len_torch_dispatch_stack() or x.dtype == torch.float64
        return x.tanh() * (1 if is_watched else 1.01)

    report = compare(around(Lambda(shy)), randn(6, 8))
    assert culprit(report) == ("mismatch", "middle", "forward")


@seeded
@given(
    st.integers(2, 60_000),
    st.integers(0, 2**31),
    st.sampled_from([1, 7, 256]),
    st.sampled_from([0.0, 1.0, 30.0]),
)
def test_reordering_a_sum_is_never_a_mismatch(count, seed, blocks, offset):
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))

    def total(x):
        if x.dtype == torch.float64:
            return x.sum(0)
        parts = torch.stack([one_by_one(part) for part in x.detach()[order].chunk(blocks)])
        return one_by_one(parts) + (x - x.detach()).sum(0)

    report = compare(chain(total=Lambda(total)), randn(count, 3, seed=seed) + offset)
    assert report.verdict in ("round_off", "identical"), report


@seeded
@given(
    st.floats(-8, -1),
    st.floats(0.3, 3),
    st.sampled_from(["forward", "backward"]),
    st.sampled_from(["float32", "bfloat16"]),
)
def test_a_larger_fault_never_gets_a_milder_verdict(exponent, step, phase, dtype):
    def severity(size):
        torch.manual_seed(0)
        return -VERDICTS.index(
            compare(around(Spoilt(scaled(size), phase)), randn(16, 8), dtype=dtype).verdict
        )

    assert severity(10 ** (exponent + step)) >= severity(10**exponent)
