"""The user's untouched program has the last word, and a pass covers only what was checked."""

import copy

import pytest
import torch
from nets import Lambda, Spoilt, around, chain, culprit, randn, scaled
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_runner import compare

GROWING = """
class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 8)
    def forward(self, clip):
        return {body}
def build():
    return nn.Sequential(Sum(), nn.Linear(8, 3))
def inputs(step=1):
    return torch.randn(4, 2 + 2 * step, 6)
"""
LOOP, WHOLE = "sum(self.cell(clip[:, i]) for i in range(clip.shape[1]))", "self.cell(clip).sum(1)"


def test_one_trace_serves_all_steps(run):
    report = run(GROWING.format(body=LOOP), execution="trace", steps=2, backward=False)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "0", "forward", 2), report
    assert run(GROWING.format(body=WHOLE), execution="trace", steps=2, backward=False).passed


@pytest.mark.slow
def test_an_exported_program_refuses_a_later_steps_other_shapes(run):
    report = run(GROWING.format(body=WHOLE), execution="export", steps=2, backward=False)
    assert report.verdict == "error" and "exported for inputs of [(4, 4, 6)]" in report.row.summary, report


class Saving(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_our_input_gradients_do_not_mend_a_checkpoint_behind_a_frozen_stem(is_frozen):
    plain = around(nn.Sequential(nn.Linear(16, 16)))
    plain.first.requires_grad_(not is_frozen)
    saving = copy.deepcopy(plain)
    saving.middle = Saving(*saving.middle)
    report = compare(saving, randn(6, 8), reference_model=plain)
    assert culprit(report) == (
        ("mismatch", "middle.0", "backward") if is_frozen else ("round_off", None, None)
    )


@pytest.mark.parametrize("has_weights", [False, True])
def test_the_absolute_policy_judges_the_inputs_gradient(has_weights):
    def passes(size):
        first = Spoilt(scaled(size), "backward")
        return compare(
            chain(first=first, last=nn.Linear(8, 8)) if has_weights else first,
            randn(6, 8),
            tolerance="absolute",
        ).passed

    assert passes(1e-4) and not passes(1.0)


def test_the_absolute_policy_judges_buffers():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.rand(3))

        def forward(self, x):
            self.total += x.element_size()
            return x.tanh()

    assert culprit(compare(around(Counter()), randn(6, 8), tolerance="absolute")) == (
        "mismatch",
        "middle",
        "forward",
    )


class Block(nn.Module):
    def __init__(self, cut=None):
        super().__init__()
        self.cut, self.up, self.down = cut, nn.Linear(16, 16), chain(act=nn.GELU(), out=nn.Linear(16, 16))

    def forward(self, x):
        with torch.set_grad_enabled(self.cut != "no_grad"):
            hidden = self.up(x.detach() if self.cut == "before" else x)
        result = self.down(hidden.detach() if self.cut == "between" else hidden)
        return x + (result.detach() if self.cut == "after" else result)


@pytest.mark.parametrize("cut", ["before", "between", "after", "no_grad"])
@pytest.mark.parametrize("side", ["candidate", "reference"])
def test_a_gradient_that_a_block_cuts_is_the_blocks_fault(cut, side):
    ours, theirs = [around(Block(cut)), around(Block())][:: 1 if side == "candidate" else -1]
    report = compare(ours, randn(6, 8), reference_model=theirs, share_weights=True)
    assert culprit(report) == ("mismatch", "middle", "backward"), report


def test_a_block_that_returns_a_detached_output_is_at_fault_and_not_its_user():
    class Head(nn.Sequential):
        cuts = False

        def forward(self, x):
            y = super().forward(x)
            return (y.detach() if self.cuts else y), x.tanh()

    theirs = chain(first=nn.Linear(8, 8), head=Head(nn.Linear(8, 4)))
    ours = copy.deepcopy(theirs)
    ours.head.cuts = True
    assert culprit(
        compare(ours, randn(6, 8), reference_model=theirs, loss=lambda y: y[0].sum() + y[1].sum())
    ) == ("mismatch", "head", "backward")


