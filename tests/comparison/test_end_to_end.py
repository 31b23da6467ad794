"""The reference's free run may start while the candidate records, or be left out. No verdict changes."""

import pytest
import torch
from nets import Spoilt, around, randn, scaled
from torch import nn

from parity_runner import compare
from parity_runner.comparison import free_run
from parity_runner.launch.workers import ProcessWorker
from parity_runner.worker.protocol.messages import CompareEndToEnd, ReplayStep, RunAhead

NET = """
import os, time
from torch.utils.checkpoint import checkpoint

BEGUN = os.environ.get("BEGUN", os.devnull)

def wait_for_the_reference():
    while not os.path.exists(BEGUN):
        time.sleep(0.05)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Dropout())
        self.last = nn.Linear(512, 4)

    def forward(self, x):
        y = self.last({block})
        if y.dtype == torch.float64:
            open(BEGUN, "w").close()
        else:
            y.register_hook(lambda grad: wait_for_the_reference() or {then})
        return y

build = Net

def inputs():
    return (torch.randn(64, 8),)
"""


@pytest.fixture
def overlapped(run, monkeypatch, tmp_path):
    """Runs a job with the sides overlapping, and notes the order of the requests."""

    def run_overlapped(text):
        commands, send = [], ProcessWorker.send
        monkeypatch.setenv("BEGUN", str(tmp_path / "begun"))
        monkeypatch.setattr(free_run, "_OVERLAPS", range(10**9))
        monkeypatch.setattr(ProcessWorker, "send", lambda w, r: commands.append(type(r)) or send(w, r))
        report = run(text, dtype="bfloat16")
        return report, [command for command in commands if command in (RunAhead, CompareEndToEnd, ReplayStep)]

    return run_overlapped


@pytest.mark.parametrize(
    ("block", "order"),
    [
        ("self.block(x)", [RunAhead, CompareEndToEnd, ReplayStep]),
        ("checkpoint(self.block, x, use_reentrant=True)", [RunAhead, ReplayStep, CompareEndToEnd]),
    ],
    ids=["its results stand", "draws in the backward pass void them"],
)
def test_overlapping_changes_no_figure(run, overlapped, block, order):
    text = NET.format(block=block, then="None")
    alone = run(text, dtype="bfloat16")
    together, commands = overlapped(text)
    assert commands == order
    for column in ("verdict", "max_abs_diff", "gradient_relative_diff", "flipped_decisions"):
        assert together.row[column] == alone.row[column]
    assert together.tensors.error.equals(alone.tensors.error)


def test_a_candidate_that_dies_meanwhile_is_a_crash(overlapped):
    report, commands = overlapped(NET.format(block="self.block(x)", then="os._exit(3)"))
    assert commands == [RunAhead, ReplayStep]
    assert (report.verdict, report.culprit_phase) == ("crash", "backward")


@pytest.mark.parametrize("size", [0, 1e-3])
def test_without_end_to_end_the_reference_saves_a_backward_pass_and_each_verdict_stands(size):
    dtypes = []

    def counted(x):
        made = x.tanh()
        made.register_hook(lambda gradient: dtypes.append(gradient.dtype))
        return made

    net, x = around(Spoilt(scaled(size), function=counted)), randn(6, 8)
    whole, runs_in_whole = compare(net, x), dtypes.count(torch.float64)
    short = compare(net, x, end_to_end=False)
    assert dtypes.count(torch.float64) - runs_in_whole == runs_in_whole - 1
    assert short.tensors.drop(columns="run_id").equals(whole.tensors.drop(columns="run_id"))
    assert short.verdict == whole.verdict and short.runs.max_abs_diff.isna().all()
    assert "End to end" in repr(whole) and "End to end" not in repr(short)


def test_the_absolute_policy_has_its_end_to_end_run_all_the_same():
    report = compare(around(Spoilt(scaled(0.5))), randn(6, 8), tolerance="absolute", end_to_end=False)
    assert report.verdict == "mismatch" and report.runs.max_abs_diff[0] > 1e-2


def test_without_end_to_end_nothing_trains_freely(tmp_path):
    report = compare(
        around(nn.Tanh()), randn(6, 8), optimizer="sgd", steps=3, end_to_end=False, output_dir=tmp_path
    )
    assert list(report.steps.verdict) == ["round_off"] * 3
    assert report.steps.candidate_loss.notna().all() and report.steps.weight_distance.isna().all()


def test_a_trace_that_was_saved_without_end_to_end_can_be_judged_with_it(run, tmp_path):
    run("mnist_mlp", end_to_end=False, save_trace=str(tmp_path / "kept"))
    assert run("mnist_mlp", load_trace=str(tmp_path / "kept")).row.max_abs_diff < 1e-5
