"""Layouts are found from values alone. Each test cuts a tensor up in a known way."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parity_runner.worker.protocol import ranks
from parity_runner.worker.ranks.boxes import from_json, subscript_of
from parity_runner.worker.ranks.holdings import holdings_of, part_in
from parity_runner.worker.ranks.layout import PieceId
from parity_runner.worker.ranks.search import LayoutSearch
from parity_runner.worker.ranks.symptoms import symptom_of

EXACT = 1e-10


def on_ranks(*pieces):
    return {PieceId(rank, 0): piece for rank, piece in enumerate(pieces)}


def fit_of(truth, *pieces, tolerance=EXACT, **options):
    return LayoutSearch(tolerance).best_fit(truth, on_ranks(*pieces), **options)


def summands(truth, count=2):
    others = [torch.randn_like(truth) for _ in range(count - 1)]
    return [truth - sum(others), *others]


@pytest.fixture
def truth():
    return torch.randn(4, 12, 16, dtype=torch.float64)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(4, 9), min_size=2, max_size=3), st.integers(2, 4), st.integers(0, 1), st.booleans()
)
def test_any_even_or_uneven_split_is_put_together(shape, count, dim, is_strided):
    truth = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    rows = truth.transpose(0, dim)
    pieces = [rows[rank::count] for rank in range(count)] if is_strided else rows.tensor_split(count)
    assert torch.equal(fit_of(truth, *(each.transpose(0, dim) for each in pieces)).whole, truth)


def test_two_dimensions_and_a_sum_at_once(truth):
    quarters = [part for half in truth.chunk(2) for part in half.chunk(2, 2)]
    assert fit_of(truth, *quarters).layout.in_words(1) == "[0:2, :, 8:16]"
    fit = fit_of(truth, *(term for half in truth.chunk(2) for term in summands(half)))
    assert fit.distance < EXACT and fit.layout.in_words(3) == "summand of [2:4, :, :]"


def test_a_zigzag_is_found_in_bfloat16(truth):
    ends, middle = [0, 1, 2, 9, 10, 11], slice(3, 9)
    fit = fit_of(truth, truth[:, ends].bfloat16(), truth[:, middle].bfloat16(), tolerance=0.1)
    assert fit.distance < 0.004 and fit.layout.in_words(0) == "[:, 0:3 and 9:12, :]"


def test_only_a_gradient_may_be_a_multiple(truth):
    doubled = [half * 2 for half in truth.chunk(2)]
    assert fit_of(truth, *doubled, may_scale=True).layout.factor == 2
    assert fit_of(truth, *doubled).distance > 0.5


def test_a_fitted_factor_does_not_take_up_a_small_bias(truth):
    fit = fit_of(truth, truth * 2.004, truth * 2.004, tolerance=0.1, may_scale=True)
    assert fit.layout.factor == 2 and fit.distance == pytest.approx(0.002)


def test_the_worst_copy_counts_and_names_its_rank(truth):
    fit = fit_of(truth, truth, truth * 1.001, truth)
    assert fit.distance == pytest.approx(0.001) and max(fit.by_rank, key=fit.by_rank.get) == 1


def test_a_trial_call_on_other_values_is_left_out(truth):
    pieces = {
        PieceId(0, 0): torch.randn(2, 12, 16).double(),
        PieceId(0, 1): truth[:2],
        PieceId(0, 2): truth[2:],
    }
    assert LayoutSearch(EXACT).best_fit(truth, pieces).distance == 0


@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [
        (lambda truth: [term + 0.3 for term in summands(truth)], ranks.BIAS_ON_EACH),
        (lambda truth: [truth, truth / 0], ranks.NON_FINITE),
        (lambda truth: [truth / 2, truth / 2], ranks.SCALED),
        (lambda truth: [truth, truth + torch.randn_like(truth)], ranks.COPIES_DIFFER),
        (lambda truth: [truth.roll(8, 2)] * 2, ranks.REORDERED),
        (lambda truth: [truth[:2]] * 2, ranks.UNCOVERED),
        (lambda truth: [truth * 0] * 2, ranks.ZERO),
        (lambda truth: [truth.tanh()] * 2, None),
    ],
)
def test_the_values_show_the_mistake(truth, spoil, symptom):
    pieces = on_ranks(*spoil(truth))
    fit = LayoutSearch(EXACT).best_fit(truth, pieces)
    assert fit.distance > 0.1 and symptom_of(fit, pieces, truth, EXACT, is_weight=False).name == symptom


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "cut",
    [
        lambda w: w["a"][:, 8:],
        lambda w: w["b"].t()[4:],
        lambda w: torch.cat([w["a"][12:], w["b"][8:]]),
        lambda w: torch.cat([w["a"][12:], torch.zeros_like(w["a"][:4])]),
        lambda w: torch.cat([w["a"].flatten()[100:], w["bias"], w["b"].flatten()[:5]]),
        lambda w: w["bias"].view(3, -1)[:, 16:].flatten(),
    ],
    ids=["columns", "transposed", "fused", "padded", "flat", "heads of a fused bias"],
)
def test_each_element_of_a_weight_is_traced_to_its_place(cut, dtype):
    shapes = {"a": (24, 16), "b": (16, 16), "bias": (96,)}
    weights = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    gradients = {name: torch.randn(shape) for name, shape in shapes.items()}
    found = holdings_of("local", cut(weights), weights, rank=0)
    for each in found:
        true = gradients[each.weight].view(each.shape)[subscript_of(from_json(each.box))]
        assert torch.equal(part_in(cut(gradients), each), true)
    assert sum(part_in(cut(weights), each).numel() for each in found) == cut(weights).count_nonzero()


def test_a_bias_with_equal_values_lies_as_its_weights_rows_do():
    weights = {"weight": torch.randn(12, 8), "bias": torch.tensor([1.0, 2.0, 3.0] * 4)}
    rows = [3, 4, 5, 7, 9]
    earlier = holdings_of("weight", weights["weight"][rows], weights, rank=1)
    (found,) = holdings_of("bias", weights["bias"][rows], weights, 1, earlier)
    assert found.box == [rows]


def test_other_values_are_no_part_of_any_weight():
    weight = torch.randn(8, 16)
    assert holdings_of("weight", weight[:4] * 1.01, {"weight": weight}, rank=0) == []
