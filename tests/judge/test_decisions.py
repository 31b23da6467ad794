"""The judge on stored evidence: its answers against the labels, and what each of its parts decides."""

import copy
import dataclasses
from collections import defaultdict

import known_gaps
import pytest
import stored_evidence
from judge_mutations import THRESHOLDS, answers, decides_something, pins
from stored_evidence import Label, add_decisions, decisions_in

from parity_runner.judge import acquit, classify
from parity_runner.verdicts import FAULTS

ROWS = [(acquit, "ACQUITTALS", row) for row in acquit.ACQUITTALS] + [
    (classify, "KINDS", row) for row in classify.KINDS
]


def test_stored_decisions_come_out_the_same():
    changed = [
        f"{each.source}, {each.subject}: {each.expected} is now {answer}"
        for each, answer in answers()
        if answer != each.expected
    ]
    assert not changed


def runs_with(labels, worst_faults):
    """The sources of the runs with such a label and such a worst fault. None stands for no fault."""
    verdicts = defaultdict(set)
    for each, answer in answers():
        if each.label in labels:
            verdicts[each.source].add(answer[0])
    return {
        source
        for source, found in verdicts.items()
        if next((fault for fault in FAULTS if fault in found), None) in worst_faults
    }


def listed(by_reason):
    return {source for sources in by_reason.values() for source in sources}


def test_no_decision_of_a_healthy_run_is_a_mismatch():
    assert runs_with({Label.HEALTHY}, {"mismatch"}) == listed(known_gaps.HEALTHY_WITH_A_MISMATCH)


def test_no_healthy_run_loses_precision():
    assert runs_with({Label.HEALTHY}, {"precision_loss"}) == listed(known_gaps.HEALTHY_WITH_LOST_PRECISION)


def test_each_planted_fault_is_convicted():
    assert runs_with(set(Label) - {Label.HEALTHY}, {None}) == listed(known_gaps.MISSED)


def test_lost_digits_are_no_mismatch():
    assert runs_with({Label.LOST_DIGITS}, {"mismatch"}) == listed(known_gaps.LOST_DIGITS_WITH_A_MISMATCH)


def test_a_wrong_value_is_more_than_lost_precision():
    taken_for_less = runs_with({Label.WRONG_VALUE}, {"precision_loss"})
    assert taken_for_less == listed(known_gaps.WRONG_VALUE_TAKEN_FOR_LOST_DIGITS)


def test_a_run_has_one_label():
    labels = defaultdict(set)
    for each, _ in answers():
        labels[each.source].add(each.label)
    assert not [source for source, found in labels.items() if len(found) > 1]


@pytest.mark.parametrize(("module", "table", "row"), ROWS, ids=[row.name for *_, row in ROWS])
def test_each_explanation_decides_something(module, table, row):
    assert decides_something(module, table, row)


@pytest.mark.parametrize("name", sorted({*THRESHOLDS, *known_gaps.UNPINNED}))
def test_each_side_of_a_threshold_is_pinned_or_listed(name):
    unpinned = tuple(factor for factor in (0.5, 2) if not pins(name, factor))
    assert unpinned == known_gaps.UNPINNED.get(name, ())


def narrow_sums():
    """The CPU's depthwise convolution adds up its input's gradient in bfloat16."""
    return copy.deepcopy(next(e for e in decisions_in("corpus") if e.source.endswith("at step 3")))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "round_off"),
        *((each, "mismatch") for each in ({"persistence": 0.42}, {"error": 1e-4}, {"grid": 0.1})),
    ],
)
def test_a_part_is_off_by_its_sums_unless_rescaling_shows_a_fault_a_clamp_or_a_cast(change, verdict):
    decision = narrow_sums()
    last = decision.seen.experiments["parts_rescaled"][-1]
    for part in last["parts"]:
        part.update(change)
    decision.seen.experiments["parts_rescaled"] = [last] * 3
    assert decision.taken_again()[0] == verdict


@pytest.mark.parametrize(("change", "verdict"), [({}, "round_off"), ({"error": 0.03}, "mismatch")])
def test_without_rescaling_a_part_is_off_by_its_sums_unless_it_is_far_worse_than_the_whole(change, verdict):
    decision = narrow_sums()
    decision.seen.experiments["parts_rescaled"] = [None]
    decision.seen.experiments["parts"][0]["beyond"][0].update(change)
    assert decision.taken_again()[0] == verdict


@pytest.fixture
def suspect(tmp_path, monkeypatch):
    """A decision that took an experiment. What the test stores goes to an empty folder."""
    decision = next(each for each in decisions_in("cases") if each.seen.experiments)
    monkeypatch.setattr(stored_evidence, "FOLDER", tmp_path)
    yield decision
    decisions_in.cache_clear()


def test_added_decisions_come_back_with_their_labels_and_answers(suspect):
    for source, label in (("first", "healthy"), ("second", Label.PLANTED), ("first", "healthy")):
        add_decisions("new", [(source, label, suspect.seen, suspect.rule, suspect.pairs)])
    assert decisions_in("new") == [
        suspect._replace(source="first", label=Label.HEALTHY),
        suspect._replace(source="second", label=Label.PLANTED),
    ]


def test_evidence_with_an_unknown_label_or_without_its_experiments_is_refused(suspect):
    with pytest.raises(ValueError, match="Label"):
        add_decisions("new", [("run", "fine", suspect.seen, suspect.rule, suspect.pairs)])
    untried = dataclasses.replace(suspect.seen, experiments={})
    with pytest.raises(ValueError, match="lacks a result"):
        add_decisions("new", [("run", "healthy", untried, suspect.rule, suspect.pairs)])
    assert stored_evidence.names() == []
