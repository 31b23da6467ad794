"""`watch` with its defaults, in whole loops of many kinds."""

import pytest
from loops import watched_reports
from whole_loops import LOOPS, PARTS, gan, spoiling

EVERY_LOOP = pytest.mark.parametrize("loop", LOOPS)


@EVERY_LOOP
def test_a_healthy_loop_passes_and_ends_with_the_same_bits(loop, tmp_path):
    reports = watched_reports(loop, LOOPS[loop], tmp_path)
    assert [report.verdict for report in reports] == ["round_off"] * (2 if loop is gan else 1)
    assert all(set(report.tensors.phase) == {"forward", "backward", "update"} for report in reports)


@pytest.mark.slow
@EVERY_LOOP
def test_its_later_steps_pass_too(loop, tmp_path):
    reports = watched_reports(loop, LOOPS[loop], tmp_path, at_steps=[2, 3], non_finite=True)
    assert [report.verdict for report in reports] == ["round_off"] * 2


@pytest.mark.slow
@EVERY_LOOP
@pytest.mark.parametrize("part", PARTS)
def test_a_fault_in_any_part_is_found_there(loop, part, tmp_path):
    with spoiling(part):
        report = watched_reports(loop, LOOPS[loop], tmp_path)[-1]
    assert report.verdict == "mismatch"
    is_there = {
        "model": report.culprit_module.endswith("middle.0"),
        "loss": report.culprit_module.startswith("whole_loops.py:"),
        "clipping": report.culprit_op in ("clip_grad_norm_", "get_total_norm"),
        "optimizer": report.culprit_op == "Adam.step",
    }
    assert is_there[part]
