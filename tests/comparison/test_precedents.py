"""A conviction is carried over to calls that show the same fault, and to no others."""

import pytest
import torch
from nets import Lambda, Spoilt, chain, culprit, randn, says, scaled
from torch import nn

from parity_runner import compare


class Loop(nn.Module):
    def __init__(self, cell, steps):
        super().__init__()
        self.cell, self.steps = cell, steps

    def forward(self, x):
        for _ in range(self.steps):
            x = self.cell(x + 1)
        return x


def carried_over(report):
    rows = report.tensors[report.tensors.detail.str.contains("carried over", na=False)]
    return set(rows.module)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_further_calls_of_a_convicted_module_are_not_made_again(phase):
    def compared(steps, size):
        calls = []
        cell = Spoilt(scaled(size), phase, lambda x: calls.append(1) or torch.sin(x))
        return compare(Loop(cell, steps), randn(8, 16)), len(calls)

    extra_calls = []
    for steps in (5, 20):
        (report, calls), (_, healthy_calls) = compared(steps, 1e-3), compared(steps, 0)
        wrong = report.tensors[report.tensors.verdict == "mismatch"]
        assert culprit(report) == ("mismatch", "cell", phase) and len(wrong) == steps
        assert says(report, f"The verdict of `cell` was carried over to {steps - 1} more calls")
        assert list(wrong.detail.str.contains("carried over", na=False)) == [False, *[True] * (steps - 1)]
        extra_calls.append(calls - healthy_calls)
    assert extra_calls[0] == extra_calls[1]


def test_a_twin_is_listed_with_the_culprit_and_a_healthy_one_is_not():
    layers = {name: Spoilt(scaled(size)) for name, size in {"a": 1e-3, "b": 0, "c": 1e-3}.items()}
    report = compare(chain(**layers), randn(8, 16))
    assert [list(modules) for modules in report.culprits.modules] == [["a", "c"]]
    assert carried_over(report) == {"c"}


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(Spoilt(scaled(1e-2)), id="another size"),
        pytest.param(Spoilt(scaled(1e-3), function=torch.sin), id="other ops"),
        pytest.param(Spoilt(scaled(1e-3), "backward"), id="another pass"),
        pytest.param(
            chain(wider=Lambda(lambda x: x.repeat(1, 4)), it=Spoilt(scaled(1e-3))), id="longer sums"
        ),
    ],
)
def test_another_fault_gets_its_own_inquiry(second):
    report = compare(chain(a=Spoilt(scaled(1e-3)), b=second), randn(8, 16))
    assert len(set(report.tensors[report.tensors.verdict == "mismatch"].module)) == 2
    assert not carried_over(report)


def test_lost_digits_are_no_precedent_for_a_wrong_factor_of_their_size():
    def layer(share):  # the same ops in both, and no cast to be seen
        return Spoilt(lambda y: ((y + 2**13) - 2**13) * share + y * (1 - share) * (1 + 4.5e-4))

    report = compare(chain(a=layer(1), b=layer(0)), randn(64, 64))
    outputs = report.tensors[(report.tensors.role == "output") & report.tensors.module.isin(["a", "b"])]
    assert list(outputs.verdict) == ["precision_loss", "mismatch"]
    assert outputs.digits.max() - outputs.digits.min() < 0.15


def test_an_exempt_module_is_no_precedent():
    net = chain(a=Spoilt(scaled(1e-3)), b=Spoilt(scaled(1e-3)))
    report = compare(net, randn(8, 16), tolerance={"exempt": ["a"]})
    assert culprit(report) == ("mismatch", "b", "forward") and not carried_over(report)