class Stem(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.act = step, nn.Tanh()

    def forward(self, x):
        return self.act(x[:: self.step])


@pytest.mark.parametrize("pools", [False, True])
def test_another_shape_is_the_fault_of_the_code_that_made_it(pools):
    ours, theirs = (
        chain(stem=Stem(step), head=Lambda(lambda x: x.sum(0) if pools else x * 2)) for step in (1, 2)
    )
    assert culprit(compare(ours, randn(6, 8), reference_model=theirs)) == ("mismatch", "stem", "forward")


class Angles(nn.Module):
    def __init__(self, is_product, weight=1.0):
        super().__init__()
        self.register_buffer("rates", 0.05 ** torch.linspace(1, 3, 16)[None])
        self.is_product, self.weight, self.wave = is_product, weight, Lambda(lambda f, a, b: f(a, b).cos())

    def forward(self, x):
        places = (32768 + torch.arange(len(x)))[:, None].to(self.rates.dtype)
        return x + self.weight * self.wave(torch.matmul if self.is_product else torch.mul, places, self.rates)


@pytest.mark.parametrize(
    ("angles", "expected"),
    [
        (Angles(True), ("precision_loss", "middle.wave", "forward")),
        (Angles(False), ("round_off", None, None)),
        (Angles(True, weight=1e-5), ("round_off", None, None)),
    ],
    ids=["narrowed", "wide", "too_faint_to_matter"],
)
def test_a_layer_that_rounding_wipes_out_has_lost_its_precision(angles, expected):
    report = compare(around(angles), randn(48, 8), autocast="bfloat16", backward=False)
    assert culprit(report) == expected, report
    assert ("Every layer agrees" in report.runs.summary[0]) == (not angles.is_product)


class Wide(nn.Linear):
    def __init__(self, slip=0.0):
        super().__init__(16, 16)
        self.slip = slip

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            y = super().forward(x.to(self.weight.dtype))
            return y * (1 + self.slip * (y.dtype == torch.float32))


def test_a_region_with_autocast_off_gets_no_narrow_allowance():
    assert compare(around(Wide()), randn(6, 8), autocast="bfloat16").passed
    report = compare(around(Wide(slip=1e-3)), randn(6, 8), autocast="bfloat16")
    assert not report.passed and report.culprit_module == "middle", report


@pytest.mark.slow
def test_nor_does_it_when_compiled():
    keys = {"autocast": "bfloat16", "execution": "compile", "compile": {"backend": "aot_eager"}}
    assert compare(around(Wide()), randn(6, 8), backward=False, **keys).passed
    assert compare(around(Wide(slip=1e-3)), randn(6, 8), backward=False, **keys).culprit_module == "middle"


def test_the_summary_names_the_precision_of_a_models_own_autocast():
    class Narrow(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).to(x.dtype)

    assert "within bfloat16 round-off" in compare(around(Narrow(16, 16)), randn(6, 8)).runs.summary[0]


def test_the_summary_does_not_claim_layers_that_never_paired_up():
    theirs = around(nn.Tanh())

    def ours(x):
        return theirs.last._call_impl(theirs.first._call_impl(x).tanh())

    summary = compare(ours, randn(6, 8), reference_model=theirs).runs.summary[0]
    assert summary.startswith("No layer pairs up"), summary


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 4])
def test_an_exported_layer_whose_fault_needs_its_constants_is_named(rows):
    """ONNX's optimiser takes an accumulating write to every row for an assignment."""
    pytest.importorskip("onnxruntime")

    class Deposit(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.arange(rows))

        def forward(self, x):
            return x.index_put((self.slots,), x[:rows].tanh(), accumulate=True)

    report = compare(around(Deposit()).eval(), randn(5, 8), execution="onnxruntime", backward=False)
    assert culprit(report) == (
        ("mismatch", "middle", "forward") if rows == 5 else ("round_off", None, None)
    ), report


class Rotary(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(16) / 16))

    def forward(self, x):
        positions = torch.arange(self.first, self.first + len(x))[:, None]
        return x * (positions * self.frequencies.float()).cos().to(x.dtype)


@pytest.mark.parametrize(("first", "verdict"), [(0, "round_off"), (4000, "precision_loss")])
def test_a_buffer_that_the_dtype_rounds_may_not_wipe_a_layer_out(first, verdict):
    report = compare(around(Rotary(first)), randn(6, 8), dtype="bfloat16")
    assert culprit(report)[:2] == (verdict, "middle" if first else None), report
    assert compare(around(Rotary(first)), randn(6, 8)).passed


@pytest.mark.parametrize(("offset", "verdict"), [(3, "round_off"), (300, "precision_loss")])
def test_a_signal_may_not_drown_in_an_offset_on_its_way_to_the_next_layer(offset, verdict):
    model = around(chain(shift=Lambda(lambda x: x + offset), norm=nn.LayerNorm(16)))
    report = compare(model, randn(6, 8), dtype="bfloat16")
    assert culprit(report)[:2] == (verdict, "middle.norm" if offset > 3 else None), report


def test_a_flipped_decision_is_not_taken_for_a_wiped_out_layer():
    model = around(chain(shift=Lambda(lambda x: x + 100), odd=Lambda(lambda x: x.floor() % 2 + x * 0)))
    assert compare(model, randn(32, 8), dtype="bfloat16", backward=False).passed
