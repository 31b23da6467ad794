"""Faults in one channel, row, token or tile, and right kernels whose errors are as uneven."""

import pytest
import torch
from nets import Lambda, Spoilt, assert_reproduces, chain, culprit, model_file, randn
from torch import nn
from torch.nn import functional

from parity_runner import compare

EVERY = slice(None)


def scaled_in(where, size):
    def spoil(values):
        spoilt = values.to(torch.float64, copy=True)
        spoilt[where] *= 1 + size
        return spoilt.to(values.dtype)

    return spoil


def batch_norm():
    weight = torch.logspace(0.5, -2, 33)
    return lambda x: functional.batch_norm(x, None, None, weight.to(x), training=True), randn(4, 33, 7, 7) + 1


def linear():
    weight = randn(128, 128, seed=1)
    return lambda x: x @ weight.to(x), randn(65, 128)


def rms_norm():
    weight, x = torch.ones(192), randn(64, 192)
    weight[-1], x[:, :4] = 1 / 16, x[:, :4] * 30
    return lambda x: functional.rms_norm(x, [192], weight.to(x), 1e-5), x


def attention():
    key, value = randn(2, 1, 2, 64, 32, seed=1).bfloat16()
    key, loudness = 2 * key + key[:, :, :1], torch.ones(64, 1)
    loudness[40] = 1 / 8

    def attend(query):
        mixed = functional.scaled_dot_product_attention(query, key.to(query), value.to(query), is_causal=True)
        return mixed * loudness.to(query)

    return attend, randn(1, 2, 64, 32)


def tiny_column():
    return lambda x: x * x.new_tensor([2.0**13] * 7 + [2.0**-10]), randn(64, 8)


def quiet_token():
    x = randn(4, 16, 32)
    x[2, 5] *= 1e-4
    return torch.sinh, x


FAULTS = {
    "a quiet channel": (batch_norm, "float32", "backward", (EVERY, -1), 1e-4, "[:, 32, :, :]"),
    "the last row": (linear, "float32", "backward", -1, 1e-5, "[64, :]"),
    "a tile": (linear, "float32", "forward", (slice(32, 36), slice(64, 96)), 1e-5, "part `["),
    "a channel beside huge ones": (rms_norm, "bfloat16", "forward", (EVERY, -1), 0.2, "[:, 191]"),
    "one query": (attention, "bfloat16", "backward", (EVERY, EVERY, 40), 0.2, "40, :]"),
    "a tiny column": (tiny_column, "float32", "forward", (EVERY, 7), 1.0, "[:, 7]"),
    "one token of one sample": (quiet_token, "float32", "forward", (2, 5), 1e-3, "[2, 5, :]"),
}


def report_on(build, dtype, phase, where, size, **keys):
    function, x = build()
    return compare(chain(layer=Spoilt(scaled_in(where, size), phase, function)), x, dtype=dtype, **keys)


def visible_in(report, phase):
    return report.tensors.query("module == 'layer' and phase == @phase").smallest_visible_fault.max()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_one_part_is_found_and_placed(name):
    build, dtype, phase, where, size, place = FAULTS[name]
    report = report_on(build, dtype, phase, where, size)
    assert culprit(report) == ("mismatch", "layer", phase)
    assert place in report.runs.summary[0]


@pytest.mark.parametrize("name", FAULTS)
def test_the_right_layer_passes_and_promises_no_more_than_holds_for_the_part(name):
    build, dtype, phase, where, *_ = FAULTS[name]
    healthy = report_on(build, dtype, phase, where, 0.0)
    assert healthy.passed
    assert report_on(build, dtype, phase, where, 1.1 * visible_in(healthy, phase)).verdict == "mismatch"


def test_a_quiet_channel_with_another_channels_values_is_a_mismatch():
    def repeated(values):
        return torch.cat([values[:, :-1], values[:, -2:-1]], 1)

    x = randn(64, 16)
    x[:, -2:] *= 1e-7
    assert culprit(compare(chain(layer=Spoilt(repeated)), x)) == ("mismatch", "layer", "forward")


def test_one_row_with_few_digits_is_lost_precision():
    def narrowed(values):
        mantissas, exponents = values[-1:].frexp()
        return torch.cat([values[:-1], torch.ldexp((mantissas * 2**12).round() / 2**12, exponents)])

    report = compare(chain(layer=Spoilt(narrowed)), randn(1024, 32), backward=False)
    assert culprit(report) == ("precision_loss", "layer", "forward")
    assert "[1023, :]" in report.runs.summary[0] and report.culprits.cause[0] == "unstable"


