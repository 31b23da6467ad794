"""The words and the map for a wrong tensor's error."""

import json

import numpy as np
import pytest
import torch
from nets import Spoilt, around, chain, randn, scaled
from torch import nn

from parity_runner import compare
from parity_runner.worker.diagnosis.pattern import describe_pattern
from parity_runner.worker.diagnosis.places import axis_nouns

ROUND_OFF = 2.4e-7
at = np.s_


def sides(shape):
    """True values, and a right result whose errors are as a sum's: no smaller where it is small by chance."""
    generator = np.random.default_rng(0)
    expected = generator.standard_normal(shape)
    return expected + 1e-7 * generator.standard_normal(shape), expected


def marked(found):
    return np.array([[cell != 0 for cell in row] for row in found.error_map.cells])


@pytest.mark.parametrize("quiet", [1, 1e-7])
@pytest.mark.parametrize(
    ("shape", "part", "place", "cells"),
    [
        ((64, 8), at[:, 7], "column 7", at[:, 7]),
        ((5000, 24), at[4321], "row 4321", at[4321 // 128]),
        ((256, 256), at[64:128, 32:64], "rows 64 to 127, columns 32 to 63", at[16:32, 8:16]),
        ((60, 60), at[13:22, 3:12], "rows 13 to 21, columns 3 to 11", at[13:22, 3:12]),
        ((2, 129, 48), at[:, 128], "index 128 of dimension 1", at[32]),
        ((3, 40, 20), at[1, 7], "index 1 of dimension 0, index 7 of dimension 1", at[1, 7]),
        ((32, 64), at[:, 3::4], "columns 3 to 63 in steps of 4", at[:, 3::4]),
        ((32, 64), at[[2, 9]], "rows 2 and 9", at[[2, 9]]),
        ((512,), at[64:128], "elements 64 to 127", at[0, 8:16]),
    ],
)
def test_a_wrong_part_is_named_and_drawn_however_quiet(shape, part, place, cells, quiet):
    actual, expected = sides(shape)
    expected[part] *= quiet
    actual[part] = expected[part] * 1.01
    found = describe_pattern(actual, expected, ROUND_OFF)
    assert found.words == f"a constant factor of 1.01 in {place}"
    wanted = np.zeros_like(marked(found))
    wanted[cells] = True
    assert not marked(found)[~wanted].any() and max(wanted.shape) <= 64
    assert marked(found)[wanted].mean() > 0.8  # a factor hardly moves a value that is small by chance


def test_one_quiet_element_of_a_vector():
    actual, expected = sides((300,))
    actual[17], expected[17] = 2e-7, 1e-7
    assert describe_pattern(actual, expected, ROUND_OFF).words == "wrong values in one element, [17]"


def test_a_fault_all_over_has_no_place_even_if_one_part_is_loud():
    actual, expected = sides((64, 64))
    actual += 1e5 * (actual - expected)
    actual[:, 5] *= 1e7
    expected[:, 5] *= 1e7
    found = describe_pattern(actual, expected, ROUND_OFF, is_plain=True)
    assert found.words.endswith("of the elements (4,096)") and marked(found).all()


def test_right_values_that_cancel_do_not_take_the_place_of_a_plain_fault():
    actual, expected = sides((64, 64))
    actual[:, 3] -= expected[:, 3] * (1 - 1e-8)
    expected[:, 3] *= 1e-8
    actual[9] = expected[9] * 1.0001
    found = describe_pattern(actual, expected, 1e-5, is_plain=True)
    assert found.words == "a constant factor of 1.0001 in row 9"


def test_values_that_underflow_or_should_be_zero_are_not_wrong():
    actual, expected = sides((64, 64))
    actual[1], expected[1] = 0, 1e-9
    actual[2], expected[2] = 1e-7, 0
    actual[9] = 0
    assert describe_pattern(actual, expected, ROUND_OFF, least_size=2**-14).words == "zeros in row 9"


@pytest.mark.parametrize(
    ("actual", "expected", "words", "cells"),
    [
        (3.0, 2.0, "wrong values in 100.00% of the elements (1)", [[0.25]]),
        (np.nan, 2.0, "NaN or infinity in 100.00% of the elements (1)", [[None]]),
        ([1, np.inf, np.nan], [1, 1, np.nan], "NaN or infinity in one element, [1]", [[0, None, 0]]),
        ([1, 1], [1, np.nan], "finite values for NaN or infinity in one element, [1]", [[0, None]]),
        ([[5000, 5001]], [[5000, 5000]], "wrong values in one element, [0, 1]", [[0, 1e-4]]),
        ([0, 3], [0, 0], "wrong values in one element, [1]", [[0, 0.5]]),
    ],
)
def test_small_and_odd_tensors(actual, expected, words, cells):
    found = describe_pattern(np.array(actual), np.array(expected), 0.0)
    assert (found.words, found.error_map.cells) == (words, cells)


@pytest.mark.parametrize("shape", [(0,), (5, 0, 8), (), (8, 8)])
def test_empty_or_equal_tensors_have_no_pattern(shape):
    assert describe_pattern(np.ones(shape), np.ones(shape), 0.0) is None


def test_only_what_a_layer_takes_for_channels_is_called_so():
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.Linear(12, 12))
    assert axis_nouns((2, 12, 5, 5), model)[1] == "channel"
    assert axis_nouns((2, 12, 12), model)[1] is None and axis_nouns((2, 4, 5, 5), model)[1] is None


def test_the_map_of_a_token_reaches_the_table_and_the_page(tmp_path):
    def spoil(values):
        return values * torch.where(torch.arange(70) == 69, 1.5, 1.0)[:, None]

    report = compare(around(Spoilt(spoil, "backward")), randn(2, 70, 8), output_dir=tmp_path)
    assert report.culprits.pattern[0] == "a constant factor of 1.5 in index 69 of dimension 1"
    stored = json.loads(report.culprits.error_map[0])
    assert (stored["tensor"], stored["shape"]) == ("the gradient of `x`", [2, 70, 16])
    assert [any(row) for row in stored["cells"]] == [False] * 34 + [True]
    assert "dimension 1: 0 to 69, 2 to a cell" in (tmp_path / "report.html").read_text()


def test_a_single_number_is_drawn_too(tmp_path):
    compare(chain(total=Spoilt(scaled(0.1), function=torch.sum)), randn(4).abs(), output_dir=tmp_path)
    assert 'd="M0 0h1v1h-1z"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("wrong", "has_factor"), [([3.0, 4.0], False), ([3.0, 4.5], True)])
def test_two_values_show_a_factor_only_if_it_fits_closely(wrong, has_factor):
    found = describe_pattern(np.array([*wrong, 5, 7, 9]), np.array([2.0, 3, 5, 7, 9]), 0.0, is_plain=True)
    assert ("factor" in found.words) == has_factor
