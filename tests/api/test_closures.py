"""Functions and losses that close over modules and tensors."""

import functools
import threading
import types
import weakref

import pytest
import torch
from nets import Lambda, Spoilt, around, assert_reproduces, chain, culprit, randn, scaled
from torch import nn

from parity_runner import assert_kernel, compare
from parity_runner.worker.models import as_module

X = randn(6, 8)


def net_with(spoil=0.0, phase="forward"):
    return around(chain(norm=nn.BatchNorm1d(16), act=Spoilt(scaled(spoil), phase)))


def marks_on(net):
    state = {name: (value.dtype, value.tolist()) for name, value in net.state_dict().items()}
    return state, [m.training for m in net.modules()], [p.grad for p in net.parameters()]


def through_globals(net):
    scope = {"__name__": __name__, "net": net}
    exec("def helper(x): return [net(each) for each in [x]][0]\ndef function(x): return helper(x)", scope)
    return scope["function"]


def recursively(net):
    def function(x, depth=2):
        return function(x, depth - 1) if depth else net(x)

    return function


class Service:
    def __init__(self, net):
        self.net, self.unused = net, nn.Linear(2, 2)

    def __call__(self, x):
        return self.predict(x)

    def predict(self, x):
        return self.net(x)


class Encoder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def encode(self, x):
        return self.net(x)


