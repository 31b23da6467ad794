"""Scripted, traced and compiled programs."""

import pytest
import torch
from nets import around, chain, culprit, randn
from torch import nn

from parity_runner import compare


class Overwriting(nn.Module):
    def forward(self, x):
        y = x.exp()
        y.add_(1)
        return y


class WrongWhenScripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        return self.inner(x) * (1.01 if torch.jit.is_scripting() else 1.0)


def conv_net():
    block = chain(conv=nn.Conv2d(4, 4, 3), norm=nn.BatchNorm2d(4), act=nn.ReLU(True), drop=nn.Dropout())
    return chain(stem=nn.Conv2d(3, 4, 1), block=block, pool=nn.MaxPool2d(2))


@pytest.mark.parametrize(
    "keys",
    [
        {"execution": "script"},
        {"execution": "script", "legacy_executor": True},
        {"execution": "trace"},
        {"execution": "compile", "compile": {"backend": "aot_eager"}},
    ],
    ids=str,
)
def test_a_healthy_program_is_judged_by_layer_and_whole(keys):
    report = compare(conv_net(), randn(2, 3, 10, 10), **keys)
    assert report.verdict == "round_off", report
    assert {"block.conv", "pool"} <= set(report.tensors.module) and "end_to_end" in set(report.tensors.role)


class DropsItself(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x.tanh(), 0.5, self.training)


@pytest.mark.parametrize(
    ("execution", "verdict"), [("compile", "round_off"), ("trace", "round_off"), ("script", "inconclusive")]
)
def test_functional_dropout_is_no_false_alarm(execution, verdict):
    report = compare(
        around(DropsItself()), randn(6, 8), execution=execution, compile={"backend": "aot_eager"}
    )
    assert report.verdict == verdict, report


class Centred(nn.Module):
    """Keeps state in each way that TorchScript would hold apart from the module."""

    sizes: list[int]

    def __init__(self, slip=1.0):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("unused", torch.zeros(16))
        self.calls, self.sizes, self.slip = 0, [], slip

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        self.unused = self.unused + x.detach().sum(0) * (self.slip if torch.jit.is_scripting() else 1.0)
        return (x - self.centre) * self.calls / sum(self.sizes)


@pytest.mark.parametrize(("slip", "verdict"), [(1.0, "round_off"), (1.01, "mismatch")])
def test_what_a_scripted_module_assigns_is_compared_and_undone(slip, verdict):
    report = compare(around(Centred(slip)), randn(6, 8), execution="script", steps=2)
    assert (report.verdict, report.culprit_module) == (verdict, None if slip == 1 else "middle"), report


def test_a_model_that_is_given_scripted_starts_each_pass_alike(tmp_path):
    torch.jit.script(around(Centred())).save(tmp_path / "net.pt")
    report = compare(torch.jit.load(tmp_path / "net.pt"), randn(6, 8), optimizer="sgd", steps=3)
    assert report.verdict == "round_off", report


def test_a_fault_of_the_whole_program_is_narrowed_to_the_smallest_part_that_has_it():
    net = around(chain(act=nn.Tanh(), odd=WrongWhenScripted()))
    report = compare(net, randn(6, 8), execution="script")
    assert culprit(report) == ("mismatch", "middle.odd", "forward")
    assert "In eager mode it passes." in report.runs.notes[0]


def test_an_error_inside_a_scripted_backward_gets_its_module():
    report = compare(around(Overwriting()), randn(6, 8), execution="script")
    assert culprit(report) == ("crash", "middle", "backward")
    assert "It fails in eager mode too." in report.runs.notes[0]


def test_a_compiler_that_miscompiles_one_op():
    @torch._dynamo.register_backend
    def sine_for_tanh(graph, examples):
        for node in graph.graph.nodes:
            node.target = torch.sin if node.target is torch.tanh else node.target
        graph.recompile()
        return graph

    # Neither a layer with no ops nor many kinds of layer may make the compiler give up on later ones.
    linears = nn.Sequential(*(nn.Linear(width, width + 1) for width in range(8, 18)))
    net = chain(idle=nn.Identity(), linears=linears, middle=nn.Tanh())
    report = compare(net, randn(6, 8), execution="compile", compile={"backend": "sine_for_tanh"})
    assert culprit(report) == ("mismatch", "middle", "forward")
    assert "end_to_end" not in set(report.tensors.role)


def test_a_model_that_cannot_be_scripted_is_an_error():
    report = compare(lambda x: x.sin(), randn(3), execution="script")
    assert report.verdict == "error" and "execution=script cannot take this model" in report.runs.summary[0]


class Leaves(nn.Module):
    """An auxiliary loss in an attribute, as a mixture of experts leaves one."""

    def __init__(self, slip):
        super().__init__()
        self.slip = slip

    def forward(self, x):
        y = x.sin()
        self.aux = y + (y - y.detach()) * (0 if x.dtype == torch.float64 else self.slip)
        return x.cos()


class Collects(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.inner, self.last = Leaves(slip), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.inner(x)) + self.inner.aux


@pytest.mark.parametrize(("slip", "found"), [(0, ("round_off", None)), (1e-3, ("mismatch", "inner"))])
def test_a_compiled_layer_answers_for_a_tensor_that_it_leaves_in_an_attribute(slip, found):
    report = compare(Collects(slip), randn(6, 8), execution="compile", compile={"backend": "aot_eager"})
    assert culprit(report)[:2] == found, report


@pytest.mark.slow
def test_a_model_that_compiles_itself_passes_when_inductor_has_no_cache(run, tmp_path):
    text = """
        def build():
            net = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh()))
            net[1].compile()
            return net

        def inputs():
            return torch.randn(4, 8)
    """
    report = run(text, backward=False, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")})
    assert report.verdict == "round_off", report
