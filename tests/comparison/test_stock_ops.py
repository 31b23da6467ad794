"""Stock ops that round places or break ties inside their kernels: right ones pass, and wrong ones do not."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from nets import Lambda, Spoilt, chain, culprit, randn, scaled
from torch import nn
from torch.nn import functional

from parity_runner import compare

IDENTITY = functional.affine_grid(torch.eye(2, 3)[None], (1, 2, 28, 28), align_corners=False)


def resizing(size, mode, **keys):
    return partial(functional.interpolate, size=size, mode=mode, **keys)


def warping(grid):
    return functional.grid_sample(randn(1, 2, 100, 100).to(grid), grid, align_corners=False)


def peaked_attention(packed):
    query, key, value = packed
    return functional.scaled_dot_product_attention(query * 4, key + key[:, :, :1] * 8, value + 16)


OPS = {
    "bilinear": (resizing((206, 206), "bilinear"), randn(1, 2, 48, 48)),
    "bilinear with corners": (resizing((100, 100), "bilinear", align_corners=True), randn(1, 2, 48, 48)),
    "bicubic": (resizing((37, 37), "bicubic"), randn(1, 2, 300, 48)),
    "antialiased": (resizing((77, 31), "bilinear", antialias=True), randn(1, 2, 300, 100)),
    "linear": (resizing(777, "linear"), randn(1, 2, 300)),
    "trilinear": (resizing((4, 7, 301), "trilinear"), randn(1, 2, 3, 5, 200)),
    "many points": (warping, randn(1, 150, 150, 2).tanh()),
    "cdist": (lambda x: torch.cdist(x[:8], x[8:], math.inf), randn(14, 5)),
    "pdist": (lambda x: functional.pdist(x, math.inf), randn(8, 5)),
    "dist": (lambda x: torch.dist(x[0], x[1] / 1024, math.inf), randn(2, 40)),
    "pairwise_distance": (lambda x: functional.pairwise_distance(x[:8], x[8:], math.inf), randn(16, 5)),
    "norm": (lambda x: (x * 1.1).norm(math.inf, 1), randn(8, 5)),
    "peaked attention": (peaked_attention, randn(3, 1, 2, 96, 16)),
}


@pytest.mark.parametrize("name", OPS)
def test_a_stock_op_passes(name):
    function, x = OPS[name]
    report = compare(chain(layer=Lambda(function)), x)
    assert report.verdict == "round_off" and report.runs.tensors_inconclusive[0] == 0


@pytest.mark.parametrize("name", OPS)
def test_a_wrong_factor_on_its_gradient_is_found(name):
    function, x = OPS[name]
    report = compare(chain(layer=Spoilt(scaled(1e-3), "backward", function)), x)
    assert culprit(report) == ("mismatch", "layer", "backward")


def test_a_resize_that_samples_a_little_off_is_a_mismatch():
    def resize(x):
        ratio = 206 / 48 * (1 if x.dtype == torch.float64 else 1 + 1e-5)
        return functional.interpolate(x, scale_factor=ratio + 1e-9, mode="bilinear")

    assert culprit(compare(chain(layer=Lambda(resize)), randn(1, 2, 48, 48))) == (
        "mismatch",
        "layer",
        "forward",
    )


def test_points_on_the_edges_of_cells_may_take_either_side():
    layer = Lambda(partial(functional.grid_sample, align_corners=False))
    assert compare(layer, (randn(1, 2, 28, 28), IDENTITY)).verdict == "round_off"


@pytest.mark.parametrize("size", [0.0, 1e-3])
def test_a_sum_over_such_points_may_take_one_side_for_all(size):
    def warped(x, theta):
        grid = functional.affine_grid(theta, x.shape, align_corners=False)
        return functional.grid_sample(
            x * (1 if x.dtype == torch.float64 else 1 + size), grid, align_corners=False
        )

    inputs = randn(4, 1, 28, 28), torch.eye(2, 3).repeat(4, 1, 1)
    report = compare(Lambda(warped), inputs, loss=lambda output: output.square().mean())
    assert report.verdict == ("mismatch" if size else "round_off")


def test_a_value_may_fall_into_the_next_bin():
    layer = Lambda(lambda x: torch.histc(x, 50, -3, 3))
    assert compare(chain(layer=layer), randn(2000), dtype="bfloat16", backward=False).verdict == "round_off"
    wrong = Lambda(lambda x: torch.histc(x, 50, -3, 3 if x.dtype == torch.float64 else 4))
    assert compare(chain(layer=wrong), randn(2000), dtype="bfloat16", backward=False).verdict == "mismatch"


def test_a_loss_whose_terms_cancel_is_round_off_in_bfloat16():
    inputs = torch.tensor(0.5596).log(), torch.tensor(0.5591)
    loss = nn.KLDivLoss(reduction="sum")
    report = compare(lambda x, target: (loss(x, target), x.exp()), inputs, dtype="bfloat16")
    assert (report.verdict, report.runs.tensors_inconclusive[0]) == ("round_off", 1)


def test_one_number_that_its_formula_wipes_out_is_lost_precision():
    variance = Lambda(lambda x: x.square().mean() - x.mean().square())
    assert compare(variance, randn(256) + 40, dtype="bfloat16").verdict == "precision_loss"


def test_atomic_adds_in_bfloat16_may_stray_in_a_repeat():
    scheduler = np.random.default_rng(0)

    def add_up(terms):
        if terms.dtype == torch.float64:
            return terms.sum(0)
        places = torch.arange(32).repeat(len(terms))
        return terms.new_zeros(32).index_add_(0, places, terms[scheduler.permutation(len(terms))].flatten())

    keys = {"dtype": "bfloat16", "backward": False, "repeats": 4, "determinism": "stock"}
    assert compare(Lambda(add_up), torch.rand(256, 32), **keys).verdict == "nondeterministic"


def test_cancellation_inside_a_kernel_is_not_called_narrowing():
    def near_zero(x):
        return x.expm1() if x.dtype == torch.float64 else x.exp() - 1

    report = compare(Lambda(near_zero), randn(64, 16) / 4096, backward=False)
    assert (report.verdict, report.runs.cause[0]) == ("precision_loss", "unstable")


@pytest.mark.parametrize("size", [0.0, 1e-4])
def test_a_weight_norm_over_a_long_sum_is_tried_on_other_weights(size):
    layer = nn.Conv1d(192, 192, 16, bias=False)
    layer.weight.data *= randn(192, 192, 16).exp()  # trained weights have long tails, so the sum stagnates
    norm = nn.utils.parametrizations.weight_norm(layer, dim=2).parametrizations.weight[0]
    norm.register_forward_hook(
        lambda module, given, out: out if out.dtype == torch.float64 else out * (1 + size)
    )
    report = compare(layer, randn(1, 192, 16))
    assert (report.verdict, report.culprit_module) == (
        ("mismatch", "parametrizations.weight.0") if size else ("round_off", None)
    )


NARROW_OPS = {
    "logit near a half": (torch.logit, randn(25, 25) / 32 + 0.5),
    "atanh near its poles": (torch.atanh, (randn(32, 32) * 1.5).tanh().clamp(-0.996, 0.996)),
}


@pytest.mark.parametrize("size", [0.0, 0.1])
@pytest.mark.parametrize("name", NARROW_OPS)
def test_an_op_that_cancels_in_bfloat16_passes_and_is_still_seen(name, size):
    function, x = NARROW_OPS[name]
    report = compare(chain(layer=Spoilt(scaled(size), "backward", function)), x, dtype="bfloat16")
    assert report.verdict == ("mismatch" if size else "round_off")


def test_a_norm_over_one_value_leaves_only_round_off():
    layer = Lambda(lambda x: (functional.layer_norm(x, [1], eps=1e-7), x.exp()))
    assert compare(layer, randn(8, 1) * 9, dtype="bfloat16", backward=False).verdict == "round_off"


def test_points_halfway_between_pixels_may_take_either():
    def shifted(x, theta):
        grid = functional.affine_grid(theta, x.shape, align_corners=False)
        return functional.grid_sample(x, grid, "nearest", align_corners=False)

    inputs = randn(1, 2, 12, 20), torch.tensor([[[1, 0, 0.05], [0, 1, 0]]])
    assert compare(Lambda(shifted), inputs).verdict in ("round_off", "inconclusive")


def test_distances_that_cancel_in_a_few_elements_are_not_called_narrowing():
    report = compare(chain(layer=Lambda(lambda x: torch.cdist(x, x))), randn(30, 16), backward=False)
    assert (report.verdict, report.runs.cause[0]) == ("precision_loss", "unstable")


@pytest.mark.parametrize("size", [0.0, 1e-4])
def test_a_confident_softmax_over_a_large_vocabulary_loses_its_smallest_weights(size):
    logits, labels = randn(8, 50_000), torch.arange(8)
    logits[labels, labels] = torch.linspace(16, 19, 8)
    layer = Spoilt(scaled(size), function=lambda x: x.softmax(1))
    assert compare(chain(layer=layer), logits, backward=False).passed == (not size)
    assert compare(chain(layer=Lambda(lambda x: functional.cross_entropy(x, labels))), logits).passed
