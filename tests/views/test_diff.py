"""The `diff` command."""

import json
import math

import pytest
from sample_tables import sample_run, sample_sweep, tensor

from parity_runner.cli.stored import main
from parity_runner.tables.store import concat, write_tables


@pytest.fixture
def diff(tmp_path, capsys):
    def run(before, after, *options):
        write_tables(before, tmp_path / "before")
        write_tables(after, tmp_path / "after")
        status = main(["diff", str(tmp_path / "before"), str(tmp_path / "after"), *options])
        return status, "".join(capsys.readouterr())

    return run


def with_layer_error(error, **columns):
    return sample_run(tensors=[tensor(3, "backward", 0, error=error, **columns)])


def test_the_same_results_in_another_order_are_no_regression(diff):
    reordered = sample_sweep(models=("vgg16", "alexnet"), batch_sizes=(16, 4, 1))
    assert diff(sample_sweep(), reordered) == (0, "6 jobs compared: no regression\n")


def test_each_change_of_verdict_is_listed_under_its_kind(diff):
    before = {("alexnet", 4): "crash", ("alexnet", 16): "precision_loss", ("vgg16", 1): "mismatch"}
    after = {("alexnet", 1): "inconclusive", ("alexnet", 16): "crash", ("vgg16", 1): "mismatch"}
    status, printed = diff(sample_sweep(before), sample_sweep({**after, ("vgg16", 4): "nondeterministic"}))
    assert status == 1
    assert [line.split(":")[0].strip() for line in printed.splitlines() if line] == [
        *("Newly failing (1)", "model=alexnet batch_size=1"),
        *("Failing worse (1)", "model=alexnet batch_size=16"),
        *("Newly fixed (1)", "model=alexnet batch_size=4"),
        *("Still failing (1)", "model=vgg16 batch_size=1"),
        *("Passing, with another verdict (1)", "model=vgg16 batch_size=4"),
        "6 jobs compared",
    ]
    assert printed.endswith("2 regressions\n")


def test_fixes_and_known_failures_pass(diff):
    known = {("vgg16", 1): "mismatch"}
    assert diff(sample_sweep({**known, ("alexnet", 4): "crash"}), sample_sweep(known))[0] == 0


def test_a_layers_error_may_not_grow_tenfold(diff):
    status, printed = diff(with_layer_error(2e-7), with_layer_error(3e-6))
    assert status == 1
    assert "features.3 backward, error 2.0e-07 -> 3.0e-06" in printed
    assert diff(with_layer_error(2e-7), with_layer_error(3e-6), "--growth", "20")[0] == 0
    assert diff(with_layer_error(3e-6), with_layer_error(2e-7))[0] == 0


def test_errors_by_different_statistics_are_compared_through_their_allowances(diff):
    before = with_layer_error(2e-7, statistic="median", allowance=1e-6)
    assert diff(before, with_layer_error(3e-6, statistic="max", allowance=8e-6))[0] == 0
    assert diff(before, with_layer_error(3e-5, statistic="max", allowance=8e-6))[0] == 1


def test_luck_flips_and_exemptions_are_not_growth(diff):
    assert diff(with_layer_error(0.0), with_layer_error(2e-7))[0] == 0
    assert diff(with_layer_error(2e-7), with_layer_error(1e-2, cause="flipped_decision"))[0] == 0
    assert diff(with_layer_error(2e-7), with_layer_error(1e-2, exempt=True))[0] == 0
    assert diff(sample_run(), sample_run(max_abs_diff=1.0, flipped_decisions=3))[0] == 0


@pytest.mark.parametrize("column", ["output_max_abs_diff", "max_abs_diff"])
@pytest.mark.parametrize("value", [1.0, math.inf, math.nan])
def test_an_end_to_end_difference_may_not_grow_tenfold(diff, column, value):
    status, printed = diff(sample_run(), sample_run(**{column: value}))
    assert status == 1
    assert "Error grown" in printed


def test_jobs_on_one_side_only_are_listed(diff):
    status, printed = diff(sample_sweep(batch_sizes=(1, 4)), sample_sweep(batch_sizes=(4, 16)))
    assert status == 0
    assert "Only in the later sweep (2)\n  model=alexnet batch_size=16" in printed
    assert "Only in the earlier sweep (2)\n  model=alexnet batch_size=1:" in printed


def test_a_sweep_is_paired_with_itself_on_another_device_and_release(diff):
    def sweep(device, torch, failing):
        environment = json.dumps({"torch": torch})
        return concat(
            [
                sample_run(
                    "crash" if mode == failing else "round_off",
                    settings={"device": device, "mode": mode},
                    candidate_environment=environment,
                )
                for mode in ("train", "eval")
            ]
        )

    status, printed = diff(sweep("cpu", "2.9", None), sweep("mps", "2.10", "eval"))
    assert status == 1
    for expected in ("mode=eval: round_off -> crash", "device: cpu -> mps", "torch: 2.9 -> 2.10"):
        assert expected in printed


def test_a_job_that_could_not_start_is_paired_by_its_overrides(diff):
    settings = {"model": "vgg16", "batch_size": 4, "seed": 0}
    broken = sample_run("error", settings=settings, config=None, model=None, batch_size=None)
    status, printed = diff(sample_sweep(), concat([sample_sweep(models=["alexnet"]), broken]))
    assert status == 1
    assert "model=vgg16 batch_size=4: round_off -> error" in printed


def test_comparing_nothing_is_no_pass(diff):
    status, printed = diff(sample_sweep(models=["alexnet"]), sample_sweep(models=["vgg16"]))
    assert status == 2
    assert "no job in common" in printed


@pytest.mark.parametrize("growth", ["0.5", "nan", "much"])
def test_a_senseless_growth_is_refused(diff, growth):
    status, printed = diff(sample_run(), sample_run(), "--growth", growth)
    assert status == 2
    assert "not a number of 1 or more" in printed