def test_a_right_kernel_may_spread_its_errors_from_loud_parts_to_quiet_ones():
    def through_the_spectrum(values):
        return torch.fft.irfft(torch.fft.rfft(values))

    x = randn(64, 32)
    x[:, 7] *= 1e-3
    report = compare(chain(layer=Spoilt(through_the_spectrum)), x)
    assert report.verdict == "round_off"
    assert visible_in(report, "forward") > 1e-4


def test_a_part_that_cancels_is_round_off():
    weight = randn(64, 32, seed=1)
    weight[:, 3] = 1
    x = randn(48, 64)
    report = compare(chain(layer=Lambda(lambda x: x @ weight.to(x))), x - x.mean(1, keepdim=True) + 1e-6)
    assert report.verdict == "round_off"


def test_a_wrong_part_that_cannot_be_tried_is_no_pass():
    function, x = tiny_column()

    def refusing(values):
        if (values - x).abs().max() > 1e-3:
            raise ValueError("It takes no other data.")
        return function(values)

    layer = Spoilt(scaled_in((EVERY, 7), 1.0), function=refusing)
    assert compare(chain(layer=layer), x, backward=False).verdict == "inconclusive"


def test_the_script_shows_a_fault_in_a_quiet_part(run):
    layer = """
import os
class Scale(nn.Module):
    def forward(self, x):
        is_right = x.dtype == torch.float64 or os.environ.get("FIXED")
        return x * x.new_tensor([1e4] * 7 + [1e-3 if is_right else 2e-3])
"""
    report = run(model_file("nn.Sequential(Scale())", "torch.randn(64, 8)", layer), backward=False)
    assert culprit(report) == ("mismatch", "0", "forward")
    assert "column 7" in report.culprits.pattern[0]
    assert_reproduces(report)


def saturating(offset):
    x = randn(32, 32)
    x[:, -1] += offset
    return x


SATURATED = {
    "a gate": nn.GLU(),
    "a loss": Lambda(lambda x: functional.binary_cross_entropy_with_logits(-x, x * 0, reduction="none")),
    "a kernel that shows no steps": Lambda(
        lambda x: functional.softplus(-x) if x.dtype == torch.float64 else (1 + (-x).exp()).log()
    ),
}


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 20), ("bfloat16", 9)])
@pytest.mark.parametrize("name", SATURATED)
def test_a_saturated_channel_may_lose_what_the_others_round_off(name, dtype, offset):
    assert compare(chain(layer=SATURATED[name]), saturating(offset), dtype=dtype).verdict == "round_off"


def test_a_saturated_channel_that_is_always_zero_is_a_mismatch():
    layer = Spoilt(scaled_in((EVERY, -1), -1.0), function=lambda x: functional.softplus(-x))
    assert culprit(compare(chain(layer=layer), saturating(20))) == ("mismatch", "layer", "forward")


@pytest.mark.parametrize("size", [0.0, -1.0])
def test_a_lost_channel_is_found_beside_a_constant_one_that_swamps_the_whole(size):
    x = randn(2, 16, 6, 6)
    x[:, 1], x[:, 3] = 3.7, x[:, 3] / 100 + 20
    layer = Spoilt(
        scaled_in((EVERY, 7), size), "backward", lambda x: functional.batch_norm(x, None, None, training=True)
    )
    assert (compare(layer, x, dtype="bfloat16").verdict == "mismatch") == bool(size)


class Lookup(nn.Embedding):
    """`spoil` changes the gradient of its table, on the candidate."""

    def __init__(self, spoil):
        super().__init__(32, 32)
        self.spoil = spoil

    def forward(self, tokens):
        table = self.weight.view_as(self.weight)
        if table.requires_grad and table.dtype != torch.float64:
            table.register_hook(self.spoil)
        return functional.embedding(tokens, table)


def with_a_frequent_token(count, dtype, spoil=lambda gradient: gradient, seed=0):
    """The CPU adds that token's gradients up in their own dtype, so its row is far off."""
    torch.manual_seed(seed)
    tokens = torch.cat([torch.arange(32), torch.zeros(count, dtype=torch.long)])
    return compare(chain(lookup=Lookup(spoil), head=nn.Linear(32, 8)), tokens, dtype=dtype)


