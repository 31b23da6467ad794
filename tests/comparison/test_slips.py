"""A few of the seeded slips of benchmarks/slips.py, and the judge that they are held against."""

import copy

import pytest
import slips
import torch
from slip_judge import Broken, Judge, differs_under_other_draws, truth_of
from torch import nn


@pytest.mark.parametrize("number", [6, 15, 18, 24, 28])
def test_a_slip_in_a_public_model_is_placed_and_a_harmless_one_passes(number):
    result, _ = slips.tried(number)
    assert slips.outcome_of(result) in ("right module", "right pass"), slips.described(result)


def test_a_number_alone_decides_its_slip():
    first = slips.draw(6).facts
    torch.rand(1)
    assert slips.draw(6).facts == first


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.bias = formula, nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return self.formula(x, self.bias)


@pytest.mark.parametrize(
    ("formula", "is_fresh", "truth"),
    [
        (lambda x, bias: (x / 3 + bias * bias / 3) * 3, True, "same"),
        (lambda x, bias: (x + bias * bias) * (1 + 1e-7), True, "faint"),
        (lambda x, bias: (x + bias * bias) * (1 + 1e-5), True, "changed"),
        (lambda x, bias: x.detach() + bias * bias, True, "changed"),
        (lambda x, bias: x - bias * bias, True, "changed"),
        (lambda x, bias: x - bias * bias, False, "same"),
    ],
)
def test_the_judge_tells_a_change_from_round_off(formula, is_fresh, truth):
    judge = Judge(Formula(lambda x, bias: x + bias * bias), torch.randn(4, 8), is_fresh)
    assert truth_of(judge.change(Formula(formula), ())[0]) == truth


def test_the_judge_sees_a_buffer_and_refuses_nans():
    original = nn.Sequential(nn.BatchNorm1d(8))
    judge, slipped = Judge(original, torch.randn(4, 8), False), copy.deepcopy(original)
    slipped[0].momentum = 0.2
    change, tensor = judge.change(slipped, ())
    assert truth_of(change) == "changed" and tensor.startswith("buffer")
    with pytest.raises(Broken):
        judge.change(Formula(lambda x, bias: x.log()), ())


@pytest.mark.parametrize(("rate", "differs"), [(0.1, False), (0.2, True)])
def test_the_judge_tries_other_seeds(rate, differs):
    def dropping(p):
        return Formula(lambda x, bias: x * (torch.rand(len(x), 1) > p))

    assert differs_under_other_draws(dropping(0.1), dropping(rate), torch.randn(2, 8)) == differs
