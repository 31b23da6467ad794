"""Other interpreters, and traces that are judged elsewhere and later."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nets import culprit, says

from parity_runner.export import export_recorder
from parity_runner.launch import server
from parity_runner.worker.base.recording import Recording
from parity_runner.worker.protocol import trace
from parity_runner.worker.protocol.schema import Job, Model

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).parents[1] / "formats" / version for version in "123")

NET = """
    class Layer(nn.Module):
        def forward(self, x):
            return {body}

    def build():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout(), Layer(), nn.Conv2d(2, 3, 1))

    def inputs():
        return (torch.randn(3, 2, 6, 6),)
"""
FAULTY = NET.format(body="x.tanh() * (1 if x.dtype == torch.float64 else 1.001)")
CHANGED_DEFAULT = NET.format(body="nn.functional.grid_sample(x, x.tanh().permute(0, 2, 3, 1))")


@pytest.mark.parametrize("old_side", ["candidate", "reference"])
def test_small_net_with_torch_1_3_on_either_side(run, old_python, old_side):
    old = {"python": old_python}
    report = run("small_net", **(old if old_side == "candidate" else {"reference": old}))
    assert report.verdict == "round_off", report
    assert json.loads(report.row[f"{old_side}_environment"])["torch"] == "1.3.1"
    assert {"output", "grad_input", "param_grad"} <= set(report.tensors.role)


def test_old_and_new_share_weights_and_draws(run, old_python):
    report = run(
        NET.format(body="x + torch.randn_like(x)"), python=old_python, reference={"dtype": "float32"}
    )
    assert report.verdict in ("round_off", "identical"), report
    assert any("Dropout was switched off" in note for note in report.row.notes)


def test_a_changed_default_is_a_change_of_behaviour(run, old_python):
    report = run(CHANGED_DEFAULT, reference={"python": old_python})
    assert (*culprit(report), report.row.departs) == ("mismatch", "2", "forward", "neither")
    assert any("align_corners" in warning for warning in report.row.candidate_warnings)


def test_an_old_side_that_departs_from_its_own_float64_is_named(run, old_python):
    report = run(FAULTY, python=old_python)
    assert (*culprit(report), report.row.departs) == ("mismatch", "2", "forward", "candidate")


def test_a_model_that_does_not_import_there(run, old_python):
    report = run("\nimport torch.fx\n", python=old_python)
    assert report.verdict == "error" and "torch.fx" in report.row.summary


def test_a_recorder_needs_only_the_old_torch(run, old_python, tmp_path):
    run(FAULTY)
    export_recorder(Job(model=Model(source="file", path=str(tmp_path / "net.py"))), tmp_path / "record.pyz")
    (tmp_path / "net.py").unlink()
    subprocess.run([old_python, "-I", "record.pyz", "trace"], cwd=tmp_path, check=True)
    report = run(FAULTY, load_trace=str(tmp_path / "trace"))
    assert culprit(report) == ("mismatch", "2", "forward")
    assert json.loads(report.row.candidate_environment)["torch"] == "1.3.1"


def test_an_interpreter_without_torch(run, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    report = run("mnist_mlp", python=str(tmp_path / "bare"))
    assert (report.verdict, report.row.exit_status) == ("error", 2)
    assert "cannot import torch" in report.row.summary


def test_a_program_that_is_no_interpreter(run):
    report = run("mnist_mlp", python=shutil.which("true"))
    assert report.verdict == "error" and "did not start as a worker" in report.row.summary


@pytest.mark.slow
def test_spawned_workers_give_the_same_answer(run, monkeypatch):
    monkeypatch.setattr(server, "_forks", lambda: False)
    assert culprit(run(FAULTY)) == ("mismatch", "2", "forward")


def test_a_saved_trace_is_judged_as_the_live_candidate_was(run, tmp_path):
    live = run(FAULTY, dtype="float32", seed=3, save_trace=str(tmp_path / "trace"))
    later = run(FAULTY, load_trace=str(tmp_path / "trace"))
    assert culprit(later) == ("mismatch", "2", "forward") and later.row.seed == 3
    assert later.tensors.drop(columns="run_id").equals(live.tensors.drop(columns="run_id"))
    again = run(FAULTY, save_trace=str(tmp_path / "trace"))
    assert again.verdict == "error" and "already exists" in again.row.summary


def test_a_trace_over_the_limit_is_refused(run):
    report = run("mnist_cnn", max_trace_gb=1e-6)
    assert report.verdict == "error" and "max_trace_gb" in report.row.summary
    assert not list(report.folder.iterdir())


def cut_short(folder):
    path = folder / "layers" / "tensors.bin"
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_bit(folder):
    path = folder / "workload" / "tensors.bin"
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


def from_the_future(folder):
    (folder / "manifest.json").write_text(json.dumps({"format_version": 99}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cut_short, "truncated"),
        (flip_a_bit, "altered"),
        (from_the_future, "too new"),
        (lambda folder: (folder / "manifest.json").unlink(), "never finished"),
        (lambda folder: shutil.rmtree(folder / "plain"), "incomplete"),
    ],
)
def test_a_spoilt_trace_is_refused_with_the_cause(run, tmp_path, spoil, words):
    spoil(shutil.copytree(FORMAT_1 / "trace", tmp_path / "trace"))
    report = run(FAULTY, load_trace=str(tmp_path / "trace"))
    assert report.verdict == "error" and words in report.row.summary


@pytest.mark.parametrize(
    "model", ["mnist_mlp", FAULTY.replace("Conv2d(2, 3, 1)", "Conv2d(2, 4, 1)")], ids=["name", "shape"]
)
def test_a_trace_of_another_model_is_refused(run, model):
    report = run(model, load_trace=str(FORMAT_1 / "trace"))
    assert report.verdict == "error" and (
        "another model" in report.row.summary or "not the same model" in report.row.summary
    )


def test_format_1_still_opens(run):
    from parity_runner import load_report

    assert culprit(load_report(FORMAT_1 / "report")) == ("mismatch", "2", "forward")
    assert culprit(run(FAULTY, load_trace=str(FORMAT_1 / "trace"))) == ("mismatch", "2", "forward")


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_a_stored_trace_says_whether_it_lacks_the_results(run, stored):
    folder = str(stored / "trace")
    assert culprit(run(FAULTY, load_trace=folder)) == ("mismatch", "2", "forward")
    as_faulty = run(NET.format(body="x.tanh() * 1.001"), load_trace=folder)
    assert as_faulty.verdict == "round_off", as_faulty
    assert says(as_faulty, "This trace has format 1") == (stored == FORMAT_1)


def test_format_1_is_read_with_its_list_of_weights_and_with_tf32_only_where_an_op_obeys_it(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "trace", tmp_path / "trace")
    assert trace.load_summary(str(folder)).side.state == ["0.weight", "0.bias", "3.weight", "3.bias"]
    summary = json.loads((folder / trace.CAPTURE).read_text())
    for narrowed, expected in [({}, []), ({"conv": 2.0**-11}, ["0", "3"])]:
        (folder / trace.CAPTURE).write_text(json.dumps({**summary, "narrowed": narrowed}))
        calls = Recording(str(folder / trace.LAYERS)).calls.values()
        assert [each.call.module for each in calls if each.tf32_phases] == expected


@pytest.mark.parametrize(
    ("stored", "verdict"), [(FORMAT_2, "round_off"), (FORMAT_3, "mismatch")], ids=["2", "3"]
)
def test_only_format_3_compares_its_weights_with_the_references(run, stored, verdict):
    halved = (
        NET.format(body="x.tanh() * 1.001")
        + """
    plain = build
    def build():
        net = plain()
        net[3].weight.data /= 2
        return net
