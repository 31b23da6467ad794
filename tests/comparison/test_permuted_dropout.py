"""A port that permutes its hidden units takes its dropout masks along, and that excuses no fault."""

import copy

import pytest
import torch
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn
from torch.nn import functional as F

from parity_runner import compare

ORDER = torch.arange(16) * 5 % 16


def permuted(original, factors=None):
    port, factors = copy.deepcopy(original), torch.ones(16) if factors is None else factors
    for tensor, dim, power in ((port.first.weight, 0, 1), (port.first.bias, 0, 1), (port.last.weight, 1, -1)):
        tensor.data = (tensor.data.index_select(dim, ORDER).movedim(dim, -1) * factors**power).movedim(
            -1, dim
        )
        tensor.data = tensor.data.contiguous()
    return port


def attention(x):
    heads = x.view(2, 3, 4, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).transpose(1, 2).reshape(6, 16)


MIDDLES = {
    "layer": lambda: chain(early=nn.Dropout(0.2), act=nn.ReLU(), drop=nn.Dropout(0.3)),
    "function": lambda: Lambda(lambda x: F.dropout(x.tanh(), 0.3)),
    "by_hand": lambda: Lambda(lambda x: x * (torch.rand(x.shape, dtype=torch.float32) > 0.25)),
    "channels": lambda: Lambda(lambda x: F.dropout1d(x.view(2, 3, 16).mT, 0.3).mT.reshape(6, 16)),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in MIDDLES), ("layer", "bfloat16")])
def test_a_right_permutation_passes_in_train_mode(name, dtype):
    original = around(MIDDLES[name]())
    report = compare(permuted(original), randn(6, 8), reference_model=original, dtype=dtype)
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report


def test_units_may_be_scaled_too():
    original = around(chain(act=nn.LeakyReLU(), drop=nn.Dropout(0.3)))
    port = permuted(original, 2.0 ** (torch.arange(16) % 3))
    assert compare(port, randn(6, 8), reference_model=original).verdict == "round_off"


def test_heads_may_be_permuted():
    original = around(Lambda(attention))
    port = copy.deepcopy(original)
    for tensor, dim in ((port.first.weight, 0), (port.first.bias, 0), (port.last.weight, 1)):
        tensor.data = tensor.data.roll(4, dim)
    assert compare(port, randn(6, 8), reference_model=original).verdict == "round_off"


WRONG = {
    "rate": lambda: chain(act=nn.Tanh(), drop=nn.Dropout(0.2)),
    "place": lambda: chain(drop=nn.Dropout(0.3), act=nn.Tanh()),
    "missing": lambda: chain(act=nn.Tanh(), drop=nn.Identity()),
    "formula": lambda: chain(act=nn.Softsign(), drop=nn.Dropout(0.3)),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_permutation_excuses_no_other_dropout_or_formula(name):
    original = around(chain(act=nn.Tanh(), drop=nn.Dropout(0.3)))
    port = permuted(original)
    port.middle = WRONG[name]()
    assert compare(port, randn(6, 8), reference_model=original).verdict == "mismatch"


def test_rates_for_each_unit_must_be_permuted_too():
    original = around(Lambda(lambda x: x * torch.bernoulli(torch.ones_like(x) * (torch.arange(16) / 16))))
    assert compare(permuted(original), randn(6, 8), reference_model=original).verdict == "mismatch"


def test_a_fault_behind_permuted_dropout_is_blamed_alone():
    original = chain(net=around(MIDDLES["layer"]()), act=nn.GELU(), head=nn.Linear(4, 2))
    port = chain(net=permuted(original.net), act=nn.ReLU(), head=original.head)
    report = compare(port, randn(6, 8), reference_model=original)
    assert culprit(report) == ("mismatch", "act", "forward") and len(report.culprits) == 1, report
