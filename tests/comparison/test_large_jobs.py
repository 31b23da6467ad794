"""Large and slow jobs: refusing one that cannot finish, building in turn, and waiting long enough."""

import json
import re

import pytest
from nets import Spoilt, randn, says, scaled
from torch import nn

from parity_runner import compare, watch
from parity_runner.sides.room import Room, need_of
from parity_runner.worker.diagnosis import isolate
from parity_runner.worker.protocol.records import Size
from parity_runner.worker.protocol.schema import Job, Model, Reference

GB = 1e9
TOWER = """
def build(layers=2000):
    return nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(layers)))
def inputs():
    return torch.randn(1, 8192)
"""
# Large by its weights, and quick to run.
TABLES = """
import os, tempfile, time

class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(1 << 13, 1 << 11).requires_grad_(False) for _ in range(8))
        self.last = nn.Linear(1 << 11, 4)

    def forward(self, tokens):
        return self.last(sum(table(tokens) for table in self.tables))

def build():
    started, model = time.time(), Tables()
    time.sleep(1)  # the driver looks four times a second
    if not model.last.weight.is_meta:
        if "MEETING" in os.environ:  # sides that build at once wait for each other, however late one starts
            tempfile.mkdtemp(dir=os.environ["MEETING"])
            while len(os.listdir(os.environ["MEETING"])) < 2 and time.time() < started + 120:
                time.sleep(0.05)
        print([started, time.time()], file=open(os.environ["BUILDS"], "a"), flush=True)
    return model

def inputs():
    return torch.arange(6)
"""


@pytest.fixture
def machine(monkeypatch):
    return lambda memory, disk: monkeypatch.setattr(Room, "here", lambda folder: Room(memory * GB, disk * GB))


def test_a_model_that_would_fill_the_memory_is_refused_before_it_is_built(run, machine):
    machine(memory=16, disk=10_000)
    report = run(TOWER)
    assert (report.verdict, report.row.exit_status) == ("error", 2)
    assert report.row.error == (
        "With 134.2 billion weights, this job needs at least 1,073.7 GB of memory, where 16.0 GB is free. "
        "This may fit: fewer layers, with up to 1.5 billion weights."
    )


def test_a_large_batch_is_refused_with_one_that_fits(run, machine):
    machine(memory=1000, disk=0.2)
    model = Model(source="builtin", name="mnist_cnn")
    refused = run(model, batch_size=8192)
    assert re.search(
        r"needs at least [\d.]+ GB of disk for its trace, where 0.2 GB is free", refused.row.error
    )
    advised = int(re.search(r"This may fit: batch_size=(\d+)", refused.row.error)[1])
    trace = refused.folder / "trace"
    assert run(model, batch_size=advised, save_trace=str(trace)).verdict == "round_off"
    assert 0.05 * GB < sum(file.stat().st_size for file in trace.rglob("*")) < 0.2 * GB


def test_a_live_model_is_refused_by_its_weights_alone(machine):
    net, x = nn.Linear(1000, 1000), randn(2, 1000)
    machine(memory=0.019, disk=1)
    assert "This may fit: backward=false" in compare(net, x).runs.error[0]
    machine(memory=0.021, disk=1)
    assert compare(net, x).verdict == "round_off"


def test_only_what_a_side_holds_in_this_computer_counts():
    size = Size(weights=1000, trained=1000, paged=1000, largest=10)
    assert need_of(Job(dtype="bfloat16"), size) == Room(memory=4000, disk=6000)
    assert need_of(Job(device="cuda"), size) == Room(memory=240, disk=12000)
    assert need_of(Job(load_trace="kept"), size) == Room(memory=240, disk=0)
    assert need_of(Job(device="cuda", reference=Reference(dtype="float32")), size).memory == 8000


@pytest.mark.parametrize("is_same_build", [True, False])
def test_the_sides_build_a_large_model_in_turn_if_it_is_the_same(run, monkeypatch, tmp_path, is_same_build):
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    if not is_same_build:
        (tmp_path / "meeting").mkdir()
        monkeypatch.setenv("MEETING", str(tmp_path / "meeting"))
    report = run(TABLES, dtype="bfloat16", imports=[] if is_same_build else ["json"])
    first, second = sorted(map(json.loads, (tmp_path / "builds").read_text().splitlines()))
    assert (report.verdict, first[1] < second[0]) == ("round_off", is_same_build)
    assert json.loads(report.row.candidate_environment)["device"] == "cpu"


def test_a_large_model_that_needs_values_to_be_built_runs_with_no_rehearsal(run, monkeypatch, tmp_path):
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    report = run(
        TABLES.replace("time.sleep(1)", "model.last.weight.sum().item(), time.sleep(1)"), dtype="bfloat16"
    )
    assert report.verdict == "round_off"


SLOW = """
import time

class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.55 * (x.dtype == torch.float32))
        return x.tanh()

def build():
    return nn.Sequential(*(Slow() for _ in range(8)))
def inputs():
    return torch.randn(4, 8)
"""


def test_a_healthy_pass_may_take_longer_than_the_timeout(run):
    assert run(SLOW, timeout=4).verdict == "round_off"


@pytest.mark.parametrize(("most_weights", "has_reproducer"), [(72, True), (71, False)])
def test_a_module_with_too_many_weights_gets_no_script(monkeypatch, tmp_path, most_weights, has_reproducer):
    monkeypatch.setattr(isolate, "_MOST_WEIGHTS", most_weights)
    net = Spoilt(scaled(0.01), function=nn.Linear(8, 8))
    with watch(net, output_dir=tmp_path) as watched:
        net(randn(4, 8)).sum().backward()
    (report,) = watched.reports
    assert report.verdict == "mismatch"
    assert report.culprits.reproducer.notna()[0] == has_reproducer != says(report, "There is no reproducer")
