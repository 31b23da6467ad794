"""Compiled, self-compiled and higher-order programs: no false alarm, and the right culprit and line."""

import functools

import pytest
import torch
from nets import Lambda, Spoilt, around, chain, culprit, randn, says, scaled
from torch import nn
from torch.nn import functional

from parity_runner import compare

pytestmark = pytest.mark.slow

COMPILED = {"execution": "compile", "compile": {"backend": "aot_eager"}}


class WithLoss(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body = around(middle)

    def forward(self, x):
        logits = self.body(x)
        return functional.cross_entropy(logits, torch.arange(len(x)) % 4), logits


@pytest.mark.parametrize("loss", [lambda output: output[0], None], ids=["loss alone", "both"])
@pytest.mark.parametrize("keys", [COMPILED, {"execution": "trace"}], ids=["compile", "trace"])
def test_a_program_that_returns_its_loss_beside_its_logits(keys, loss):
    report = compare(WithLoss(nn.Tanh()), randn(6, 8), loss=loss, **keys)
    assert report.verdict == "round_off", report


def wrong_in(size, is_wrong):
    """A compiler that scales the results of the graphs that `is_wrong` picks by their ops."""

    def backend(graph, example_inputs):
        ops = [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes]
        factor = 1 + size if is_wrong(ops) else 1
        return lambda *args: [y * factor for y in graph(*args)]

    return backend


def alone(ops):
    return "tanh" in ops and "linear" not in ops


@pytest.fixture
def compiled_by(request):
    def keys_for(backend):
        name = f"backend of {request.node.name}"
        torch._dynamo.register_backend(backend, name)
        return {"execution": "compile", "compile": {"backend": name}}

    return keys_for


def test_a_layer_that_is_wrong_only_when_compiled_alone_is_a_note(compiled_by):
    report = compare(around(nn.Tanh()), randn(6, 8), **compiled_by(wrong_in(0.1, alone)))
    assert report.passed and says(report, "converted alone, `middle` would be wrong"), report


def test_it_stays_a_fault_where_the_whole_program_would_not_show_it(compiled_by):
    class Faint(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.branch = nn.Linear(8, 8), nn.Tanh()

        def forward(self, x):
            return self.first(x) + 1e-7 * self.branch(x)

    report = compare(Faint(), randn(6, 8), backward=False, **compiled_by(wrong_in(0.1, alone)))
    assert culprit(report) == ("mismatch", "branch", "forward")


def test_it_stays_a_fault_where_the_whole_program_has_it_too(compiled_by):
    report = compare(around(nn.Tanh()), randn(6, 8), **compiled_by(wrong_in(0.1, lambda ops: "tanh" in ops)))
    assert culprit(report) == ("mismatch", "middle", "forward")


def test_the_tenth_model_in_a_process_is_still_compiled():
    """torch gives up on a frame after eight variants, and would run it eagerly."""
    for number in range(10):
        name = f"wrong when fused {number}"
        torch._dynamo.register_backend(wrong_in(0.1, lambda ops: {"tanh", "linear"} <= set(ops)), name)
        keys = {"execution": "compile", "compile": {"backend": name}, "backward": False}
        assert not compare(chain(fc=nn.Linear(8, 4), act=nn.Tanh()), randn(6, 8), **keys).passed


SELF_COMPILED = """
def backend(graph, example_inputs):
    return lambda *args: [y * {factor} for y in graph(*args)]

@torch.compile(backend=backend)
def helper(x):
    return x.tanh()

class Helped(nn.Module):
    def forward(self, x):
        return helper(x)

class Part(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))

def build():
    part = Part(nn.Linear(8, 8), Helped() if {by_helper} else nn.Tanh())
    if not {by_helper}:
        part.compile(backend=backend)
    return nn.Sequential(nn.Linear(8, 8), part, nn.Linear(8, 4))

def inputs():
    return torch.randn(6, 8)
"""


@pytest.mark.parametrize(
    ("by_helper", "factor", "expected"),
    [(False, 1, "round_off"), (False, 1.0001, "1"), (True, 1.01, "1.1")],
)
def test_a_part_that_the_model_compiles_itself(run, by_helper, factor, expected):
    report = run(SELF_COMPILED.format(factor=factor, by_helper=by_helper))
    assert expected in (report.verdict, report.culprit_module), report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        return self.fc(x).tanh()


@pytest.mark.parametrize("by_method", [True, False])
def test_the_python_api_keeps_a_parts_compilation_and_leaves_the_original_alone(by_method):
    net, backend = around(Block()), wrong_in(0.05, lambda ops: True)
    if by_method:
        net.middle.compile(backend=backend)
    else:
        net.middle.forward = torch.compile(net.middle.forward, backend=backend)
    assert culprit(compare(net, randn(6, 8))) == ("mismatch", "middle", "forward")
    assert net.middle.fc.weight.grad is None


class Curvature(nn.Module):
    """Returns a derivative of its own layers, as a physics-informed net or a gradient penalty does."""

    def __init__(self, middle, order):
        super().__init__()
        self.body, self.order = chain(inner=around(middle), act=nn.Softplus(), head=nn.Linear(4, 1)), order

    def forward(self, x):
        x = x.detach().requires_grad_()
        field = self.body(x)
        for _ in range(self.order):
            (field,) = torch.autograd.grad(field[:, 0].sum(), x, create_graph=True)
        return field


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_that_the_model_takes_itself_are_no_fault(order, dtype):
    report = compare(Curvature(nn.Tanh(), order), randn(32, 8), dtype=dtype)
    assert report.verdict == "round_off", report


def test_an_input_that_is_detached_to_take_them_has_no_wrong_formula():
    report = compare(Curvature(nn.Tanh(), 1), randn(6, 8), derivatives="all")
    assert report.verdict == "round_off", report


def cube_with_wrong_derivative(order):
    """Its derivative of that order is 1% too large, below float64."""

    class Power(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, power):
            ctx.save_for_backward(x)
            ctx.power = power
            return x**power

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            factor = 1.01 if 5 - ctx.power == order and x.dtype != torch.float64 else 1
            return grad * ctx.power * factor * Power.apply(x, ctx.power - 1), None

    return Lambda(lambda x: Power.apply(x, 4))


@pytest.mark.parametrize(("wrong", "phase"), [(1, "forward"), (2, "forward"), (3, "backward")])
def test_a_wrong_higher_derivative_is_charged_to_its_layer(wrong, phase):
    report = compare(Curvature(cube_with_wrong_derivative(wrong), 2), randn(32, 8))
    assert culprit(report) == ("mismatch", "body.inner.middle", phase)


def test_near_equal_terms_that_cancel_are_lost_digits_and_no_wrong_value():
    class Biased(nn.Module):
        """Adds its bias's gradient up term by term, as some convolutions do."""

        def __init__(self, rows=None):
            super().__init__()
            self.bias, self.rows = nn.Parameter(randn(4)), rows

        def forward(self, x):
            spread = self.bias.expand_as(x) * 1
            if x.dtype == torch.float32:
                spread.register_hook(self.added_up)
            return x + spread

        def added_up(self, terms):
            total = torch.from_numpy(terms[: self.rows].numpy().cumsum(0)[-1:])
            return functional.pad(total, (0, 0, 0, len(terms) - 1))

    def verdict(layer):
        halves = lambda y: y[:16000].mean() * 0.7 - y[16000:].mean() * 0.6999  # noqa: E731
        return compare(chain(layer=layer), randn(32000, 4), loss=halves).verdict

    assert verdict(Biased()) in ("round_off", "precision_loss")
    assert verdict(Biased(rows=31990)) == "mismatch"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Decorated(Spoilt):
    @logged
    def forward(self, x):
        return super().forward(x)


class Checkpointable(Spoilt):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


def line_of(report):
    path, _, number = report.culprits.source[0].rpartition(":")
    with open(path) as file:
        return "".join(file.readlines()[int(number) - 1 :][:2])


def test_a_source_line_is_not_a_decorators():
    assert "def forward(self, x)" in line_of(compare(around(Decorated(scaled(0.1), "backward")), randn(6, 8)))
    assert "def forward(self, x)" in line_of(
        compare(around(Checkpointable(scaled(0.1), "backward")), randn(6, 8))
    )


def test_a_source_line_is_not_ours():
    def kernel(x):
        return x * (1 if x.dtype == torch.float64 else 2)

    assert "def kernel" in line_of(compare(kernel, randn(6, 8)))
    assert "lambda y" in line_of(compare(torch.tanh, randn(6, 8), loss=lambda y: kernel(y).sum()))