"""
    )
    assert run(halved, load_trace=str(stored / "trace")).verdict == verdict


def test_files_that_a_file_manager_left_are_no_alteration(run, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "trace", tmp_path / "trace")
    for name in (".DS_Store", "layers/.DS_Store", "layers/._tensors.bin", "workload/Thumbs.db"):
        (folder / name).write_text("theirs")
    assert culprit(run(FAULTY, load_trace=str(folder))) == ("mismatch", "2", "forward")
    shutil.copytree(folder / "layers", folder / "whole")
    assert "altered" in run(FAULTY, load_trace=str(folder)).row.summary


def test_a_traces_text_does_not_run_in_its_reproducer(run, tmp_path):
    folder, code = shutil.copytree(FORMAT_2 / "trace", tmp_path / "trace"), "open('ran', 'w').close()"
    (tmp_path / "theirs.py").write_text(code)
    capture = json.loads((folder / "capture.json").read_text())
    capture["recipe"] += f"\n{code}"
    capture["setup"] |= {"imports": ["theirs"], "env": {"THEIRS": "1"}, "threads": f"{code} or 1"}
    capture["environment"]["torch"] = f"2 coding: unicode_escape\n{code} #"
    (folder / "capture.json").write_text(json.dumps(capture))
    trace.seal(str(folder))

    report = run(FAULTY, load_trace=str(folder), imports=["colorsys"])
    script = report.folder / report.culprits.reproducer[0]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "set_num_threads" in ended.stderr and not (tmp_path / "ran").exists()
    assert "'colorsys'" in script.read_text() and "THEIRS" not in script.read_text()
    assert says(report, "`imports` had `theirs`")


def test_a_loaded_traces_reproducer_builds_this_jobs_model(run):
    report = run(FAULTY, load_trace=str(FORMAT_1 / "trace"))
    script = report.folder / report.culprits.reproducer[0]
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ended.returncode == 1 and "relative error" in ended.stdout, ended.stderr