WAYS = {
    "cell": (lambda net: lambda x: net(x), "net"),
    "globals": (through_globals, "net"),
    "default": (lambda net: lambda x, inner=net: inner(x), "inner"),
    "keyword default": (lambda net: lambda x, *, inner=net: inner(x), "inner"),
    "partial": (lambda net: functools.partial(lambda inner, x: inner(x), net), "inner"),
    "method": (lambda net: Service(net).predict, "net"),
    "module's method": (lambda net: Encoder(net).encode, "model.net"),
    "object": (Service, "net"),
    "container": (lambda net: (lambda nets: lambda x: nets["a"][0](x))({"a": (net,)}), "nets_a_0"),
    "namespace": (lambda net: (lambda ns: lambda x: ns.net(x))(types.SimpleNamespace(net=net)), "net"),
    "recursion": (recursively, "net"),
    "decorator": (lambda net: torch.enable_grad()(lambda x: net(x)), "net"),
    "a layer's function": (lambda net: chain(layer=Lambda(lambda x: net(x))), "layer.net"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_module_is_judged_by_layer_and_left_unharmed(way):
    wrap, name = WAYS[way]
    right, wrong = net_with(), net_with(0.05, "backward")
    before = marks_on(right), marks_on(wrong)
    report = compare(wrap(right), X, dtype="bfloat16")
    assert report.verdict == "round_off", report
    assert not any("unused" in module for module in report.tensors.module)
    assert culprit(compare(wrap(wrong), X)) == ("mismatch", f"{name}.middle.act", "backward")
    assert (marks_on(right), marks_on(wrong)) == before


def test_a_scripted_module_is_left_unharmed_too():
    net = torch.jit.script(around(nn.Tanh()))
    assert compare(lambda x: net(x), X).passed and compare(net, X).passed
    assert all(p.grad is None for p in net.parameters())


def test_its_mode_and_dtype_are_the_defaults():
    net = net_with().eval().bfloat16()
    report = compare(lambda x: net(x), X.bfloat16())
    assert report.passed and report.runs.dtype[0] == "bfloat16" and '"mode": "eval"' in report.runs.config[0]


@pytest.mark.parametrize(("spoil", "verdict"), [(0, "round_off"), (0.2, "mismatch")])
def test_bare_tensors_are_converted_and_their_gradients_judged(spoil, verdict):
    weight, bias, total = nn.Parameter(randn(8, 4)), randn(4).requires_grad_(), torch.zeros(4)
    mix, act = randn(4, 4), Spoilt(scaled(spoil), "backward")

    def function(x):
        total.add_(1)
        return (x @ act(weight) + bias) @ mix * total

    report = compare(function, X, dtype="bfloat16")
    assert report.verdict == verdict, report
    assert weight.grad is None and bias.grad is None and not total.any() and mix.dtype == torch.float32


def test_a_constant_keeps_its_own_dtype_and_follows_a_move():
    table = randn(8)
    report = compare(lambda x: (x * table).to(x.dtype), X.bfloat16())
    assert report.passed and report.runs.dtype[0] == "as_built", report
    assert as_module(lambda x: x * table).double()(X).dtype == torch.float64 != table.dtype


def test_a_reference_function_pairs_up_whatever_its_variable_is_called():
    fast = around(nn.Tanh())
    slow = chain(first=fast.first, middle=nn.Tanh(), last=fast.last)
    other = chain(first=fast.first, middle=nn.Softsign(), last=fast.last)
    for reference in (lambda x: slow(x), slow):
        assert compare(lambda x: fast(x), X, reference_model=reference).passed
    for reference in (lambda x: other(x), other):
        assert culprit(compare(lambda x: fast(x), X, reference_model=reference))[:2] == (
            "mismatch",
            "fast.middle",
        )
    assert all(p.grad is None for p in fast.parameters())


@pytest.mark.slow
def test_assert_kernel_and_a_compiled_function_take_one_too():
    right, wrong = around(nn.Tanh()), around(Spoilt(scaled(0.05)))
    before = marks_on(right), marks_on(wrong)
    assert assert_kernel(lambda x: right(x), X, dtype="float32").passed
    keys = {"execution": "compile", "compile": {"backend": "aot_eager"}, "dtype": "bfloat16"}
    assert compare(through_globals(right), X, **keys).passed
    assert culprit(compare(through_globals(wrong), X, **keys))[:2] == ("mismatch", "net.middle")
    assert (marks_on(right), marks_on(wrong)) == before


def test_a_loss_may_have_a_module_of_its_own():
    net = around(nn.Tanh())
    for spoil, found in [(0, ("round_off", None)), (0.2, ("mismatch", "critic.act"))]:
        critic = chain(norm=nn.BatchNorm1d(4), act=Spoilt(scaled(spoil)), fc=nn.Linear(4, 1))
        before = marks_on(critic)
        report = compare(
            net,
            X,
            loss=functools.partial(lambda critic, y: critic(y).square().sum(), critic),
            dtype="bfloat16",
        )
        assert culprit(report)[:2] == found and marks_on(critic) == before, report


def test_a_loss_may_read_the_models_weights():
    net = around(nn.Tanh())

    def loss(y):
        return y.square().sum() + sum(p.square().sum() for p in net.parameters())

    before = marks_on(net)
    assert compare(net, X, loss=loss).verdict == "round_off" and marks_on(net) == before
    with pytest.raises(ValueError, match="only one of the two"):
        compare(net, X, loss=loss, reference_model=around(nn.Tanh()))


@pytest.mark.parametrize("keys", [{}, {"execution": "trace"}], ids=str)
def test_what_cannot_be_reached_is_refused_and_unharmed(keys):
    net = net_with()
    before, hidden = marks_on(net), weakref.ref(net)
    for function, what in [
        (lambda x: hidden()(x), "a Sequential"),
        (lambda x: x @ hidden().first.weight.T, "a parameter"),
    ]:
        report = compare(function, X, **keys)
        assert report.verdict == "error" and f"The function uses {what}" in report.runs.summary[0], report
    report = compare(nn.Tanh(), X, loss=lambda y: hidden()(y).sum(), **keys)
    assert report.verdict == "error" and "The loss uses" in report.runs.summary[0], report
    assert marks_on(net) == before


def test_modules_that_it_makes_or_that_lie_in_a_list_are_no_strangers():
    assert compare(lambda x: nn.LayerNorm(8)(x), X).passed
    holder = nn.Identity()
    holder.norms = [nn.BatchNorm1d(8, affine=False)]
    assert compare(lambda x: holder.norms[0](x), X).passed and not holder.norms[0].running_mean.any()


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_what_the_caller_compiled_stays_compiled(whole):
    def spoiling(graph, inputs):
        return lambda *args: [each * (1 if each.dtype == torch.float64 else factor) for each in graph(*args)]

    for factor, verdict in [(1, "round_off"), (1.05, "mismatch")]:  # noqa: B007
        torch.compiler.reset()
        net = around(nn.Tanh())
        function = through_globals(net if whole else torch.compile(net, backend=spoiling))
        report = compare(torch.compile(function, backend=spoiling) if whole else function, X)
        assert report.verdict == verdict and all(p.grad is None for p in net.parameters()), report


CLOSING_FILE = """
    import os

    class Act(nn.Module):
        def forward(self, x):
            return x.tanh() * (1 if x.dtype == torch.float64 or os.environ.get("FIXED") else {factor})

    critic = nn.Linear(4, 1)

    def build():
        net, shift = nn.Sequential(nn.Linear(8, 4), Act()), torch.randn(8)
        return lambda x: net(x + shift)

    def inputs():
        return torch.randn(6, 8)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "name"), [("", "net.1"), ("\n    def loss(y): return critic(y).sum()", "model.net.1")]
)
def test_a_model_file_may_return_one(run, loss, name):
    assert run(CLOSING_FILE.format(factor=1) + loss, optimizer="sgd", steps=2).passed
    report = run(CLOSING_FILE.format(factor=1.05) + loss)
    assert culprit(report) == ("mismatch", name, "forward")
    assert_reproduces(report)


@pytest.mark.slow
def test_so_it_may_on_an_old_release(run, old_python):
    assert run(CLOSING_FILE.format(factor=1), python=old_python).verdict == "round_off"
    assert run(CLOSING_FILE.format(factor=1.05), python=old_python).culprit_module == "net.1"


def test_a_model_that_cannot_be_copied_names_the_attribute():
    net = around(nn.Tanh())
    net.middle.helpers = {"log": types.SimpleNamespace(owner=net, lock=threading.Lock())}
    summary = compare(net, X).runs.summary[0]
    assert "`middle.helpers['log'].lock`" in summary and "set it to None" in summary


def test_a_compiled_forward_runs_the_copy_and_not_the_callers_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model.forward = torch.compile(model.forward, backend="aot_eager")
    assert compare(model, randn(6, 8)).verdict == "round_off"
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None
