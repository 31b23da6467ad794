"""Small programs whose answer is known from how they are built.

A program is healthy if it computes its formula with all the digits of its dtype, in whatever order. Each kind
comes in a ladder of sizes, and a planted fault keeps its label on the rungs where it is too small to find.
"""

import copy
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import catalogue_kernels as k
import numpy as np
import torch
from stored_evidence import Label
from torch import nn, randn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parity_runner import compare

HEALTHY, WRONG_VALUE, LOST_DIGITS = Label.HEALTHY, Label.WRONG_VALUE, Label.LOST_DIGITS


class Program(NamedTuple):
    label: Label
    function: Callable  # builds it, and returns the report

    def run(self):
        torch.manual_seed(0)
        return self.function()


PROGRAMS = {}


def ladder(label, rungs, *fixed):
    """Adds a program for each rung, named after the function and its arguments."""

    def add(function):
        for rung in rungs:
            name = " ".join(map(str, [function.__name__, *fixed, rung]))
            assert name not in PROGRAMS
            PROGRAMS[name] = Program(label, partial(function, *fixed, rung))
        return function

    return add


def doubling(first, last, step=1):
    return [2**power for power in range(first, last + 1, step)]


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def forward_of(layer, inputs, **keys):
    return compare(layer, inputs, backward=False, **keys)


def step_of(layer, inputs, **keys):
    return compare(chain(layer=layer), inputs, derivatives="none", **keys)


# Sums. Their rungs are numbers of terms.

TERMS = {
    "signed": randn,
    "positive": torch.rand,
    "near_equal": lambda *shape: 0.1 + 1e-4 * randn(shape),
    "sorted": lambda *shape: randn(shape).sort(0).values,  # the partial sums dwarf the total
    "heavy_tailed": lambda *shape: (3 * randn(shape)).exp(),
    "falling": lambda *shape: (3 * randn(shape)).exp().sort(0, descending=True).values,
}


