"""An excuse reaches only as far as its cause: NaNs, flipped integers and signed zeros."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Lambda, Spoilt, around, chain, culprit, randn, says
from torch import finfo, nn

from parity_runner import compare
from parity_runner.worker.base.statistics import measure
from parity_runner.worker.protocol.formats import FORMATS


def one_nan(values):
    return values.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(math.nan))


def swallows_nan(x):
    return x.tanh() if x.dtype == torch.float64 else x.tanh().nan_to_num(0)


class SpoilsItsInputsGradient:
    """With `self.spoil`, in the layer's own code, on the candidate."""

    def forward(self, x):
        x = x * 1
        if x.requires_grad and x.dtype != torch.float64:
            x.register_hook(self.spoil)
        return super().forward(x)


class Parametrized(SpoilsItsInputsGradient, nn.Linear):
    """A layer with a module inside, whose own code uses its input."""

    def __init__(self, spoil):
        torch.manual_seed(0)
        super().__init__(64, 64)
        self.spoil = spoil
        nn.utils.parametrizations.weight_norm(self)


@pytest.mark.parametrize(
    ("dtype", "spoil", "verdict"),
    [
        ("float32", lambda g: g + 6e-6 * g.roll(1, 1), "mismatch"),
        ("bfloat16", lambda g: g + 0.012 * g.roll(1, 1), "mismatch"),
        ("bfloat16", lambda g: torch.cat([g[:, :1] * 1.1, g[:, 1:]], 1), "mismatch"),
        ("bfloat16", lambda g: g, "round_off"),
    ],
)
def test_a_lasting_error_in_the_own_code_of_a_layer_with_children_is_not_noise(dtype, spoil, verdict):
    net = chain(first=nn.Linear(8, 64), layer=Parametrized(spoil))
    assert compare(net, randn(32, 8), dtype=dtype).verdict == verdict


@pytest.mark.parametrize(("size", "verdict"), [(6e-6, "mismatch"), (0, "round_off")])
def test_a_lasting_error_in_a_loss_with_children_is_not_noise(size, verdict):
    class Criterion(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, outputs):
            y = outputs[0] * 1
            if y.requires_grad and y.dtype != torch.float64:
                y.register_hook(lambda g: g + size * g.roll(1, 1))
            return self.act(y).sum() + outputs[1].sum()

    net = chain(first=nn.Linear(8, 64), both=Lambda(lambda y: (y, y.sin())))
    assert compare(net, randn(32, 8), loss=Criterion()).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.2, "mismatch")])
def test_a_layer_that_is_called_twice_takes_its_trials_too(factor, verdict):
    """The CPU sums these gradients in bfloat16, which only trials can tell from a fault."""

    class Norm(nn.LayerNorm):
        def forward(self, x):
            bias = self.bias * 1
            if bias.requires_grad and bias.dtype != torch.float64:
                bias.register_hook(lambda gradient: gradient * factor)
            return torch.layer_norm(x, (16,), self.weight, bias)

    report = compare(around(Norm(16)), randn(256, 8), dtype="bfloat16", micro_batches=2)
    assert report.verdict == verdict


class WideWindow(SpoilsItsInputsGradient, nn.Conv1d):
    """Without oneDNN, the CPU adds its input's gradient up in bfloat16. Its outer taps are small."""

    def __init__(self, spoil):
        torch.manual_seed(0)
        super().__init__(64, 64, 256, padding=128)
        self.weight.data /= 1 + (torch.arange(256) - 128).abs()
        self.requires_grad_(False)
        self.spoil = spoil


@pytest.mark.parametrize(
    ("spoil", "passes"),
    [
        (lambda g: g, True),
        (lambda g: g * 1.02, False),
        (lambda g: g + 0.014 * g.roll(1, 1), False),
        (lambda g: torch.cat([g[..., :1] * 0.85, g[..., 1:]], -1), False),
        (lambda g: torch.cat([g[:, :1] * 0.9, g[:, 1:]], 1), False),
    ],
    ids=["right", "scaled", "leaking", "border", "channel"],
)
@pytest.mark.parametrize("is_normed", [False, True])
@pytest.mark.slow
def test_a_wide_windows_sums_excuse_only_their_own_error(spoil, passes, is_normed):
    layer, x = WideWindow(spoil), randn(1, 64, 128).requires_grad_()
    if is_normed:  # its results on integers are then no integers
        nn.utils.parametrizations.weight_norm(layer, dim=2).requires_grad_(False)
    assert compare(chain(layer=layer), x, dtype="bfloat16", mkldnn=False).passed == passes


class Branches(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x):
        return self.left(x), self.right(x)


def test_a_one_sided_nan_excuses_the_calls_that_receive_it():
    net = chain(first=Spoilt(one_nan), second=nn.Tanh(), third=Lambda(swallows_nan))
    report = compare(net, randn(6, 8), backward=False, tolerance={"exempt": ["first"]})
    assert report.passed, report


def test_it_excuses_no_other():
    net = Branches(Spoilt(one_nan), Spoilt(one_nan))
    report = compare(net, randn(6, 8), tolerance={"exempt": ["left"]})
    assert culprit(report) == ("mismatch", "right", "forward")


def test_turning_a_shared_nan_into_a_number_is_a_mismatch():
    report = compare(
        chain(first=nn.Tanh(), second=Lambda(swallows_nan)), one_nan(randn(6, 8)), backward=False
    )
    assert culprit(report) == ("mismatch", "second", "forward")
    assert says(report, "Both sides have NaNs, starting in the inputs")


