"""The judge on stored and made-up evidence. Every explanation and threshold must decide something."""

import itertools

import pytest
from made_up_evidence import LIMITS
from stored_evidence import decisions_in, names

from parity_runner.judge import acquit, classify
from parity_runner.worker.protocol import thresholds

# The others take tensors to try, and so have their tests beside those of the code that applies them.
THRESHOLDS = list(
    itertools.takewhile(lambda name: name != "CLOSE_WEIGHTS", filter(str.isupper, vars(thresholds)))
)
ROWS = [(acquit, "ACQUITTALS", row) for row in acquit.ACQUITTALS] + [
    (classify, "KINDS", row) for row in classify.KINDS
]


def any_decision_changes():
    """In its verdict or cause, or in which experiments it takes to reach them."""
    stored = (decision for name in names() for decision in decisions_in(name))
    return not all(limit.holds() for limit in LIMITS) or any(
        each.taken_again()[:2] != each.expected[:2] for each in stored
    )


@pytest.mark.parametrize("limit", LIMITS, ids=lambda each: each.name)
def test_each_side_of_a_limit(limit):
    assert {value: limit.answer_for(value) for value in limit.expected} == limit.expected


@pytest.mark.parametrize("name", names())
def test_stored_decisions_come_out_the_same(name):
    changed = [
        f"{each.source}, {each.seen.key}: {each.expected} is now {answer}"
        for each in decisions_in(name)
        if (answer := each.taken_again()) != each.expected
    ]
    assert not changed


@pytest.mark.parametrize(("module", "table", "left_out"), ROWS, ids=[row.name for *_, row in ROWS])
def test_each_explanation_decides_something(monkeypatch, module, table, left_out):
    monkeypatch.setattr(module, table, [each for each in getattr(module, table) if each is not left_out])
    assert any_decision_changes()


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_each_threshold_has_a_decision_on_both_sides(monkeypatch, name, factor):
    monkeypatch.setattr(thresholds, name, getattr(thresholds, name) * factor)
    assert any_decision_changes()
