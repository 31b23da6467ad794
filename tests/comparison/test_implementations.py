"""Two implementations whose insides differ."""

import functools
from dataclasses import replace

import pytest
import torch
from nets import Lambda, Spoilt, around, assert_reproduces, chain, culprit, randn, says, scaled
from rewrites import FUSED, Decoder, tokens
from torch import nn
from torch.nn import functional

import parity_runner
from parity_runner import Report
from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Job, Model, Reference

# Each model here is built with random weights of its own.
compare = functools.partial(parity_runner.compare, share_weights=True)

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize(("leak", "verdict"), [(1e-17, "round_off"), (1e-3, "mismatch")])
def test_a_gradient_that_is_exactly_zero_on_the_reference(leak, verdict):
    class Ignored(nn.Module):
        def __init__(self, leak, how):
            super().__init__()
            self.key, self.act, self.leak = nn.Linear(16, 16), nn.GELU(how), leak

        def forward(self, x):
            key = self.key(x)
            return self.act(x) + self.leak * (key - key.detach())

    keys = {"reference_model": around(Ignored(0.0, "none")), "dtype": "bfloat16", "micro_batches": 2}
    report = compare(around(Ignored(leak, "tanh")), randn(6, 8), **keys)
    assert report.verdict == verdict, report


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
    assert says(report, "could not be compared in float64") and report.runs.smallest_visible_fault[0] < 2e-5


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


def with_dropout(own):
    return compare(around(Lambda(own)), randn(6, 8), reference_model=around(chain(drop=nn.Dropout(0.3))))


@pytest.mark.parametrize(("kept", "verdict"), [(0.7, "round_off"), (0.3, "mismatch")])
def test_taking_the_candidates_draws_does_not_hide_their_distribution(kept, verdict):
    report = with_dropout(lambda x: x * torch.empty_like(x).bernoulli_(kept) / 0.7)
    assert report.verdict == verdict, report
    assert report.passed or "with 0.3 as p, and the reference with 0.7" in report.runs.summary[0]


@pytest.mark.parametrize(
    "right",
    [
        lambda x: x * (torch.rand_like(x) > 0.3) / 0.7,
        lambda x: x * (1 - torch.empty_like(x).bernoulli_(0.3)) / 0.7,
        lambda x: functional.dropout(x.T.contiguous(), 0.3).T,
    ],
)
def test_dropout_that_draws_in_another_way_is_no_mismatch(right):
    assert with_dropout(right).verdict == "inconclusive"


def test_an_output_that_only_one_side_gives_is_named():
    report = compare(
        lambda x: {"y": x.sin(), "more": x.cos()}, randn(4), reference_model=lambda x: {"y": x.sin()}
    )
    assert report.verdict == "mismatch" and "output `more`" in report.runs.summary[0]


def test_a_rounding_reference_is_checked_too():
    report = rewritten("cached", reference={"dtype": "float32"})
    assert report.verdict == "round_off" and says(report, "The formulas are the same"), report


TWO_WAYS = """
import os

class Gate(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.how = fused, "tanh" if fused and not os.environ.get("FIXED") else "none"
        for name in ["ab"] if fused else "ab":
            self.add_module(name, nn.Linear(8, 8 * len(name)))

    def forward(self, x):
        a, b = self.ab(x).chunk(2, 1) if self.fused else (self.a(x), self.b(x))
        return nn.functional.gelu(a, approximate=self.how) * b

def build(fused=True):
    return nn.Sequential(nn.Linear(8, 8), Gate(fused))

def inputs():
    return torch.randn(6, 8)
"""


def unfused(folder):
    return Model(
        source="file", path=str(folder / "net.py"), args={"fused": False}, rename={"1.ab": ["1.a", "1.b"]}
    )


def test_a_different_formula_gets_a_reproducer_with_the_fused_weights(run, tmp_path):
    report = run(TWO_WAYS, reference={"model": unfused(tmp_path)})
    assert culprit(report) == ("mismatch", "1", "forward")
    assert_reproduces(report)


def test_a_loaded_trace_is_compared_in_float64_only_with_the_arguments_that_it_had(run, tmp_path):
    trace, reference = str(tmp_path / "trace"), {"model": unfused(tmp_path)}
    assert run(TWO_WAYS, save_trace=trace).passed
    assert "different formulas" in run(TWO_WAYS, reference, load_trace=trace).runs.summary[0]
    job = Job(
        model=replace(reference["model"], rename={}), reference=Reference(**reference), load_trace=trace
    )
    report = Report(run_job(job, None), None)
    assert culprit(report) == ("mismatch", "1", "forward") and says(
        report, "could not be compared in float64"
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hardsigmoids_float32_constant_does_not_count_against_its_exact_formula(dtype):
    exact, kernel = Lambda(lambda x: (x + 3).clamp(0, 6) / 6), nn.Hardsigmoid()
    report = compare(exact, randn(6, 8), reference_model=kernel, dtype=dtype)
    assert report.passed and says(report, "The formulas are the same"), report


@pytest.mark.parametrize(("slip", "verdict"), [(0, "precision_loss"), (1e-6, "mismatch")])
def test_in_float64_that_constant_is_lost_precision_and_a_larger_slip_is_another_formula(slip, verdict):
    exact = Lambda(lambda x: (x + 3).clamp(0, 6) / (6 + 6 * slip))
    report = compare(nn.Hardsigmoid(), randn(6, 8), reference_model=exact, dtype="float64")
    assert report.verdict == verdict, report


@pytest.mark.parametrize("keys", [{}, {"tolerance": "bitwise"}])
def test_that_kernel_in_float64_is_identical_to_itself(keys):
    assert compare(around(nn.Hardsigmoid()), randn(6, 8), dtype="float64", **keys).verdict == "identical"


def test_torchscripts_exact_formula_for_it_passes_too():
    assert compare(around(nn.Hardsigmoid()), randn(6, 8), dtype="float64", execution="trace").passed


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, backward_form):
        context.save_for_backward(x)
        context.form = backward_form
        return functional.gelu(x)

    @staticmethod
    def backward(context, gradient):
        return torch.ops.aten.gelu_backward(gradient, *context.saved_tensors, approximate=context.form), None


@pytest.mark.parametrize("keys", [{"dtype": "bfloat16"}, {"autocast": "float16"}], ids=str)
@pytest.mark.parametrize(("form", "found"), [("none", ("round_off", None)), ("tanh", ("mismatch", "middle"))])
def test_the_candidates_backward_formula_is_checked_beside_a_plain_reference(form, found, keys):
    kernel, plain = around(Lambda(lambda x: Gelu.apply(x, form))), around(Lambda(functional.gelu))
    report = compare(kernel, randn(6, 8), reference_model=plain, **keys)
    assert culprit(report)[:2] == found
    assert "It is the reference" not in str(report)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        if x.dtype == torch.float64:
            raise TypeError("There is no kernel for float64.")
        context.save_for_backward(x)
        context.slope = slope
        return x * x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0] * context.slope, None


@pytest.mark.parametrize("reference", [{}, {"dtype": "float32"}], ids=str)
@pytest.mark.parametrize(("slope", "found"), [(2, ("round_off", None)), (2.001, ("mismatch", "middle"))])
def test_so_is_that_of_a_kernel_that_refuses_float64(slope, found, reference):
    kernel, plain = around(Lambda(lambda x: Square.apply(x, slope))), around(Lambda(torch.square))
    report = compare(kernel, randn(6, 8), reference_model=plain, dtype="bfloat16", reference=reference)
    assert culprit(report)[:2] == found
    assert ("It is the candidate" in str(report)) == (slope != 2)
