"""Whether a sample's result depends on its batch."""

import random

import numpy as np
import pytest
import torch
from nets import Lambda, around, chain, culprit, randn, says
from torch import nn
from torch.nn import functional

from parity_runner import compare

pytestmark = pytest.mark.slow


class Twice(nn.Module):
    """It calls one module twice, as a residual block does its ReLU."""

    def __init__(self):
        super().__init__()
        self.fc, self.act, self.drop = nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Dropout()

    def forward(self, x):
        return self.drop(self.act(self.fc(self.drop(self.act(x * 1)))))


@pytest.mark.parametrize(("ours", "theirs"), [(2, 1), (4, 1), (6, 1), (1, 3), (6, 2)])
def test_independent_samples_pass_with_dropout_on(ours, theirs):
    report = compare(around(Twice()), randn(6, 8), micro_batches=ours, reference={"micro_batches": theirs})
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report
    assert report.runs.max_abs_diff[0] < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_layer_that_mixes_samples_is_named(dtype):
    net = around(chain(twice=Twice(), norm=nn.BatchNorm1d(16), again=nn.BatchNorm1d(16)))
    report = compare(net, randn(8, 8), micro_batches=2, dtype=dtype)
    assert culprit(report) == ("mismatch", "middle.norm", "forward")
    assert "depends on how the batch is split" in report.runs.summary[0]


@pytest.mark.parametrize("draw", [lambda: torch.rand([]).item(), np.random.rand, random.random])
def test_a_draw_for_each_part_is_no_mismatch_but_hides_no_fault_before_it(draw):
    shaken = Lambda(lambda x: x * (1 + draw()))
    report = compare(around(shaken), randn(6, 8), micro_batches=2)
    assert culprit(report) == ("inconclusive", "middle", "forward") and says(report, "mode=eval")
    net = around(chain(norm=nn.BatchNorm1d(16), shaken=shaken))
    assert culprit(compare(net, randn(6, 8), micro_batches=2)) == ("mismatch", "middle.norm", "forward")


def test_a_gradient_that_does_not_accumulate():
    def normalised(x):
        x = x * 1
        x.register_hook(lambda gradient: gradient / gradient.norm())
        return x.tanh()

    report = compare(around(Lambda(normalised)), randn(6, 8), micro_batches=2)
    assert culprit(report) == ("mismatch", "middle", "backward")


class Tagger(nn.Linear):
    def forward(self, x, labels, shift):
        logits = super().forward(x) + shift
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits, "name": "tagger"}


@pytest.mark.parametrize(("ignored", "verdict"), [(0, "round_off"), (2, "mismatch")])
def test_scalars_are_averaged_by_each_parts_share(ignored, verdict):
    labels = torch.tensor([-100] * ignored + [0, 1, 2, 0, 1, 2, 0][ignored:])
    given = (randn(7, 8), labels, randn(3))
    report = compare(Tagger(8, 3), given, loss=lambda output: output["loss"], micro_batches=2)
    assert report.verdict == verdict, report


def test_bitwise_finds_the_layer_whose_order_of_summing_depends_on_the_batch():
    keys = {"micro_batches": 2, "tolerance": "bitwise", "backward": False, "reference": {"dtype": "float32"}}
    steady = chain(first=nn.ReLU(), last=Lambda(lambda x: x * 3))
    assert compare(steady, randn(4, 64), **keys).verdict == "identical"

    def summed(x):
        return x * (x.sum(1, True) if len(x) == 4 else sum(part.sum(1, True) for part in x.chunk(7, 1)))

    net = chain(first=nn.ReLU(), middle=Lambda(summed), last=Lambda(lambda x: x * 3))
    report = compare(net, randn(4, 640), **keys)
    assert culprit(report) == ("mismatch", "middle", "forward")
    assert set(report.tensors.query("verdict == 'mismatch'").module) == {"middle"}
    assert compare(net, randn(4, 640), micro_batches=2).verdict == "round_off"


def test_a_compiled_program_gets_each_part():
    keys = {"execution": "compile", "compile": {"backend": "aot_eager"}, "micro_batches": 2}
    assert compare(around(nn.Tanh()), randn(6, 8), **keys).verdict == "round_off"
    report = compare(around(nn.BatchNorm1d(16)), randn(6, 8), **keys)
    assert culprit(report) == ("mismatch", "middle", "forward") and not says(report, "eager")


def test_a_language_models_cache_is_joined_too():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    ids = torch.randint(50, (4, 8))
    report = compare(transformers.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}, micro_batches=2)
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report


def test_an_rnns_state_is_joined_along_its_batch():
    assert compare(nn.LSTM(8, 8, batch_first=True), randn(5, 3, 8), micro_batches=2).verdict == "round_off"


def test_more_parts_than_samples_is_an_error():
    report = compare(around(nn.Tanh()), randn(3, 8), micro_batches=4)
    assert report.verdict == "error" and "the batch has 3" in report.runs.summary[0]


def test_an_old_release_takes_micro_batches(run, old_python):
    assert run("mnist_bn", micro_batches=2, mode="eval", python=old_python).verdict == "round_off"
    assert culprit(run("mnist_bn", micro_batches=2, python=old_python)) == ("mismatch", "bn1", "forward")


def test_a_saved_trace_keeps_its_micro_batches(run, tmp_path):
    keys = {"mode": "eval", "backward": False}
    assert run("mnist_bn", micro_batches=2, save_trace=str(tmp_path / "trace"), **keys).passed
    report = run("mnist_bn", load_trace=str(tmp_path / "trace"))
    assert report.passed and says(report, "once their calls are joined"), report
