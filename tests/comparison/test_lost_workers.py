"""Workers that die, hang or loop: the right diagnosis, and nothing lost."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from nets import Lambda, around, culprit, randn

from parity_runner import compare, load_report
from parity_runner.launch import server
from parity_runner.scratch import scratch_folder
from parity_runner.worker.protocol.schema import Model

LAYER = """
    import os, signal, sys, time

    class Layer(nn.Module):
        def forward(self, x):
            if x.dtype == torch.float32:
                {}
            return x.tanh()

    def build():
        return nn.Sequential(nn.Linear(8, 8), Layer())

    def inputs():
        return (torch.randn(5, 8),)
"""

SOLVER = """
    import time

    class Step(nn.Module):
        def forward(self, x):
            {slow}
            return x * (0.5 if x.dtype == torch.float64 else {factor})

    class Solver(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = Step()

        def forward(self, x):
            while not x.abs().max() < 0.1:
                x = {step}
            return x

    def build():
        return nn.Sequential(nn.Linear(8, 8), Solver())

    def inputs():
        return (torch.randn(5, 8) * 50,)
"""


def solver(factor="float('nan')", step="self.step(x)", slow=""):
    return SOLVER.format(factor=factor, step=step, slow=slow)


@pytest.mark.parametrize(
    ("text", "also_wrong"),
    [(solver(), ["1.step"]), (solver("1.0", step="self.step.forward(x)"), [])],
    ids=["of calls", "of ops"],
)
@pytest.mark.slow
def test_an_endless_loop_is_a_hang_of_the_module_that_loops(run, text, also_wrong):
    report = run(text, timeout=4)
    assert (*culprit(report), report.row.cause) == ("crash", "1", "forward", "hung"), report
    assert "100 times the calls and ops" in report.row.error
    assert [modules[0] for modules in report.culprits.modules if modules[0] != "1"] == also_wrong
    assert report.tensors.query("module == '0'").verdict.item() == "round_off"
    assert len(report.tensors) < 1000


@pytest.mark.parametrize("keys", [{"execution": "script"}, {"micro_batches": 2}], ids=["script", "in parts"])
@pytest.mark.slow
def test_the_checks_that_follow_an_endless_loop_end_too(run, keys):
    report = run(solver(), timeout=4, **keys)
    assert (report.verdict, report.row.cause) == ("crash", "hung"), report


SCAN = """
    import time

    def scan(x):
        sums = [x[0]]
        for row in x[1:]:
            time.sleep(0.003 if x.dtype == torch.float32 else 0)
            sums.append(sums[-1] + row)
        return torch.stack(sums)

    def build(fused=False):
        return (lambda x: x.cumsum(0)) if fused else scan

    def inputs():
        return (torch.rand(2000, 2),)
"""


@pytest.mark.slow
def test_a_long_loop_is_no_hang_beside_a_fused_reference(run, tmp_path):
    fused = Model("file", path=str(tmp_path / "net.py"), args={"fused": True})
    report = run(SCAN, {"model": fused}, timeout=4, backward=False, repeats=1)
    assert report.verdict == "round_off", report


@pytest.mark.slow
def test_an_endless_backward_pass_is_a_hang(run):
    loop = "x.register_hook(lambda grad: [grad.sin() is None for _ in iter(int, 1)])"
    report = run(LAYER.format(loop), timeout=4)
    assert (report.verdict, report.row.cause, report.culprit_phase) == ("crash", "hung", "backward")


@pytest.mark.slow
def test_a_healthy_pass_may_outlast_the_timeout(run):
    slow = "time.sleep(0.8 if x.dtype == torch.float32 else 0)"
    assert run(solver("0.5", slow=slow), timeout=4, repeats=1).verdict == "round_off"


def test_an_experiment_on_whose_data_a_loop_never_ends_is_given_up():
    given = []

    def solve(x):
        given.append(x.detach().clone())
        while x.dtype == torch.float32 and not given[0].equal(x):
            x = x * 1
        return x.tanh() * (1 if x.dtype == torch.float64 else 1 + 3e-6)

    report = compare(around(Lambda(solve)), randn(6, 8), backward=False)
    assert any(each.dtype == torch.float32 and not each.equal(given[0]) for each in given)
    assert report.verdict != "error", report


@pytest.mark.parametrize(
    ("death", "words"),
    [
        ("os.fork() or time.sleep(600); os.kill(os.getpid(), signal.SIGSEGV)", "ended by SIGSEGV"),
        ("sys.exit('no licence for this kernel')", "status 1.\nno licence for this kernel"),
        ("os.kill(os.getpid(), signal.SIGRTMIN + 3)", f"ended by signal {signal.SIGRTMIN + 3}"),
        ("print('noise\\n' * 10**6, 'last words', flush=True); os._exit(3)", "noise\n last words"),
    ],
    ids=["beside a child", "exit with a reason", "real-time signal", "long log"],
)
@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_death_is_reported_at_once_with_its_cause(run, monkeypatch, death, words, forks):
    monkeypatch.setattr(server, "_forks", lambda: forks)
    report = run(LAYER.format(death))
    assert (*culprit(report), report.row.cause) == ("crash", "1", "forward", "died")
    assert words in report.row.error and len(report.row.error) < 2000


def test_a_huge_error_keeps_its_first_line_and_its_last(run):
    report = run(LAYER.format("raise ValueError('the cause\\n' + 'filler\\n' * 10**6 + 'the advice')"))
    assert len(report.row.error) < 10_000
    assert "ValueError: the cause" in str(report) and "the advice" in str(report)


def test_names_that_are_not_utf_8_cost_no_table(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    text = "import torch\nfrom torch import nn\n" + textwrap.dedent(LAYER.format("raise OSError(__file__)"))
    (tmp_path / f"{name}.py").write_text(text)
    command = [sys.executable, "-m", "parity_runner", f"model.path={name}.py", "hydra.run.dir=out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = load_report(tmp_path / "out")
    assert culprit(report) == ("crash", "1", "forward") and r"caf\udce9.py" in report.runs.error[0]


def test_only_a_scratch_folder_that_no_one_holds_is_removed(tmp_path):
    killed = "import os, pathlib, sys; from parity_runner.scratch import scratch_folder\n"
    killed += "with scratch_folder(pathlib.Path(sys.argv[1])): os._exit(0)"
    with scratch_folder(tmp_path) as live:
        subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_folder(tmp_path) as second:
            assert set(tmp_path.iterdir()) == {live, second}
    assert not list(tmp_path.iterdir())
