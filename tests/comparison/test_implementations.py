"""Two implementations whose insides differ."""

import pytest
import torch
from nets import Lambda, Spoilt, around, assert_reproduces, chain, culprit, randn, says, scaled
from rewrites import FUSED, Decoder, tokens
from torch import nn
from torch.nn import functional

from parity_runner import compare
from parity_runner.config.schema import Model

REWRITES = {
    "cached": ({"cached": True}, {}),
    "fused": ({"fused": True}, {"reference": {"model": {"rename": FUSED}}}),
    "tiled": ({"tile": 4}, {}),
    "micro_batches": ({}, {"micro_batches": 2}),
}
PLACE = ("blocks.1.attention", "forward")


def rewritten(way, dtype="float32", slip=0.0, **more):
    options, keys = REWRITES[way]
    return compare(
        Decoder(slip=slip, **options), tokens(), reference_model=Decoder(), dtype=dtype, **keys, **more
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", REWRITES)
def test_a_right_rewrite_passes(way, dtype):
    report = rewritten(way, dtype)
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report


@pytest.mark.parametrize("way", REWRITES)
def test_a_slip_is_a_mismatch_in_its_block_in_float32(way):
    report = rewritten(way, slip=1e-4)
    assert culprit(report) == ("mismatch", *PLACE), report
    assert "compute different formulas" in report.runs.summary[0]
    assert report.culprits.error[0] == pytest.approx(1e-4, rel=0.1)
    assert {name for names in report.culprits.modules for name in names} == {PLACE[0]}


@pytest.mark.parametrize("way", REWRITES)
def test_a_slip_is_a_note_in_bfloat16(way):
    report = rewritten(way, "bfloat16", slip=1e-4)
    note = (
        "differ by 1.0e-04 in the forward pass of `blocks.1.attention` (Attention), which is below bfloat16"
    )
    assert report.verdict == "round_off" and says(report, note), report


def test_a_larger_slip_is_a_mismatch_in_bfloat16_behind_a_smaller_one():
    ours = Decoder(cached=True, slip=0.05)
    ours.blocks[0].act.approximate = "tanh"
    assert culprit(compare(ours, tokens(), reference_model=Decoder(), dtype="bf16")) == ("mismatch", *PLACE)


def test_the_reference_may_be_the_one_with_more_calls():
    report = compare(Decoder(slip=1e-4), tokens(), reference_model=Decoder(cached=True))
    assert culprit(report) == ("mismatch", *PLACE)


def test_a_slip_in_the_backward_pass_alone():
    ours = Decoder(cached=True)
    ours.blocks[1].act = Lambda(lambda x: functional.gelu(x) + 1e-4 * (x - x.detach()))
    report = compare(ours, tokens(), reference_model=Decoder())
    assert culprit(report) == ("mismatch", "blocks.1.act", "backward"), report


def test_a_side_that_computes_the_right_formula_badly():
    ours = Decoder(cached=True)
    ours.blocks[1].act = Spoilt(scaled(1e-4), function=functional.gelu)
    report = compare(ours, tokens(), reference_model=Decoder())
    assert culprit(report) == ("mismatch", "blocks.1.act", "forward")
    assert "computes its own formula badly" in report.runs.summary[0] and says(
        report, "formulas are the same"
    )


def test_the_report_shows_what_paired():
    def detail(way, module):
        return rewritten(way).tensors.query("role == 'call'").set_index("module").detail[module]

    assert "4 calls and the reference's 1 pair up, joined along dimension 1" in detail("cached", "head")
    assert "Only the reference calls it" in detail("fused", "blocks.0.attention.q")
    assert "Its values differ, and the results do not" in detail("tiled", "blocks.0.attention.softmax")


def with_scale_in(place, slip=0.0):
    first, last = (4 if place == each else 1 for each in ("first", "last"))
    return chain(
        fc=nn.Linear(8, 8),
        first=Lambda(lambda x: x * first),
        last=Lambda(lambda x: x * last),
        act=Lambda(lambda x: x.tanh() * (1 + slip)),
    )


@pytest.mark.parametrize(("slip", "expected"), [(0, ("round_off", None)), (1e-4, ("mismatch", "act"))])
def test_a_difference_that_a_later_call_undoes_is_none(slip, expected):
    report = compare(with_scale_in("first", slip), randn(6, 8), reference_model=with_scale_in("last"))
    assert culprit(report)[:2] == expected, report


def test_a_gradient_whose_true_value_is_zero_is_no_difference():
    class Flipped(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.flip(0)).flip(0)

    report = compare(around(Flipped(16)), randn(6, 8), reference_model=around(nn.BatchNorm1d(16)))
    assert report.passed and says(report, "The formulas are the same"), report


def test_a_cast_that_copies_nothing_in_float32_is_no_difference():
    class Doubled(nn.Module):
        def __init__(self):
            super().__init__()
            self.in_place = Lambda(lambda x: x.float().mul_(2).sum())

        def forward(self, x):
            self.in_place(x)
            return x.tanh()

    ours, theirs = (around(chain(doubled=Doubled(), act=nn.GELU(how))) for how in ("tanh", "none"))
    assert culprit(compare(ours, randn(6, 8), reference_model=theirs)) == (
        "mismatch",
        "middle.act",
        "forward",
    )


def test_a_changed_shape_that_reaches_the_results_keeps_its_culprit():
    ours, theirs = (chain(conv=nn.Conv1d(2, 2, 3, padding=p), act=nn.Tanh()) for p in (0, 1))
    report = compare(ours, randn(4, 2, 8), reference_model=theirs)
    assert (*culprit(report), report.runs.cause[0]) == ("mismatch", "conv", "forward", "shape")


class OnlyFloat32(nn.GELU):
    def forward(self, x):
        assert x.dtype == torch.float32
        return super().forward(x)


@pytest.mark.parametrize("way", ["cached", "fused", "tiled"])
@pytest.mark.parametrize(("slip", "expected"), [(0, ("round_off", None, None)), (1e-3, ("mismatch", *PLACE))])
def test_a_candidate_with_no_float64_form(way, slip, expected):
    options, keys = REWRITES[way]
    ours = Decoder(slip=slip, **options)
    ours.blocks[0].act = OnlyFloat32()
    report = compare(ours, tokens(), reference_model=Decoder(), **keys)
    assert culprit(report) == expected, report
    assert says(report, "could not be compared in float64") and report.runs.smallest_visible_fault[0] < 1e-5


@pytest.mark.parametrize(("slip", "expected"), [(0, ("round_off", None)), (1e-3, ("mismatch", ""))])
def test_a_model_in_which_nothing_pairs_up_is_judged_whole(slip, expected):
    class Padded(Decoder):
        def forward(self, tokens):
            return super().forward(functional.pad(tokens, (0, 4)))[:, :-4]

    ours = Padded(slip=slip)
    assert culprit(compare(ours, tokens(), reference_model=Decoder()))[:2] == expected
    ours.blocks[0].act = OnlyFloat32()
    assert culprit(compare(ours, tokens(), reference_model=Decoder()))[:2] == expected


def test_a_kernel_that_is_wrong_only_in_float64_is_no_alarm():
    ours = around(Lambda(lambda x: x.tanh() if x.dtype == torch.float32 else x * 0))
    assert compare(ours, randn(6, 8), reference_model=around(nn.Tanh())).verdict == "round_off"


class InChunks(nn.Module):
    def __init__(self, spoil):
        super().__init__()
        self.inner, self.spoil = nn.Linear(16, 16), spoil

    def forward(self, x):
        if x.dtype == torch.float64:
            return self.inner(x)
        return torch.cat([self.inner(part) for part in x.chunk(2)]) * self.spoil


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.001, "mismatch")])
def test_one_model_may_take_another_path_on_each_side(factor, verdict):
    assert compare(around(InChunks(factor)), randn(6, 8)).verdict == verdict


def test_a_rounding_reference_is_checked_too():
    report = rewritten("cached", reference={"dtype": "float32"})
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report


TWO_WAYS = """
import os

class Act(nn.Module):
    def __init__(self, exact):
        super().__init__()
        self.how = "none" if exact or os.environ.get("FIXED") else "tanh"

    def forward(self, x):
        return nn.functional.gelu(x, approximate=self.how)

def build(exact=False):
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(Act(exact), nn.Linear(8, 2)))

def inputs():
    return torch.randn(6, 8)
"""


def test_a_different_formula_gets_a_reproducer(run, tmp_path):
    exact = Model(source="file", path=str(tmp_path / "net.py"), args={"exact": True})
    report = run(TWO_WAYS, reference={"model": exact})
    assert culprit(report) == ("mismatch", "1.0", "forward")
    assert_reproduces(report)
