"""Summaries name the tensor at fault, notes name idle patterns, and our own failure is called ours."""

import pytest
import torch
from nets import Lambda, Spoilt, around, chain, model_file, randn, says, scaled
from torch import nn

from parity_runner import compare
from parity_runner.worker.base.statistics import measure
from parity_runner.worker.passes import pair
from parity_runner.worker.protocol.schema import Model


def off(tensor):
    return 1 if tensor.dtype == torch.float64 else 1.01


def wrong_for_k(q, k):
    return q * (k + (k - k.detach()) * (off(k) - 1))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.rand(8))

    def forward(self, x):
        self.total += x.detach().sum(0) * off(x)
        return x.sin()


def wrong_weight_gradient():
    layer = nn.Linear(8, 8)
    layer.weight.register_hook(lambda grad: grad * off(grad))
    return layer


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        (around(Spoilt(scaled(0.01))), 1, "In the forward pass of `middle` (Spoilt), the output is wrong"),
        (lambda x: (x.sin(), x.cos() * off(x)), 1, "the second output is wrong"),
        (lambda x: {"a": x.sin(), "logits": x * off(x)}, 1, "the output `logits` is wrong"),
        (wrong_for_k, 2, "the gradient of `k` is wrong"),
        (chain(counter=Counter()), 1, "the buffer `total` is wrong"),
        (chain(fc=wrong_weight_gradient()), 1, "`fc` (Linear), the gradient of `weight` is wrong"),
        (lambda x: (x.sin(), x.data.mul_(off(x)))[0] + 0, 1, "the caller's `x` is wrong"),
    ],
)
def test_the_summary_names_the_tensor(model, inputs, words):
    report = compare(
        model, tuple(randn(6, 8, seed=seed) for seed in range(inputs)), backward="caller" not in words
    )
    assert words in report.runs.summary[0], report


@pytest.mark.parametrize(
    "keys",
    [
        lambda name: {"keep": [name]},
        lambda name: {"tolerance": {"exempt": [name]}},
        lambda name: {"tolerance": {"overrides": [{"module": name, "scale": 2}]}},
        lambda name: {"derivatives_exempt": [name]},
        lambda name: {
            "reference_model": around(nn.Tanh()),
            "reference": {"model": {"rename": {name: "middle"}}},
        },
        lambda name: {
            "reference_model": around(nn.Tanh()),
            "reference": {"model": {"rename": {"middle": name}}},
        },
    ],
)
def test_a_pattern_that_matches_nothing_gets_the_nearest_name(keys, tmp_path):
    def report_for(name):
        return compare(around(nn.Tanh()), randn(6, 8), output_dir=tmp_path / name, **keys(name))

    assert says(report_for("midle"), "matches nothing. The nearest is `middle`.")
    assert not says(report_for("middle"), "matches nothing")


@pytest.mark.parametrize(
    "slip",
    [lambda got, wanted: (got, wanted, "float7"), lambda got, wanted: (got, wanted.repeat(2, 1), "float32")],
)
def test_our_own_failure_is_not_blamed_on_the_model(monkeypatch, slip):
    monkeypatch.setattr(pair, "measure", lambda got, wanted, *rest: measure(*slip(got, wanted)))
    report = compare(around(nn.Tanh()), randn(6, 8))
    assert report.verdict == "error" and "parity_runner itself failed" in report.runs.summary[0]


def test_the_same_error_from_the_model_is_the_models():
    report = compare(around(Lambda(lambda x: {torch.float64: x}[x.dtype])), randn(6, 8))
    assert (report.verdict, report.culprit_module) == ("crash", "middle")


@pytest.mark.parametrize("is_first", [True, False])
def test_tiny_end_to_end_figures_do_not_stand_beside_a_fault_that_they_leave_out(is_first):
    layers = [Spoilt(scaled(8), "backward"), nn.Linear(8, 8)]
    text = str(compare(nn.Sequential(*layers if is_first else layers[::-1]), randn(6, 8)))
    assert ("hardly show this fault" in text) == is_first
    assert ("largest absolute difference" in text) != is_first


def test_wrong_outputs_are_not_said_to_hide_a_fault_for_being_small():
    net = chain(wrong=Spoilt(scaled(1)), shrinks=Lambda(lambda x: x * 1e-4))
    assert "largest absolute difference" in str(compare(net, randn(6, 8)))


def test_the_title_says_how_two_implementations_differ(run, tmp_path):
    text = model_file("nn.GELU(approximate)").replace("build()", "build(approximate='none')")
    reference = Model("file", path=str(tmp_path / "net.py"), args={"approximate": "tanh"})
    title = str(run(text, {"model": reference})).splitlines()[0]
    assert title == "net.py: cpu float32 against cpu float64 approximate=tanh"
