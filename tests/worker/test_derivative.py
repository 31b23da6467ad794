"""The derivative check must find planted faults, name the precision, and leave right functions alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parity_runner.worker.derivatives.step_search import check_derivative


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def check(function, *tensors, seed=0):
    def listed(*arguments):
        output = function(*arguments)
        return list(output) if isinstance(output, tuple | list) else [output]

    return check_derivative(listed, tensors, seed)


def findings(results):
    return {(result.answer, result.precision) for result in results}


def answers(results):
    return {result.answer for result in results}


def with_backward(function, spoil):
    """`function`, with the gradient of its input passed through `spoil`."""

    def spoilt(x):
        x.register_hook(spoil)
        return function(x)

    return spoilt


def inside(dtype, function):
    return lambda x: function(x.to(dtype)).to(x.dtype)


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Custom.apply


def nearest(points):
    return (points[:, None] - randn(40, points.shape[1], seed=9).to(points.dtype)).pow(2).sum(-1).min(1)[0]


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5),
    )  # fmt: skip


def check_module(module, x, seed=0):
    module = module.double()
    names = [name for name, _ in module.named_parameters()]

    def function(*tensors):
        first = tensors[0] if x.is_floating_point() else x
        parameters = dict(zip(names, tensors[len(tensors) - len(names) :], strict=True))
        output = torch.func.functional_call(module, parameters, (first,))
        return output[0] if isinstance(output, tuple) else output

    return check(function, *([x] if x.is_floating_point() else []), *module.parameters(), seed=seed)


IMAGES = randn(4, 3, 8, 8)
HALF_FLAT = torch.where(torch.arange(8) < 5, 1.0, IMAGES)
SEQUENCES = randn(3, 5, 8)
LAYERS = {
    "linear": (lambda: nn.Linear(8, 4), SEQUENCES),
    "conv": (lambda: nn.Conv2d(3, 4, 3), IMAGES),
    "batch_norm": (lambda: nn.BatchNorm2d(3), IMAGES),
    "layer_norm_under_an_offset": (lambda: nn.LayerNorm(8), SEQUENCES + 1e6),
    "group_norm_of_one_value": (lambda: nn.GroupNorm(8, 8), randn(4, 8, 1)),
    "relu_in_place_at_zeros": (lambda: nn.ReLU(inplace=True), IMAGES.round()),
    "hardtanh_on_its_bounds": (nn.Hardtanh, IMAGES.round()),
    "max_pool_with_ties": (lambda: nn.MaxPool2d(2), IMAGES.round()),
    "gelu_far_in_its_tail": (nn.GELU, IMAGES - 7),
    "saturated_sigmoid": (nn.Sigmoid, IMAGES * 50),
    "saturated_softmax": (lambda: nn.Softmax(-1), IMAGES * 100),
    "padded_embedding": (lambda: nn.Embedding(6, 4, padding_idx=0), torch.arange(6)),
    "sparse_embedding": (lambda: nn.Embedding(6, 4, sparse=True), torch.arange(3)),
    "lstm": (lambda: nn.LSTM(8, 4), SEQUENCES),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), SEQUENCES),
    "cnn": (small_cnn, IMAGES),
    "cnn_on_flat_images": (small_cnn, HALF_FLAT),
}

MATRIX = randn(30, 30)
FUTURE = torch.ones(30, 30).triu(-3).bool() & (torch.arange(30) > 0)
RIGHT = {
    "nearest_point": (nearest, randn(50, 3)),
    "median_of_ties": (lambda x: x.median(1)[0], MATRIX.round()),
    "sort_of_ties": (lambda x: x.sort(1)[0], MATRIX.round()),
    "scalar": (lambda x: x.sin() * 3, randn(1)[0]),
    "loss": (lambda x: functional.cross_entropy(x, torch.arange(30)), MATRIX),
    "loss_at_the_ends_of_its_domain": (
        lambda x: functional.binary_cross_entropy(x, torch.full_like(x, 0.5)),
        MATRIX.clamp(0, 1),
    ),
    "log_over_many_decades": (lambda x: x.log().sum(), (10 * MATRIX).exp()),
    "log_of_negatives": (torch.log, MATRIX),
    "sharp": (lambda x: (1e4 * x).sin(), MATRIX),
    "tiny_input": (lambda x: x.exp() - 1, MATRIX * 1e-20),
    "huge_input": (lambda x: x * x, MATRIX * 1e12),
    "zero_gradient": (lambda x: (MATRIX + x[:, None]).softmax(1), randn(30)),
    "zero_output": (lambda x: (x - x.mean()).sum(), MATRIX),
    "unused_input": (lambda x: MATRIX.clone(), MATRIX),
    "steps": (torch.floor, MATRIX),
    "adds_a_mask": (lambda x: x - 1e9 * FUTURE, MATRIX),
    "fills_with_infinity": (lambda x: x.masked_fill(FUTURE, -torch.inf).log_softmax(1), MATRIX),
    "masked_input": (lambda x: x.softmax(1), MATRIX - 1e9 * FUTURE),
    "infinite_input": (lambda x: x.softmax(1), MATRIX.masked_fill(FUTURE, -torch.inf)),
    "lowest_input": (lambda x: x.softmax(1), MATRIX.masked_fill(FUTURE, torch.finfo(torch.float64).min)),
    "row_masked_out": (lambda x: (x - 1e9 * (torch.arange(30) < 3)[:, None]).softmax(1), MATRIX),
    "cholesky": (torch.linalg.cholesky, MATRIX @ MATRIX.T + 30 * torch.eye(30)),
    "selects_by_value": (lambda x: x[x > 0.5], MATRIX),
    "outputs_of_unlike_size": (lambda x: (x.tanh() * 1e-8, x.sum() * 1e8, x[:0]), MATRIX),
    "reentrant_checkpoint": (lambda x: checkpoint(torch.tanh, x, use_reentrant=True), MATRIX),
    "empty": (torch.tanh, MATRIX[:0]),
}
SMOOTH_OR_KINKED = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "nearest": nearest,
    "softmax": lambda x: x.softmax(1),
    "sum_of_squares": lambda x: x.pow(2).sum(),
    "mask": lambda x: x.tanh() - 1e9 * FUTURE.to(x.dtype),
}
each_function = pytest.mark.parametrize("function", SMOOTH_OR_KINKED.values(), ids=SMOOTH_OR_KINKED)


@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_layers_are_right(name):
    build, x = LAYERS[name]
    torch.manual_seed(0)
    assert findings(check_module(build(), x)) == {("right", "float64")}


@pytest.mark.parametrize("name", RIGHT)
def test_awkward_functions_are_right(name):
    assert findings(check(*RIGHT[name])) == {("right", "float64")}


@each_function
def test_a_thousandth_is_found_in_float64(function):
    (result,) = check(with_backward(function, lambda grad: grad * 1.001), MATRIX)
    assert (result.answer, result.precision) == ("wrong", "float64")
    assert result.allowance < 1e-5 < result.error < 1e-2


@each_function
def test_float32_inside_is_right_and_named(function):
    assert findings(check(inside(torch.float32, function), MATRIX)) == {("right", "float32")}


@each_function
def test_a_hundredth_is_found_with_float32_inside(function):
    spoilt = with_backward(inside(torch.float32, function), lambda grad: grad * 1.01)
    assert findings(check(spoilt, MATRIX)) == {("wrong", "float32")}


@each_function
def test_float32_tensors_can_be_checked(function):
    assert findings(check(function, MATRIX.float())) == {("right", "float32")}
    assert answers(check(with_backward(function, lambda grad: grad * 1.01), MATRIX.float())) == {"wrong"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inside(dtype):
    assert findings(check(inside(dtype, torch.tanh), MATRIX)) == {("right", "float16")}
    assert answers(check(with_backward(inside(dtype, torch.tanh), lambda grad: 2 * grad), MATRIX)) == {
        "wrong"
    }


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "float32"), (torch.bfloat16, "float16")])
def test_a_narrow_branch_or_forward_is_not_a_wrong_formula(dtype, precision):
    narrow_forward = custom(inside(dtype, torch.sin), lambda x, grad: grad * x.cos())
    for function in (
        narrow_forward,
        lambda x: x + inside(dtype, torch.sin)(x),
        lambda x: x + narrow_forward(x),
    ):
        assert findings(check(function, MATRIX)) == {("right", precision)}


@pytest.mark.parametrize(
    "backward",
    [lambda x, grad: (grad.float() * x.float().cos()).double(), lambda x, grad: grad * x.float().cos()],
    ids=["all of it", "the saved tensor"],
)
def test_float32_only_in_the_backward(backward):
    assert findings(check(custom(torch.sin, backward), MATRIX)) == {("right", "float32")}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("function", [torch.tanh, nearest])
def test_a_backward_that_skips_three_elements(function, dtype):
    def skip(grad):
        return torch.cat([grad[:-1], torch.zeros_like(grad[-1:])])

    assert answers(check(with_backward(inside(dtype, function), skip), randn(2000, 3))) == {"wrong"}


WRONG = {
    "data_cuts_a_path": lambda x: x / x.data.norm(dim=1, keepdim=True),
    "data_cuts_everything": lambda x: x.data * 2,
    "relu_without_its_mask": custom(torch.relu, lambda x, grad: grad),
    "straight_through": lambda x: x + ((3 * x).round() / 3 - x).detach(),
    "gradient_of_a_constant": custom(torch.zeros_like, lambda x, grad: grad),
    "transposed": custom(lambda x: x @ MATRIX, lambda x, grad: grad @ MATRIX),
    "nan": lambda x: torch.where(x > 0, x.sqrt(), 0.0),
    "the_small_output": lambda x: (1e6 * x, 1e-6 * x * x.data),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_formulas(name):
    assert answers(check(WRONG[name], MATRIX)) == {"wrong"}


def test_a_fault_is_found_through_a_whole_net():
    torch.manual_seed(0)
    net = small_cnn().double()
    assert answers(check(with_backward(net, lambda grad: grad * 1.001), HALF_FLAT)) == {"wrong"}


def test_each_tensor_gets_its_own_answer():
    results = check(lambda a, b, c: a * b.data + c.float(), MATRIX, randn(30), randn(30, seed=1))
    assert [result.answer for result in results] == ["right", "wrong", "right"]
    assert [results[0].precision, results[2].precision] == ["float64", "float32"]


def test_a_function_with_no_slope_to_measure():
    generator = torch.Generator().manual_seed(0)

    def random(x):
        return x * torch.randn(x.shape, generator=generator)

    assert answers(check(random, MATRIX)) == {"not_differentiable"}
    assert answers(check(lambda x: x * torch.nan, MATRIX)) == {"not_differentiable"}


def test_it_costs_few_passes_and_leaves_no_mark():
    calls = []
    x, state = randn(100_000), torch.get_rng_state()

    def in_place(x):
        calls.append(None)
        return x.tanh_()

    first = check(in_place, x)
    assert len(calls) <= 22
    assert torch.equal(x, randn(100_000)) and x.grad is None and not x.requires_grad
    assert torch.equal(torch.get_rng_state(), state)
    assert check(in_place, x) == first
