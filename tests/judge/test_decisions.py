"""The judge on stored and made-up evidence. Every explanation and threshold must decide something."""

import pytest
from made_up_evidence import LIMITS
from stored_evidence import decisions_in, names

from parity_runner.judge import explanations, thresholds

THRESHOLDS = [name for name in vars(thresholds) if name.isupper()]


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


@pytest.mark.parametrize("left_out", explanations.EXPLANATIONS, ids=lambda each: each.name)
def test_each_explanation_decides_something(monkeypatch, left_out):
    others = [each for each in explanations.EXPLANATIONS if each is not left_out]
    monkeypatch.setattr(explanations, "EXPLANATIONS", others)
    assert any_decision_changes()


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_each_threshold_has_a_decision_on_both_sides(monkeypatch, name, factor):
    monkeypatch.setattr(thresholds, name, getattr(thresholds, name) * factor)
    assert any_decision_changes()
