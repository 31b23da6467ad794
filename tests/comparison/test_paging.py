"""A large reference keeps its weights in the trace, and finds just what it finds with them in memory."""

import ctypes

import numpy as np
import pandas as pd
import pytest
import torch
from nets import Spoilt, chain, randn, scaled
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from parity_runner import compare
from parity_runner.worker.base import paging
from parity_runner.worker.protocol import footprint

pytestmark = pytest.mark.skipif(not paging.IS_POSSIBLE, reason="needs Linux")
WIDTH = 32


def linear(kind=nn.Linear):
    return kind(WIDTH, WIDTH)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.between = linear(), linear()

    def forward(self, x):
        return functional.linear(self.between(self.layer(x)), self.layer.weight.t())


class Checkpointed(Tied):
    """Its gradients arrive twice."""

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.layer, self.between(x), use_reentrant=True)
        return x


class RawKernel(nn.Linear):
    """Reads its weight as a C kernel does, with no op."""

    def forward(self, x):
        kind = ctypes.c_double if x.dtype == torch.float64 else ctypes.c_float
        weight = np.ctypeslib.as_array(
            ctypes.cast(self.weight.data_ptr(), ctypes.POINTER(kind)), (WIDTH, WIDTH)
        )
        return x @ torch.from_numpy(weight.copy())


class Decays(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


class DoublesGradient(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        output.register_hook(
            lambda _: torch.autograd.Variable._execution_engine.queue_callback(self.double_it)
        )
        return output

    def double_it(self):
        self.weight.grad.mul_(1 if self.weight.dtype == torch.float64 else 2)


class WrongGradient(nn.Linear):
    def forward(self, x):
        weight = self.weight * 1
        weight.register_hook(scaled(0.05) if x.dtype != torch.float64 else lambda gradient: gradient)
        return functional.linear(x, weight)


MIDDLES = {
    "plain": (nn.GELU, "round_off"),
    "tied": (Tied, "round_off"),
    "checkpointed": (Checkpointed, "round_off"),
    "attention": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH), "round_off"),
    "raw kernel": (lambda: linear(RawKernel), "round_off"),
    "changes its weight": (lambda: linear(Decays), "round_off"),
    "wrong gradient": (lambda: linear(WrongGradient), "mismatch"),
    "gradient doubled at the end": (lambda: linear(DoublesGradient), "mismatch"),
    "NaN gradients": (lambda: Spoilt(scaled(float("nan")), "backward"), "mismatch"),
}


@pytest.fixture
def page_everything(monkeypatch):
    """Call it to count each matrix as large. It returns a list of what is in memory whenever one comes in."""

    def start():
        regions, present, bring_in = set(), [], paging._Region.bring_in

        def counted(region):
            bring_in(region)
            regions.add(region)
            present.append(sum(not each.is_away for each in regions))

        monkeypatch.setattr(footprint, "LARGE_MODEL", 0)
        monkeypatch.setattr(footprint, "LARGE_TENSOR", WIDTH**2)
        monkeypatch.setattr(paging, "_MOST_PRESENT_BYTES", 0)
        monkeypatch.setattr(paging._Region, "bring_in", counted)
        return present

    return start


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MIDDLES)
def test_paging_changes_no_figure(page_everything, name):
    middle, verdict = MIDDLES[name]
    net, x = chain(first=linear(), middle=middle(), second=linear(), last=linear()), randn(6, WIDTH)
    resident = compare(net, x)
    present = page_everything()
    paged = compare(net, x)
    assert paged.verdict == resident.verdict == verdict
    for table, varying in (("tensors", []), ("culprits", []), ("runs", ["started_at", "duration_s"])):
        ours, theirs = (getattr(each, table).drop(columns=["run_id", *varying]) for each in (paged, resident))
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)
    assert present and max(present) <= 3  # of up to 12: those of one op, and one that has to stay


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_round_off_in_log_probs_is_found_with_the_weights_paged(page_everything, dtype):
    words = 2 * WIDTH
    net = nn.Sequential(nn.Embedding(words, WIDTH), *(linear() for _ in range(5)), nn.Linear(WIDTH, words))
    tokens = torch.arange(12).view(2, 6)
    resident = compare(net, tokens, dtype=dtype)
    present = page_everything()
    paged = compare(net, tokens, dtype=dtype)
    assert len(paged.tokens) == tokens.numel()
    pd.testing.assert_frame_equal(*(each.tokens.drop(columns="run_id") for each in (paged, resident)))
    assert present and max(present) <= 3


class Caches(nn.Linear):
    def train(self, mode=True):
        self.scale = float(self.weight.detach().max())
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.scale


def test_eval_may_read_a_paged_weight(page_everything):
    page_everything()
    assert compare(linear(Caches), randn(6, WIDTH), mode="eval").verdict == "round_off"


def test_where_the_system_cannot_tell_which_pages_were_touched_nothing_is_paged(page_everything, monkeypatch):
    page_everything()
    monkeypatch.setattr(paging.libc(), "mincore", lambda *arguments: -1)
    assert compare(linear(), randn(6, WIDTH)).verdict == "round_off"


def test_a_reference_that_trains_holds_its_weights(page_everything):
    present = page_everything()
    assert compare(linear(), randn(6, WIDTH), optimizer="sgd").verdict == "round_off" and not present


def test_a_small_model_is_not_paged():
    large = footprint.LARGE_MODEL
    assert footprint.is_worth_paging([large - 9, 8]) == [False, False]
    assert footprint.is_worth_paging([large - 8, 8]) == [True, False]
