import pytest
import torch
from nets import Spoilt, around, chain, culprit, randn, says, scaled
from torch import nn

from parity_runner import compare

FAULT = ("mismatch", "middle", "forward")


def judged(size, **keys):
    torch.manual_seed(0)
    return compare(around(Spoilt(scaled(size))), randn(6, 8), **keys)


def test_bitwise_sees_one_bit():
    keys = {"tolerance": "bitwise", "reference": {"dtype": "float32"}}
    assert compare(around(nn.Tanh()), randn(6, 8), **keys).verdict == "identical"
    net, other = around(nn.Tanh()), around(Spoilt(lambda y: y.nextafter(y + 1)))
    assert culprit(compare(net, randn(6, 8), reference_model=other, share_weights=True, **keys)) == FAULT


def test_assert_close_uses_torchs_tolerances_or_those_given():
    assert judged(1e-6, tolerance="assert_close").verdict == "round_off"
    assert culprit(judged(1e-3, tolerance="assert_close")) == FAULT
    assert judged(1e-3, tolerance={"policy": "assert_close", "rtol": 1e-2}).verdict == "round_off"


def test_absolute_goes_by_the_end_to_end_difference():
    passing, failing = judged(1e-3, tolerance="absolute"), judged(0.5, tolerance="absolute")
    assert passing.verdict == "round_off" and passing.runs.max_abs_diff[0] < 1e-2
    assert culprit(failing) == FAULT and failing.runs.max_abs_diff[0] > 1e-2


@pytest.mark.parametrize(("pattern", "verdict"), [("mid*", "round_off"), ("first", "mismatch")])
def test_overrides_and_exemptions_go_by_pattern(pattern, verdict):
    assert judged(1e-4, tolerance={"overrides": [{"module": pattern, "scale": 1000}]}).verdict == verdict
    exempt = judged(1e-4, tolerance={"exempt": [pattern]})
    assert exempt.verdict == verdict
    assert "mismatch" in set(exempt.tensors.verdict)


def test_fail_on_chooses_the_verdicts_that_fail():
    assert judged(1e-2, tolerance={"fail_on": ["crash"]}).passed
    assert judged(0, tolerance={"fail_on": ["round_off"]}).runs.exit_status[0] == 1


def test_a_float64_arbiter_says_that_the_reference_is_off():
    report = compare(
        around(nn.Tanh()),
        randn(6, 8),
        reference_model=around(Spoilt(scaled(0.01))),
        reference={"dtype": "float32"},
    )
    assert (*culprit(report), report.runs.departs[0]) == (*FAULT, "reference")


def test_two_implementations_are_matched_by_a_map_of_names():
    ours = around(nn.SiLU())
    same = chain(a=nn.Linear(8, 16), b=nn.SiLU(), c=nn.Linear(16, 4))
    other = chain(a=nn.Linear(8, 16), b=nn.GELU(), c=nn.Linear(16, 4))
    names = {"model": {"rename": {"first": "a", "middle": "b", "last": "c"}}}
    assert (
        compare(ours, randn(6, 8), reference_model=same, reference=names, share_weights=True).verdict
        == "round_off"
    )
    changed = compare(ours, randn(6, 8), reference_model=other, reference=names, share_weights=True)
    assert (*culprit(changed), changed.runs.departs[0]) == (*FAULT, "neither")


def test_a_parameter_on_one_side_only_is_reported():
    ours = around(nn.Tanh())
    ours.spare = nn.Parameter(torch.ones(2))
    report = compare(ours, randn(6, 8), reference_model=around(nn.Tanh()), share_weights=True)
    assert report.verdict == "round_off" and says(report, "Only one side has `spare`")
    assert "Only the candidate has the parameter `spare`." in set(report.tensors.detail)
