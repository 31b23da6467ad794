"""Arrays find their partners through each kind of view, and find none where there is none."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity_runner.worker.pairing.forms import Arrays, as_ours
from parity_runner.worker.pairing.matching import match
from parity_runner.worker.pairing.outputs import match_outputs

AGREEMENT = 2e-6


def arrays(values):
    return Arrays([each.shape for each in values], values.__getitem__)


def noise(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape)


def decoys(shape, count=5):
    return [noise(*shape, seed=100 + number) for number in range(count)]


VIEWS = {
    "same": lambda x: [x],
    "reshaped": lambda x: [x.reshape(-1, 32)],
    "transposed heads": lambda x: [x.reshape(2, 12, 4, 8).transpose(0, 2, 1, 3)],
    "transposed merged_heads": lambda x: [x.reshape(2, 12, 4, 8).transpose(0, 2, 1, 3).reshape(8, 12, 8)],
    "transposed time_first": lambda x: [x.transpose(1, 0, 2)],
    "transposed reversed": lambda x: [x.T],
    "padded features": lambda x: [np.pad(x, [(0, 0), (0, 0), (0, 8)])],
    "padded tokens": lambda x: [np.pad(x, [(0, 0), (0, 4), (0, 0)])],
    "slice": lambda x: [np.concatenate([noise(2, 12, 16, seed=1), x, noise(2, 12, 16, seed=2)], -1)],
    "part samples": lambda x: [x[:1], x[1]],
    "part halves": lambda x: np.split(x, 2, -1),
    "part tokens": lambda x: np.split(x, 12, 1),
    "permuted": lambda x: [x[..., np.random.RandomState(0).permutation(32)]],
    "permuted interleaved": lambda x: [np.stack([noise(2, 12, 32, seed=1), x], -1).reshape(2, 12, 64)],
}


@pytest.mark.parametrize("error", [0, 4e-3, 0.1])
@pytest.mark.parametrize("name", VIEWS)
def test_each_view_is_found_and_gives_the_values_back(name, error):
    ours = noise(2, 12, 32)
    meant = ours + error * noise(2, 12, 32, seed=9)
    theirs = [*decoys(ours.shape), *map(np.ascontiguousarray, VIEWS[name](meant))]
    links = match(arrays([ours]), arrays(theirs), AGREEMENT)[0]
    assert name.split()[0] in {link.view for link in links}
    np.testing.assert_array_equal(as_ours(links, theirs.__getitem__, np.zeros(ours.shape)), meant)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(3, 6), min_size=3, max_size=4).flatmap(
        lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))
    )
)
def test_any_order_of_the_axes_is_found(drawn):
    shape, order = drawn
    ours = noise(8, *shape[1:])
    theirs = [np.ascontiguousarray(ours.transpose(order))]
    links = match(arrays([ours]), arrays(theirs), AGREEMENT)[0]
    np.testing.assert_array_equal(as_ours(links, theirs.__getitem__, np.zeros(ours.shape)), ours)


@pytest.mark.parametrize("shape", [(2, 12, 32), (8, 2000), (64,)])
@pytest.mark.parametrize("offset", [0, 100])
def test_unrelated_arrays_pair_with_nothing(shape, offset):
    ours, theirs = [noise(*shape) + offset], [each + offset for each in decoys(shape, 30)]
    assert not match(arrays(ours), arrays(theirs), AGREEMENT)


def test_an_array_goes_to_the_nearest_of_two_that_are_alike():
    near = noise(24, 32)
    ours = [near + 0.01 * noise(24, 32, seed=1), near]
    pairs = match(arrays(ours), arrays([near, near.reshape(2, 12, 32)]), AGREEMENT)
    assert list(pairs) == [1]


def test_many_arrays_find_their_own():
    ours = [noise(8, 16, seed=seed) for seed in range(300)]
    theirs = [np.ascontiguousarray(each.T if number % 3 else each) for number, each in enumerate(ours)][::-1]
    pairs = match(arrays(ours), arrays(theirs), AGREEMENT)
    assert [links[0].theirs.number for links in pairs.values()] == list(range(300))[::-1]


@pytest.mark.parametrize(
    ("change", "pairs_up"),
    [
        (lambda x: x.reshape(-1), True),
        (lambda x: x.transpose(1, 0, 2), True),
        (lambda x: np.pad(x, [(0, 0), (0, 0), (0, 3)]), True),
        (lambda x: x.transpose(0, 2, 1), False),  # it has the same shape, so this is no layout
        (lambda x: x[::-1], False),
        (lambda x: x[..., ::-1].reshape(-1, 12), False),
        (lambda x: x[:, -1], False),
    ],
)
def test_an_output_may_have_another_layout_but_no_other_order(change, pairs_up):
    ours = noise(2, 12, 12)
    assert (
        bool(match_outputs(arrays([ours]), arrays([np.ascontiguousarray(change(ours))]), {0: [0]}))
        == pairs_up
    )