def summed(add_up, kind, count, width=32, **keys):
    width = min(width, 2**21 // count)
    return forward_of(k.Kernel(k.total, add_up), TERMS[kind](count, width), **keys)


def summed_as_gradient(add_up, kind, count, width=32, **keys):
    terms = TERMS[kind](count, width)
    return step_of(k.Bias(width, add_up), randn(count, width), loss=lambda y: (y * terms.to(y)).sum(), **keys)


@ladder(HEALTHY, doubling(10, 18, 2), "signed")
@ladder(HEALTHY, doubling(12, 20), "positive")
@ladder(HEALTHY, doubling(12, 17), "near_equal")
@ladder(HEALTHY, doubling(8, 16, 2), "sorted")
@ladder(HEALTHY, doubling(10, 15), "heavy_tailed")
@ladder(HEALTHY, doubling(8, 15), "falling")
def sum_in_sequence(kind, count):
    return summed(k.in_sequence, kind, count)


@ladder(HEALTHY, doubling(6, 16), "signed")
@ladder(HEALTHY, doubling(4, 14), "sorted")
def one_sum_in_sequence(kind, count):
    return summed(k.in_sequence, kind, count, width=1)


@ladder(HEALTHY, [2**16], "signed")
@ladder(HEALTHY, [2**16], "near_equal")
@ladder(HEALTHY, [2**16], "sorted")
def sum_pairwise(kind, count):
    return summed(k.pairwise, kind, count)


@ladder(HEALTHY, doubling(10, 16, 2), "near_equal")
@ladder(HEALTHY, doubling(10, 16, 2), "sorted")
@ladder(HEALTHY, doubling(10, 16, 2), "falling")
def gradient_in_sequence(kind, count):
    return summed_as_gradient(k.in_sequence, kind, count, width=8)


@ladder(HEALTHY, [64, 4096], "positive")
def bfloat16_sum_in_float32(kind, count):
    return summed(k.in_float32(k.in_sequence), kind, count, dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(6, 12, 2), "signed")
@ladder(LOST_DIGITS, doubling(7, 12), "positive")
@ladder(LOST_DIGITS, doubling(6, 10), "near_equal")
@ladder(LOST_DIGITS, doubling(6, 12, 2), "falling")
def bfloat16_sum_in_bfloat16(kind, count):
    return summed(k.in_sequence, kind, count, dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(8, 12), "positive")
@ladder(LOST_DIGITS, doubling(8, 12, 2), "sorted")
def bfloat16_gradient_in_bfloat16(kind, count):
    return summed_as_gradient(k.in_sequence, kind, count, dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(4, 12, 4), "signed")
@ladder(LOST_DIGITS, doubling(4, 12, 4), "positive")
def sum_in_float16(kind, count):
    return summed(partial(k.in_sequence, accumulator=torch.float16), kind, count)


@ladder(WRONG_VALUE, doubling(8, 20, 4), "signed")
@ladder(WRONG_VALUE, doubling(8, 20, 2), "positive")
def sum_without_last_term(kind, count):
    return summed(lambda terms: k.in_sequence(terms[:-1]), kind, count)


@ladder(WRONG_VALUE, doubling(1, 6), "signed")
@ladder(WRONG_VALUE, doubling(1, 6), "positive")
def bfloat16_gradient_loses_one_term_in(kind, count):
    return summed_as_gradient(lambda terms: terms[len(terms) // count :].sum(0), kind, 2048, dtype="bfloat16")


@ladder(WRONG_VALUE, range(10, 19, 2), "positive")
@ladder(WRONG_VALUE, range(6, 15, 2), "sorted")
def long_sum_off_in_bit(kind, bit):
    return summed(lambda terms: k.scaled(k.in_sequence(terms), 2**-bit), kind, 2**14)


@ladder(HEALTHY, doubling(10, 16, 2), "float32")
@ladder(LOST_DIGITS, doubling(8, 12, 2), "bfloat16")
def atomic_adds(dtype, count):
    return summed(k.as_atomic_adds(), "positive", count, dtype=dtype, repeats=4, determinism="stock")


@ladder(WRONG_VALUE, doubling(10, 18, 4))
def atomic_adds_lose_an_update(count):
    return summed(k.as_atomic_adds(lost=1), "positive", count, repeats=4, determinism="stock")


def _summed_within_one(add_up, kind, count, **keys):
    terms = TERMS[kind](count, 64).clamp(-1, 1)
    return forward_of(k.Kernel(k.total, k.within_one(add_up)), terms, **keys)


@ladder(HEALTHY, doubling(15, 17), "float32", "signed")
@ladder(HEALTHY, doubling(8, 14, 2), "float32", "sorted")
@ladder(LOST_DIGITS, doubling(5, 9), "bfloat16", "signed")
def sum_that_refuses_trials(dtype, kind, count):
    return _summed_within_one(k.in_sequence, kind, count, dtype=dtype)


@ladder(WRONG_VALUE, doubling(6, 14, 4))
def sum_that_refuses_trials_without_last_term(count):
    return _summed_within_one(lambda terms: terms[:-1].sum(0), "positive", count)


@ladder(WRONG_VALUE, [1, 2])
def sum_that_refuses_trials_with_a_quiet_column_off_in_bit(bit):
    terms = randn(32, 16, 16).clamp(-1, 1)
    terms[..., 3] *= 2**-8

    def add_up(x):
        return k.scaled(k.in_sequence(x.flatten(1)).view(16, 16), 2**-bit, PLACES["one_column"])

    return forward_of(k.Kernel(k.total, k.within_one(add_up)), terms, dtype="bfloat16")


# Other algorithms


def _convolved(kernel, channels, image=lambda x: x, **keys):
    inputs = image(randn(2, channels, 26, 26)), randn(8, channels, 3, 3)
    return forward_of(k.Kernel(functional.conv2d, kernel), inputs, **keys)


@ladder(HEALTHY, [4, 16, 64, 256], 2)
@ladder(HEALTHY, [4, 16, 64, 256], 4)
@ladder(HEALTHY, [4, 16, 64, 256], 6)
@ladder(LOST_DIGITS, [4, 16, 64, 256], 8)  # libraries stop at 6, since larger tiles are unstable
def winograd(tile, channels):
    return _convolved(partial(k.winograd, tile=tile), channels)


@ladder(HEALTHY, [16], 2)
@ladder(LOST_DIGITS, [16], 4)
@ladder(LOST_DIGITS, [16], 6)
def float16_winograd(tile, channels):
    return _convolved(partial(k.winograd, tile=tile), channels, dtype="float16")


@ladder(HEALTHY, doubling(0, 8))
def winograd_beside_a_bright_spot(brightness):
    def with_spot(image):
        image[..., 13, 13] *= brightness
        return image

    return _convolved(partial(k.winograd, tile=6), 16, with_spot)


@ladder(HEALTHY, [1, 100, 10000])
def convolution_by_fft(offset):
    return _convolved(k.by_fft, 16, lambda image: image + offset)


@ladder(HEALTHY, [1, 2, 3, 4], "float32")
@ladder(LOST_DIGITS, [2, 3, 4], "bfloat16")  # its partial results are rounded, where a kernel keeps float32
def strassen(dtype, levels):
    kernel = k.Kernel(torch.mm, partial(k.strassen, levels=levels))
    return forward_of(kernel, (randn(64, 64), randn(64, 64)), dtype=dtype)


# Dumps, which take no trials


def _dumped(layer_as_ported, rows=48, width=64, **keys):
    original, x = (
        chain(first=nn.Linear(width, width), act=nn.SiLU(), last=nn.Linear(width, 8)),
        randn(rows, width),
    )
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        hidden = layer_as_ported(original.first, x)
        np.savez(f"{folder}/dump.npz", hidden.numpy(), original.last(hidden).numpy())
        return compare(f"{folder}/dump.npz", x, reference_model=original, **keys)


@ladder(LOST_DIGITS, ["input", "product", "result"], "float16")
@ladder(LOST_DIGITS, ["input", "product", "result"], "bfloat16")
def dump_with_a_rounded(dtype, place):
    def rounded(values, at):
        return values.to(getattr(torch, dtype)).float() if at == place else values

    return _dumped(
        lambda layer, x: rounded(functional.silu(rounded(layer(rounded(x, "input")), "product")), "result")
    )


@ladder(LOST_DIGITS, [1, 2, 3, 4, 6])
def dump_with_a_rounded_input_and_hidden_roundings(count):
    def ported(layer, x):
        product = layer(x.half().float())
        for step in range(1, count + 1):
            product = (product * (1 + step / 37)).half().float() / (1 + step / 37)
        return functional.silu(product)

    return _dumped(ported, rows=4096)


@ladder(WRONG_VALUE, [5, 6])
def bfloat16_dump_with_noise_in_bit(bit):
    return _dumped(
        lambda layer, x: functional.silu(layer(x)) * (1 + 2**-bit * randn(48, 64)), dtype="bfloat16"
    )


@ladder(WRONG_VALUE, [15, 16, 17])
def dump_of_a_wide_product_off_in_bit(bit):
    return _dumped(lambda layer, x: functional.silu(layer(x)) * (1 + 2**-bit), rows=512, width=256)


@ladder(WRONG_VALUE, [8, 11, 14])
def dump_with_a_slope_off_in_bit(bit):
    return _dumped(lambda layer, x: layer(x) * (layer(x) * (1 + 2**-bit)).sigmoid())


# Formulas that cancel


def _variance(x):
    return x.var(1, correction=0)


@ladder(HEALTHY, doubling(2, 14, 4))
def variance_in_two_passes(offset):
    kernel = k.Kernel(_variance, lambda x: (x - x.mean(1, keepdim=True)).square().mean(1))
    return forward_of(kernel, randn(64, 50) + offset)


@ladder(LOST_DIGITS, doubling(3, 11))
def variance_from_squares(offset):
    kernel = k.Kernel(_variance, lambda x: x.square().mean(1) - x.mean(1).square())
    return forward_of(kernel, randn(64, 50) + offset)


@ladder(LOST_DIGITS, range(6, 23, 2))
def exp_minus_one_below_bit(bit):
    return forward_of(k.Kernel(torch.expm1, lambda x: x.exp() - 1), randn(64, 16) * 2**-bit)


@ladder(LOST_DIGITS, doubling(1, 6))
def distances_from_a_product(offset):
    def by_product(x, y):
        return x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T

    kernel = k.Kernel(lambda x, y: (x[:, None] - y).square().sum(2), by_product)
    return forward_of(kernel, (randn(64, 3) + offset, randn(64, 3) + offset))


@ladder(HEALTHY, doubling(0, 5), "bfloat16")
@ladder(HEALTHY, doubling(0, 5), "float32")
def sharp_attention(dtype, scale):
    return step_of(k.Formula(k.attention), randn(3, 2, 4, 16, 8) * scale**0.5, dtype=dtype)


@ladder(HEALTHY, doubling(1, 6))
def bfloat16_batch_norm(batch):
    return step_of(k.Formula(k.normalised), randn(batch, 512), dtype="bfloat16")


@ladder(HEALTHY, doubling(0, 5))
def bfloat16_softmax_with_a_temperature(scale):
    return step_of(k.Formula(lambda x: (x / 0.7).softmax(1)), randn(64, 256) * scale, dtype="bfloat16")


@ladder(LOST_DIGITS, ["atanh", "logit"])
def rounding_lands_on_a_pole(name):
    there_and_back = {"atanh": lambda x: x.tanh().atanh(), "logit": lambda x: x.sigmoid().logit()}[name]
    return forward_of(k.Formula(there_and_back), randn(32, 16) * 4, dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(7, 13, 2))
def float16_squares_overflow(scale):
    return forward_of(k.Formula(_by_root_mean_square), randn(32, 16) * scale, dtype="float16")


def _by_root_mean_square(x):
    return x * x.square().mean(1, keepdim=True).rsqrt()


@ladder(LOST_DIGITS, [512, 8192])
def float16_squares_overflow_in_a_kernel(scale):
    kernel = k.Kernel(lambda x: x / (x.norm(dim=1, keepdim=True) / 4), _by_root_mean_square)
    return forward_of(kernel, randn(32, 16) * scale, dtype="float16")


@ladder(LOST_DIGITS, ["float32", "bfloat16", "float16"])
def exponentials_overflow_in_a_kernel(dtype):
    kernel = k.Kernel(lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, keepdim=True))
    return forward_of(kernel, randn(32, 16) * 50, dtype=dtype)


@ladder(WRONG_VALUE, ["float32 60", "float32 100", "float32 1000", "float16 5", "float16 60", "float16 1000"])
def kernel_lacks_a_clamp_at(dtype_and_edge):
    dtype, edge = dtype_and_edge.split()
    kernel = k.Kernel(lambda x: (x / int(edge)).clamp(-1, 1).asin(), lambda x: (x / int(edge)).asin())
    return forward_of(kernel, randn(32, 16) * int(edge), dtype=dtype)


@ladder(WRONG_VALUE, [20, 80])
def exponential_kernel_lacks_a_cap_at(cap):
    return forward_of(k.Kernel(lambda x: x.clamp(max=cap).exp(), torch.exp), randn(32, 16) * 60)


@ladder(WRONG_VALUE, ["zeros", "negatives", "values_above_two"])
def kernel_beside_large_values_gives_nan_for(kind):
    is_spoilt = {"zeros": lambda x: x == 0, "negatives": lambda x: x < 0, "values_above_two": lambda x: x > 2}
    kernel = k.Kernel(torch.sin, lambda x: x.sin().masked_fill(is_spoilt[kind](x), torch.nan))
    return forward_of(kernel, (randn(32, 16) * 8).round() * (1 if kind == "values_above_two" else 50))


@ladder(LOST_DIGITS, range(11, 16))
def float16_squares_underflow_below_bit(bit):
    layer = k.Formula(lambda x: x.square().sum(1).sqrt())
    return forward_of(layer, randn(64, 16) * 2**-bit, dtype="float16")


@ladder(LOST_DIGITS, [8, 12, 16])
def float16_product_underflows_below_bit(bit):
    layer = k.Formula(lambda x: (x * 2**-bit * 2**-bit).sqrt() * 2.0**bit)
    return forward_of(layer, torch.rand(64, 16), dtype="float16")


@ladder(LOST_DIGITS, range(13, 17))
def float16_norm_underflows_to_its_epsilon_below_bit(bit):
    layer = k.Formula(lambda x: x / (x.square().sum(1, keepdim=True).sqrt() + 1e-6))
    return forward_of(layer, randn(64, 16) * 2**-bit, dtype="float16")


@ladder(LOST_DIGITS, [4, 6, 8])
def bfloat16_sigmoid_saturates_at(offset):
    layer = k.Formula(lambda x: (1 - x.sigmoid()).clamp(min=1e-12).log())
    return forward_of(layer, randn(64, 16) + offset, dtype="bfloat16")


class SideBySide(nn.ModuleList):
    def forward(self, rows):
        return torch.stack([layer(row) for layer, row in zip(self, rows, strict=True)])


@ladder(HEALTHY, [1, 2, 8])
def many_bfloat16_sums_that_cancel(width):
    layers = SideBySide(k.Formula(lambda x: (x * 1.1).sum(0)) for _ in range(96 // width))
    terms = randn(len(layers), 16, width)
    return forward_of(layers, terms - 0.9 * terms.mean(1, keepdim=True), dtype="bfloat16")


@ladder(HEALTHY, [1, 2], "float32")
@ladder(HEALTHY, [1], "float16")
def many_small_differences(dtype, width):
    """In so few numbers, one sample of the noise is often far too low."""
    left = {"float32": 1e-4, "float16": 0.05}[dtype]

    def cancelling(a, b):
        return k.Formula(lambda x: x * a + x * b - x * (a + b - left))

    layers = SideBySide(cancelling(*pair) for pair in randn(128 // width, 2).tolist())
    return forward_of(layers, randn(len(layers), width), dtype=dtype)


class Branch(nn.Module):
    def __init__(self, inner, weight):
        super().__init__()
        self.inner, self.weight = inner, weight

    def forward(self, x):
        return x + self.weight * self.inner(x)


def _swamped(offset):
    return k.Formula(lambda x: (x + offset) - offset)


@ladder(LOST_DIGITS, range(22, 31, 2))
def swamped_by_an_offset_of_bit(bit):
    return forward_of(chain(layer=_swamped(2.0**bit)), randn(32, 16))


@ladder(LOST_DIGITS, range(35, 42))
def square_swamped_by_one_of_bit(bit):
    offset = 1.1 * 2 ** (bit / 2)
    return forward_of(
        chain(layer=k.Formula(lambda x: (x + offset) ** 2 - offset * (2 * x + offset))), randn(32, 16)
    )


@ladder(LOST_DIGITS, range(6, 12))
def swamped_branch_weighted_by_bit(bit):
    return forward_of(Branch(_swamped(2.0**28), 2**-bit), randn(32, 16))


@ladder(LOST_DIGITS, doubling(7, 10))
def bfloat16_offset_between_layers(offset):
    net = chain(up=k.Formula(lambda x: x + offset), down=k.Formula(lambda x: x - offset))
    return forward_of(net, randn(32, 16), dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(2, 6))
def bfloat16_large_offset_after_a_small(offset):
    shifts = [k.Formula(partial(torch.add, other=each)) for each in (offset, -offset, 256, -256)]
    return forward_of(nn.Sequential(*shifts), randn(32, 16), dtype="bfloat16")


# Too few digits. The rungs are the bits that are kept.


@ladder(LOST_DIGITS, [2, 3, 4, 8, 11, 14, 15, 16, 17, 18], "float32")
@ladder(LOST_DIGITS, range(2, 8), "bfloat16")
def result_rounded(dtype, bits):
    return forward_of(k.Kernel(torch.sin, lambda x: k.with_bits(x.sin(), bits)), randn(64, 32), dtype=dtype)


@ladder(LOST_DIGITS, [8, 11])
def result_of_cancelling_terms_rounded(bits):
    kernel = k.Kernel(lambda x: x * x - 1, lambda x: k.with_bits(x * x - 1, bits))
    return forward_of(kernel, 1 + randn(64, 32) / 64)


@ladder(LOST_DIGITS, [2, 3, 4, 8, 11, 14, 15, 16, 17], "float32")
@ladder(LOST_DIGITS, range(2, 6), "bfloat16")
def operands_rounded(dtype, bits):
    kernel = k.Kernel(torch.mm, lambda a, b: k.with_bits(a, bits) @ k.with_bits(b, bits))
    return forward_of(kernel, (randn(32, 64), randn(64, 32)), dtype=dtype)


@ladder(LOST_DIGITS, range(10, 15), "float32")
@ladder(LOST_DIGITS, range(1, 5), "bfloat16")
def last_row_of_an_operand_rounded(dtype, bits):
    kernel = k.Kernel(torch.mul, lambda a, b: torch.cat([a[:-1], k.with_bits(a[-1:], bits)]) * b)
    return forward_of(kernel, (randn(256, 32), randn(256, 32)), dtype=dtype)


@ladder(LOST_DIGITS, range(17, 23))
def operand_of_a_tangent_rounded(bits):
    return forward_of(k.Kernel(torch.tan, lambda x: k.with_bits(x, bits).tan()), randn(64, 64))


@ladder(LOST_DIGITS, [4, 11, 16, 18], "float32")
@ladder(LOST_DIGITS, [4, 6], "bfloat16")
def operands_cut(dtype, bits):
    kernel = k.Kernel(torch.mul, lambda a, b: k.with_bits(a, bits, torch.trunc) * b)
    return forward_of(kernel, (randn(64, 32), randn(64, 32)), dtype=dtype)


@ladder(LOST_DIGITS, [11, 18, 24], "float32")
@ladder(LOST_DIGITS, [6, 8], "bfloat16")
def result_cut(dtype, bits):
    kernel = k.Kernel(torch.sin, lambda x: k.with_bits(x.double().sin(), bits, torch.trunc).to(x.dtype))
    return forward_of(kernel, randn(64, 32), dtype=dtype)


@ladder(HEALTHY, [0.3, 0.7, 0.9, 1.1, 1.3])
def bfloat16_times_a_rounded_constant(constant):
    kernel = k.Kernel(lambda x: x * constant, lambda x: x * x.new_tensor(constant))
    return forward_of(kernel, randn(64, 32), dtype="bfloat16")


@ladder(LOST_DIGITS, doubling(0, 5))
def operand_rounded_beside_an_offset(offset):
    kernel = k.Kernel(lambda x: x - offset, lambda x: k.with_bits(x, 11) - offset)
    return forward_of(kernel, randn(64, 32) + offset)


@ladder(LOST_DIGITS, doubling(3, 10))
def visible_cast_before_a_sum(count):
    def add_up(terms):
        return terms.sum(0) if terms.dtype == torch.float64 else k.in_sequence(terms, torch.float16)

    return forward_of(k.Formula(add_up), torch.rand(count, 32))


@ladder(WRONG_VALUE, range(4, 10))
def visible_cast_and_off_in_bit(bit):
    def sine(x):
        return x.sin() if x.dtype == torch.float64 else x.half().sin().float() * (1 + 2**-bit)

    return forward_of(k.Formula(sine), randn(64, 32))


def _quantised(layer, scheme):
    from torchao import quantization

    net = chain(layer=copy.deepcopy(layer))
    quantization.quantize_(net, getattr(quantization, scheme)())
    return net


@ladder(LOST_DIGITS, [16, 256])
def int8_weights(width):
    layer = nn.Linear(width, 32)
    net = _quantised(layer, "Int8WeightOnlyConfig")
    return forward_of(net, randn(32, width), reference_model=chain(layer=layer))


@ladder(LOST_DIGITS, [16, 256])
def int8_inputs(width):
    net = _quantised(nn.Linear(width, 32), "Int8DynamicActivationInt8WeightConfig")
    return forward_of(net, randn(32, width))


class _ScaledMean(nn.Module):
    """Most rows lose the addend, which their mean would keep. The weight's gradient inherits that error."""

    def __init__(self, slip):
        super().__init__()
        self.weight, self.slip = nn.Parameter(randn(256)), slip

    def forward(self, x):
        weight = self.weight * 1
        if x.dtype != torch.float64 and weight.requires_grad:
            weight.register_hook(partial(k.scaled, by=self.slip))
        return weight * (x + 2**-10).mean(0)


def _with_a_small_addend(rows, slip):
    return step_of(_ScaledMean(slip), randn(rows, 256), dtype="bfloat16")


@ladder(HEALTHY, doubling(6, 9))
def bfloat16_addend_lost_in_each_row(rows):
    return _with_a_small_addend(rows, 0)


@ladder(WRONG_VALUE, range(4, 7))
def bfloat16_addend_lost_and_off_in_bit(bit):
    return _with_a_small_addend(256, 2**-bit)


# Wrong factors. One that is off in bit n is 1 + 2^-n.

PLACES = {"everywhere": ..., "one_column": (..., 3), "one_element": (5, 3)}


@ladder(WRONG_VALUE, range(16, 21), "float32", "everywhere")
@ladder(WRONG_VALUE, range(13, 17), "float32", "one_element")
@ladder(WRONG_VALUE, range(3, 8), "bfloat16", "everywhere")
@ladder(WRONG_VALUE, range(1, 6), "bfloat16", "one_column")
@ladder(WRONG_VALUE, range(0, 5), "bfloat16", "one_element")
def result_off_in_bit(dtype, place, bit):
    kernel = k.Kernel(torch.sigmoid, lambda x: k.scaled(x.sigmoid(), 2**-bit, PLACES[place]))
    return forward_of(kernel, randn(64, 32), dtype=dtype)


@ladder(WRONG_VALUE, doubling(0, 5))
def wrong_factor_in_few_elements(count):
    return forward_of(k.Kernel(torch.sin, lambda x: k.scaled(x.sin(), 1e-3)), randn(count))


@ladder(WRONG_VALUE, range(3, 7), 2)
@ladder(WRONG_VALUE, range(3, 7), 3)
@ladder(WRONG_VALUE, range(3, 7), 5)
def bfloat16_attention_gradient_off_in_bit(scale, bit):
    layer = k.SpoiltGradient(k.attention, partial(k.scaled, by=2**-bit))
    return step_of(layer, randn(3, 4, 4, 6, 8) * scale, dtype="bfloat16")


@ladder(WRONG_VALUE, range(2, 6), 8)
@ladder(WRONG_VALUE, range(2, 6), 16)
@ladder(WRONG_VALUE, range(2, 6), 64)
def bfloat16_norm_gradient_with_one_column_off_in_bit(batch, bit):
    layer = k.SpoiltGradient(k.normalised, partial(k.scaled, by=2**-bit, where=PLACES["one_column"]))
    return step_of(layer, randn(batch, 512), dtype="bfloat16")


# Parts of a tensor, and single elements


def _with_a_quiet_column(kernel, dtype):
    x = randn(64, 32)
    x[:, 3] *= 2**-12
    return forward_of(k.Kernel(torch.sinh, kernel), x, dtype=dtype)


@ladder(WRONG_VALUE, range(15, 20), "float32")
@ladder(WRONG_VALUE, range(3, 8), "bfloat16")
def quiet_column_off_in_bit(dtype, bit):
    return _with_a_quiet_column(lambda x: k.scaled(x.sinh(), 2**-bit, PLACES["one_column"]), dtype)


@ladder(HEALTHY, ["float32", "bfloat16"])
def quiet_column_beside_the_rounding_of_one(dtype):
    return _with_a_quiet_column(k.in_float32(lambda x: (x.exp() - (-x).exp()) / 2), dtype)


@ladder(HEALTHY, [12, 20], "float32")
@ladder(HEALTHY, [7, 12], "bfloat16")
def saturated_column(dtype, offset):
    x = randn(64, 32)
    x[:, 3] -= offset
    return forward_of(k.Kernel(functional.softplus, lambda x: (1 + x.exp()).log()), x, dtype=dtype)


@ladder(HEALTHY, [100, 206, 500])
def resized_to(size):
    return forward_of(chain(layer=nn.Upsample(size=(size, 50), mode="bilinear")), randn(1, 2, 48, 150))


@ladder(HEALTHY, [2, 4, 8, 16])
def attention_with_a_shared_offset(offset):
    return step_of(k.Formula(k.attention), randn(3, 1, 2, 64, 16) + offset * randn(3, 1, 2, 1, 16))


@ladder(LOST_DIGITS, [30])
def distances_to_themselves(count):
    return forward_of(chain(layer=k.Formula(lambda x: torch.cdist(x, x))), randn(count, 16))


# Decisions


@ladder(HEALTHY, [64, 4096], "bfloat16")
@ladder(HEALTHY, [4096], "float16")
def hidden_argmax(dtype, rows):
    return step_of(k.hidden_argmax(lambda best: best), randn(rows, 16), dtype=dtype)


def _first_ones_moved(best, count):
    return torch.cat([(best[:count] + 1) % 16, best[count:]])


@ladder(WRONG_VALUE, doubling(3, 8))
def bfloat16_hidden_argmax_wrong_in_rows(count):
    return step_of(
        k.hidden_argmax(partial(_first_ones_moved, count=count)), randn(2048, 16), dtype="bfloat16"
    )


@ladder(HEALTHY, doubling(8, 16, 2), "bfloat16")
@ladder(HEALTHY, doubling(12, 16, 2), "float16")
def hidden_relu(dtype, count):
    return step_of(k.hidden_relu(1), randn(count), dtype=dtype)


@ladder(WRONG_VALUE, range(0, 6), "bfloat16")
@ladder(WRONG_VALUE, range(8, 19, 2), "float32")
def hidden_relu_gradient_off_in_bit(dtype, bit):
    return step_of(k.hidden_relu(1 + 2**-bit), randn(4096), dtype=dtype)


@ladder(HEALTHY, [1, 4, 16])
def pool_picks_the_last_of_equals(levels):
    def pool(x):
        backwards = x.dtype != torch.float64
        return functional.max_pool1d(x.flip(2), 2).flip(2) if backwards else functional.max_pool1d(x, 2)

    return step_of(k.Formula(pool), (randn(2, 2, 64) * levels).round())


# Whole programs, with nothing anchored inside


def _relu_net(middle, width=64):
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), middle, nn.Linear(width, width), nn.ReLU())


@ladder(HEALTHY, doubling(4, 8), "bfloat16")
@ladder(HEALTHY, doubling(4, 8, 2), "float16")
def traced_net(dtype, width):
    return compare(_relu_net(nn.Tanh(), width), randn(32, 16), dtype=dtype, execution="trace")


@ladder(WRONG_VALUE, range(1, 6), "bfloat16")
@ladder(WRONG_VALUE, range(12, 19, 2), "float32")
def traced_net_off_in_bit(dtype, bit):
    middle = k.WhenTraced(torch.tanh, lambda x: x.tanh() * (1 + 2**-bit))
    return compare(_relu_net(middle), randn(32, 16), dtype=dtype, execution="trace")


@ladder(WRONG_VALUE, range(2, 7))
def traced_net_for_float16_alone_off_in_bit(bit):
    """No side has digits enough for experiments."""
    middle = k.WhenTraced(torch.tanh, lambda x: x.tanh() * (1 + 2**-bit), only_in=torch.float16)
    keys = {"dtype": "float16", "reference": {"dtype": "float16"}}
    return forward_of(_relu_net(middle), randn(32, 16), execution="trace", **keys)


@ladder(WRONG_VALUE, range(0, 7))
def traced_argmax_with_a_class_off_in_bit(bit):
    factors = torch.tensor([1, 1, 1, 1 + 2**-bit], dtype=torch.bfloat16)
    best = k.WhenTraced(lambda x: x.argmax(1), lambda x: (x * factors.to(x)).argmax(1))
    net = chain(scores=nn.Linear(16, 4), best=best)
    return forward_of(net, randn(4096, 16), dtype="bfloat16", execution="trace")


@ladder(WRONG_VALUE, range(1, 8))
def unobserved_argmax_with_a_class_off_in_bit(bit):
    def choose(x):
        is_observed = x.dtype == torch.float64 or torch._C._len_torch_dispatch_stack()
        return (x if is_observed else k.scaled(x, 2**-bit, PLACES["one_column"])).argmax(1)

    return forward_of(
        chain(scores=nn.Linear(16, 4), best=k.Formula(choose)), randn(4096, 16), dtype="bfloat16"
    )


# Two implementations


def _scalings(first, second):
    return chain(first=k.Formula(lambda x: x * first), second=k.Formula(lambda x: x * second), last=nn.Tanh())


@ladder(HEALTHY, range(3, 11))
def scale_moved_to_the_next_layer_in_bit(bit):
    moved = 1 + 2**-bit
    return compare(_scalings(3 * moved, 0.3 / moved), randn(32, 16), reference_model=_scalings(3, 0.3))


@ladder(WRONG_VALUE, range(3, 10))
def scale_moved_and_off_in_bit(bit):
    return compare(_scalings(6, 0.15 * (1 + 2**-bit)), randn(32, 16), reference_model=_scalings(3, 0.3))


@ladder(WRONG_VALUE, [8, 16, 18, 20, 24, *range(33, 39)])
def other_constant_off_in_bit(bit):
    return compare(_scalings(3 * (1 + 2**-bit), 0.3), randn(32, 16), reference_model=_scalings(3, 0.3))


@ladder(WRONG_VALUE, range(2, 11))
def other_activation_in_a_branch_weighted_by_bit(bit):
    ours, theirs = (Branch(chain(act=act, last=nn.Tanh()), 2**-bit) for act in (nn.SiLU(), nn.GELU()))
    return compare(ours, randn(32, 16), reference_model=theirs)


# Whole steps


@ladder(HEALTHY, [6, 7])
@ladder(LOST_DIGITS, range(10, 15))  # a step is at most half the spacing of the largest weights
def bfloat16_adam_with_a_rate_of_bit(bit):
    optimizer = {"_target_": "torch.optim.Adam", "args": {"lr": 2**-bit}}
    return compare(nn.Linear(8, 64), randn(32, 8), dtype="bfloat16", optimizer=optimizer)


@ladder(HEALTHY, [1, 3, 5, 7])
def logarithm_with_negative_eighths(count):
    x = torch.rand(8, 16) + 1
    x[:count] *= -1
    return forward_of(k.Formula(torch.log), x)


@ladder(HEALTHY, [1, 2, 4, 8, 16])
def layers_before_a_dead_one(count):
    dead = k.Formula(lambda x: (x - 9).relu() + 1)
    layers = [*(nn.Tanh() for _ in range(count)), dead, *(nn.Tanh() for _ in range(4))]
    return compare(nn.Sequential(*layers), randn(8, 16))


class Checkpointed(nn.Module):
    def __init__(self, rate, keeps_random_state):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(16, 16), nn.Dropout(rate), nn.Tanh())
        self.keeps_random_state = keeps_random_state

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False, preserve_rng_state=self.keeps_random_state)


@ladder(HEALTHY, [0.5], "kept", "float32")
@ladder(WRONG_VALUE, [0.1, 0.5], "redrawn", "float32")
@ladder(WRONG_VALUE, [0.3, 0.5], "redrawn", "bfloat16")
def checkpointed_dropout(masks, dtype, rate):
    """The `eager` backend never keeps a checkpoint's random state, and `aot_eager` always does."""
    backend = "aot_eager" if masks == "kept" else "eager"
    keys = {
        "execution": "compile",
        "compile": {"backend": backend},
        "dtype": dtype,
    }
    return compare(Checkpointed(rate, masks == "kept"), randn(32, 16), **keys)
