"""Real errors, divided by the deviations that the noise model predicts, have the spread that it claims."""

from functools import partial
from unittest import mock

import pytest
import torch
from nets import Lambda, randn
from torch.nn import functional

from parity_runner import compare
from parity_runner.worker.base import parts
from parity_runner.worker.experiments import deviations
from parity_runner.worker.protocol import thresholds


def in_deviations(function, inputs, dtype):
    """For the output and each gradient, every element's error over its deviation."""
    ratios = []

    def weigh(found):
        is_complete = found.draws == thresholds.MOST_NOISE_DRAWS
        ratios.extend([(found.error / found.each)[found.truth != 0]] if is_complete else [])
        return {"beyond": [], "noisiest": 0.0, "typical": 0.0}, is_complete

    # With no screen for parts, every tensor that has some gets its deviations.
    with mock.patch.object(deviations, "_of_parts", weigh), mock.patch.object(thresholds, "PART_SCREEN", 0):
        report = compare(Lambda(function), inputs, dtype=dtype, end_to_end=False, loss=Projection())
    assert report.passed and ratios
    return ratios


class Projection:
    def __call__(self, output):
        return (output * randn(*output.shape, seed=7).sign().to(output)).sum()


def rms(values):
    return float(values.square().mean().sqrt())


def uneven(*shape, seed=0):
    """With rows and columns of very different sizes, as in a trained net."""
    return (
        randn(*shape, seed=seed) * randn(shape[-1], seed=seed + 1).exp() * randn(shape[-2], 1, seed=2).exp()
    )


def in_sequence(terms):
    rows, columns = terms.shape
    return (
        terms.new_zeros(columns)
        .index_add(0, torch.arange(columns).repeat(rows), terms.flatten())
        .view(-1, 16)
    )


def with_wide_inside(function):
    return lambda x: function(x.float()).to(x.dtype) if x.element_size() < 4 else function(x)


# The model is exact for these: they round once, or sum in sequence.
EXACT = {
    "product": (torch.mul, (uneven(64, 48), uneven(64, 48, seed=3))),
    "square root": (torch.sqrt, uneven(64, 48).abs()),
    "signed terms in sequence": (with_wide_inside(in_sequence), randn(300, 512)),
    "positive terms in sequence": (with_wide_inside(in_sequence), randn(1000, 512).abs()),
}
# It is an upper bound for these, whose kernels sum in blocks, or keep more digits inside.
BOUNDED = {
    "short product": (torch.mm, (uneven(48, 16), uneven(16, 32, seed=3))),
    "long product": (torch.mm, (uneven(32, 1024), uneven(1024, 24, seed=3))),
    "batched product": (torch.bmm, (uneven(3, 24, 64), uneven(3, 64, 24, seed=3))),
    "convolution": (functional.conv2d, (uneven(2, 8, 12, 12), randn(16, 8, 3, 3))),
    "mean": (lambda x: x.mean(0), uneven(200, 16, 32) + 1),
    "layer norm": (lambda x: functional.layer_norm(x, [96]), uneven(32, 96) + 3),
    "batch norm": (lambda x: functional.batch_norm(x, None, None, training=True), randn(8, 16, 6, 6) + 3),
    "group norm": (lambda x: functional.group_norm(x, 4), randn(4, 16, 6, 6) + 3),
    "softmax": (lambda x: x.softmax(1), randn(32, 100) * 3),
    "log softmax": (lambda x: x.log_softmax(1), randn(32, 100) * 3),
    "gelu": (functional.gelu, randn(32, 64) * 2),
    "gated": (lambda x: functional.silu(x[0]) * x[1], uneven(2, 32, 48)),
    "flat attention": (functional.scaled_dot_product_attention, tuple(randn(3, 1, 2, 48, 16))),
    "peaked attention": (
        partial(functional.scaled_dot_product_attention, is_causal=True),
        tuple(randn(3, 1, 2, 48, 16) * 3 + 1),
    ),
    "resize": (partial(functional.interpolate, size=(53, 53), mode="bilinear"), randn(1, 2, 24, 24)),
}
DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT)
def test_the_spread_is_one_where_the_model_is_exact(name, dtype):
    ratios = in_deviations(*EXACT[name], dtype)
    assert 0.5 < rms(ratios[0]) < 1.25


# On some CPUs, a convolution's backward pass adds its partial results up in a narrow dtype.
@pytest.mark.parametrize(
    ("name", "dtype"), [(n, d) for n in BOUNDED for d in DTYPES if n != "convolution" or d == "float32"]
)
def test_the_spread_is_at_most_one_and_the_worst_element_is_within_its_limit(name, dtype):
    ratios = in_deviations(*BOUNDED[name], dtype)
    for each in ratios:
        assert 0.05 < rms(each) < 1.5
        assert each.abs().max() < thresholds.ELEMENT_DEVIATIONS


def test_a_tensor_that_is_weighed_in_chunks_gets_the_figures_of_the_whole():
    def figures_with(chunk):
        found, weigh = [], deviations._of_elements

        def keep(each):
            found.append(weigh(each))
            return found[-1]

        with (
            mock.patch.object(deviations, "_of_elements", keep),
            mock.patch.object(parts, "CPU_CHUNK", chunk),
        ):
            compare(Lambda(off_in_the_last_row), uneven(20, 30), backward=False)
        return found

    def off_in_the_last_row(x):
        return torch.cat([x[:-1], x[-1:] * (1 if x.dtype == torch.float64 else 1.01)]).cumsum(1)

    whole, chunked = figures_with(600), figures_with(7)
    assert whole and whole[-1][0]["peak"] > 1
    assert chunked == [(pytest.approx(figures), is_final) for figures, is_final in whole]