@pytest.mark.parametrize(("count", "dtype", "seed"), [(8000, "bfloat16", 2), (30000, "float16", 0)])
def test_one_long_sum_in_each_column_is_no_wrong_factor_on_it(count, dtype, seed):
    assert with_a_frequent_token(count, dtype, seed=seed).verdict in ("round_off", "precision_loss")


def test_a_part_that_a_narrow_sum_makes_noisy_is_put_down_to_the_accumulator():
    tokens = torch.cat([torch.arange(32), torch.zeros(1000, dtype=torch.long)])
    report = compare(chain(lookup=nn.Embedding(32, 32)), tokens, dtype="float16")
    assert list(report.culprits.cause) == ["accumulator"] and "in its part" in report.runs.summary[0]


def test_columns_whose_sums_stagnate_are_no_mismatch():
    torch.manual_seed(0)
    tokens = torch.multinomial(torch.arange(1, 33.0) ** -1.5, 1500, replacement=True)
    net = chain(lookup=nn.Embedding(32, 32), head=nn.Linear(32, 32))

    def loss(scores):
        return functional.cross_entropy(scores, tokens.roll(1), reduction="sum")

    assert compare(net, tokens, loss=loss, dtype="bfloat16").verdict in ("round_off", "precision_loss")


class Bag(nn.EmbeddingBag):
    """The gradient of token 0 is multiplied by `spoil` of the number of times that it comes."""

    def __init__(self, mode, spoil, rows=100, columns=32):
        super().__init__(rows, columns, mode=mode)
        self.spoil = spoil

    def forward(self, tokens, offsets=None):
        table, factor = self.weight.view_as(self.weight), self.spoil(int((tokens == 0).sum()))
        if table.requires_grad and table.dtype != torch.float64:
            table.register_hook(lambda gradient: torch.cat([gradient[:1] * factor, gradient[1:]]))
        return functional.embedding_bag(tokens, table, offsets, mode=self.mode)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    ("spoil", "dtype", "passes"),
    [
        (lambda count: 1, "bfloat16", True),
        (lambda count: 1, "float16", True),
        (lambda count: 1.3, "bfloat16", False),
        (lambda count: 1.05, "float16", False),
        (lambda count: min(1, 255 / max(count, 1)), "float16", False),
    ],
    ids=["right", "right_float16", "scaled", "scaled_float16", "loses_repeats"],
)
def test_a_bag_adds_a_frequent_tokens_gradient_up_in_16_bits(mode, spoil, dtype, passes):
    torch.manual_seed(0)
    tokens = torch.randint(100, (8, 100)) * (torch.rand(8, 100) > 0.4)
    assert compare(Bag(mode, spoil), tokens, dtype=dtype).passed == passes


def uneven_bags(rows, seed, factor=1):
    """Bags of up to 600 tokens, a third of them token 0. Its gradient is multiplied by `factor`."""
    torch.manual_seed(seed)
    bag = Bag("mean", lambda count: factor, rows, 16)
    tokens = torch.multinomial(torch.arange(1, rows + 1.0) ** -1.5, 1600, replacement=True)
    return compare(bag, (tokens, torch.tensor([0, 10, 10, 300, 900, 1500])), dtype="bfloat16")


@pytest.mark.parametrize(("rows", "seed"), [(1000, 0), (1000, 2), (30, 2), (30, 3)])
def test_a_long_bags_stalled_sum_is_lost_precision_and_a_wrong_factor_beside_it_is_not(rows, seed):
    assert list(uneven_bags(rows, seed).culprits.cause) == ["accumulator"]
    assert uneven_bags(rows, seed, factor=1.5).verdict == "mismatch"


def with_two_bits(values):
    mantissa, exponent = torch.frexp(values.float())
    return torch.ldexp((mantissa * 4).round() / 4, exponent).to(values.dtype)


@pytest.mark.parametrize(
    "wrong",
    [lambda row: row + 0.02 * row.abs().mean(), lambda row: row * 1.02, with_two_bits],
    ids=["shifted", "scaled", "cast"],
)
def test_a_row_of_short_sums_has_no_share_in_the_excuse_of_a_long_one(wrong):
    report = with_a_frequent_token(8000, "float16", lambda g: torch.cat([g[:3], wrong(g[3:4]), g[4:]]))
    assert not report.passed and report.culprit_module == "lookup"