@pytest.mark.parametrize(("negative", "verdict"), [(2, "round_off"), (5, "inconclusive")])
def test_shared_nans_are_placed_and_may_not_fill_most_of_the_outputs(negative, verdict):
    x = torch.rand(8, 8) + 1
    x[:negative] *= -1
    report = compare(chain(first=nn.Tanh(), log=Lambda(torch.log), last=nn.Tanh()), x, backward=False)
    assert report.verdict == verdict and says(report, "starting in the forward pass of `log`"), report


def test_nor_most_of_the_gradients():
    report = compare(around(Lambda(lambda x: x + torch.where(x > 9, x.sqrt(), 0))), randn(64, 8))
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "shared_nan"), report
    assert "backward pass of `middle`" in report.runs.summary[0]


class Opaque(torch.autograd.Function):
    """Its decisions are taken in numpy, where no op handler sees them."""

    @staticmethod
    def forward(ctx, x, choose):
        scores = (x * 1.1 + 4).double().numpy()
        indices = torch.from_numpy(scores.argmax(1) if x.dtype == torch.float64 else choose(scores))
        ctx.mark_non_differentiable(indices)
        return x * 2, indices

    @staticmethod
    def backward(ctx, grad, _):
        return grad * 2, None


def one_wrong(scores):
    best = scores.argmax(1)
    best[0] = scores[0].argmin()
    return best


@pytest.mark.parametrize(
    ("choose", "dtype", "verdict"),
    [
        (lambda scores: scores.argmax(1), "bfloat16", "round_off"),
        (lambda scores: scores.argmin(1), "bfloat16", "mismatch"),
        (one_wrong, "float32", "mismatch"),
    ],
)
def test_integers_may_differ_only_where_round_off_can_flip_them(choose, dtype, verdict):
    report = compare(lambda x: Opaque.apply(x, choose), randn(512, 16), dtype=dtype, derivatives="none")
    assert report.verdict == verdict, report
    assert report.tensors.detail.str.contains("integer values differ").any()


def test_bitwise_tells_the_zeros_apart():
    x, keys = (
        -torch.rand(4, 4),
        {"reference_model": torch.relu, "backward": False, "reference": {"dtype": "float32"}},
    )
    report = compare(lambda x: x * (x > 0), x, tolerance="bitwise", **keys)
    assert (report.verdict, report.runs.cause[0]) == ("mismatch", "signed_zero")
    assert compare(lambda x: x * (x > 0), x, **keys).verdict == "round_off"
    assert compare(lambda x: x.clamp(min=0), x, tolerance="bitwise", **keys).verdict == "identical"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_mask_of_the_lowest_value(dtype):
    mask = Lambda(lambda x: x + torch.full_like(x, torch.finfo(x.dtype).min).triu(1))
    assert compare(chain(mask=mask, softmax=nn.Softmax(-1)), randn(8, 8), dtype=dtype).passed


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (2, "mismatch")])
def test_finfo_may_be_imported_by_name(factor, verdict):
    def softened(x):
        return x / (x.abs() + finfo(x.dtype).eps * (1 if x.dtype == torch.float64 else factor))

    assert compare(softened, randn(8, 8) / 100, dtype="bfloat16").verdict == verdict
    assert finfo is torch.finfo and finfo(torch.float64).bits == 64


EDGES = [edge * factor for form in FORMATS.values() for edge in form for factor in (1, 0.25, 0.999, 1.001)]
EXTREMES = st.sampled_from([0.0, 1.0, 5e-324, 1e140, 1e150, 1e160, math.inf, math.nan, *EDGES])
VALUES = st.builds(math.copysign, EXTREMES, st.sampled_from([1, -1]))


@pytest.mark.parametrize("dtype", FORMATS)
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(pairs=st.lists(st.tuples(VALUES, VALUES) | VALUES.map(lambda v: (v, v)), max_size=8))
def test_measure_answers_for_any_mix_of_extreme_values(dtype, pairs):
    got, wanted = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2).unbind(1)
    got = got.to(getattr(torch, dtype))
    found = measure(got, wanted, dtype, [(1e-3, 1e-5)])
    assert all(size >= 0 for size in (*found.errors.values(), found.max_abs, found.signal))
    assert found.non_finite + found.overflow >= int((got.isnan() != wanted.isnan()).sum())
    assert measure(got, got.double(), dtype).identical


@pytest.mark.parametrize(("largest", "counts"), [(1e40, (0, 3)), (1e38, (2, 1))])
def test_nans_beside_values_that_pass_the_range_are_overflows_too(largest, counts):
    got = torch.tensor([torch.inf, torch.nan, -torch.inf, 1.0])
    found = measure(got, torch.tensor([largest, 1e30, 1e30, 1.0], dtype=torch.float64), "float32")
    assert (found.non_finite, found.overflow) == counts


def test_a_gradient_that_is_truly_zero_is_not_blamed_for_a_faint_difference_in_formulas():
    class Shifted(nn.Module):
        """A softmax ignores the shift, so its gradient is only round-off."""

        def __init__(self, factor):
            super().__init__()
            torch.manual_seed(0)
            self.keys, self.values, self.factor = nn.Linear(8, 8), nn.Linear(8, 8), factor

        def forward(self, x):
            return (x @ self.keys(x).mT).softmax(-1) @ self.values(x) * self.factor

    keys = {"reference_model": Shifted(1), "micro_batches": 2, "dtype": "bfloat16"}
    assert compare(Shifted(1.0001), randn(4, 6, 8), **keys).verdict == "round_off"
