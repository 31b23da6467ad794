"""The terminal's summaries and progress."""

import json
import os
import subprocess
import sys

import pytest
from sample_tables import culprit, run_full_of_markup, sample_run, sample_sweep

from parity_runner.tables.store import concat, write_tables
from parity_runner.tables.tables import Tables
from parity_runner.views.progress import progress
from parity_runner.views.terminal import print_run, print_sweep, run_summary


def printed_table(capsys, *runs):
    print_sweep(concat(runs), None)
    return [line.split() for line in capsys.readouterr().out.split("\n\n")[0].splitlines()]


def test_a_summary_names_the_culprit_and_the_report(tmp_path):
    (tmp_path / "report.html").touch()
    tables = sample_run("mismatch", notes=["Dropout is off."], tensors_inconclusive=2, flipped_decisions=1)
    assert run_summary(tables, tmp_path).splitlines() == [
        "resnet18, batch 4: cpu float32 against cpu float64",
        "mismatch: The reason for mismatch.",
        "",
        "Culprit     features.2 (SiLU), backward: mismatch, wrong value, "
        "error 1.0e-02 where 4.0e-06 is allowed",
        "            op: aten.silu_backward float32[4, 8]",
        "            source: zoo/net.py:12",
        "            pattern: every element scaled by 1.01",
        f"            reproducer: {tmp_path / 'reproduce.py'}",
        "End to end  largest absolute difference: 2.5e-06 in the outputs, "
        "3.5e-04 with the weights' gradients",
        "Compared    24 tensors, 2 inconclusive",
        "            2 repeats gave the same bits; 1 decision flipped",
        "Notes       Dropout is off.",
        f"Report      {tmp_path / 'report.html'}",
    ]


def test_an_error_is_one_message(tmp_path):
    tables = sample_run("error", summary="No model 'resnt18'. Did you mean 'resnet18'?", error="Traceback")
    assert run_summary(tables, tmp_path) == "error: No model 'resnt18'. Did you mean 'resnet18'?"


def test_a_summary_fits_one_screen_however_much_went_wrong(tmp_path):
    many = [f"item {number} " * 90 for number in range(50)]
    tables = sample_run(
        "crash",
        culprits=[culprit(modules=[f"layer{number}" for number in range(80)])] * 30,
        error="frame\n" * 200 + "RuntimeError: the cause",
        notes=many,
    )
    summary = run_summary(tables, tmp_path)
    assert len(summary.splitlines()) <= 24
    assert "RuntimeError: the cause" in summary
    assert "29 others in culprits.parquet" in summary


def test_warnings_are_shown_only_when_versions_differ():
    warnings = {"candidate_warnings": ["old default"], "reference_warnings": ["new default"]}
    assert "default" not in run_summary(sample_run(**warnings), None)
    old = json.dumps({"torch": "1.3.1"})
    summary = " ".join(run_summary(sample_run(candidate_environment=old, **warnings), None).split())
    assert "torch 1.3.1 against 2.9.1 Candidate warned old default Reference warned new default" in summary
    assert "float32 torch 1.3.1 against cpu float64 torch 2.9.1" in summary
    assert "torch" not in run_summary(sample_run(), None).splitlines()[0]


def test_the_root_module_is_a_culprit_too():
    assert "(root) backward" in run_summary(sample_run("mismatch", culprits=[], culprit_module=""), None)


def test_a_run_with_only_a_verdict_has_a_summary():
    assert "identical" in run_summary(Tables.from_rows(runs=[{"verdict": "identical"}]), None)


def test_piped_output_is_the_plain_summary_and_no_text_is_markup(capsys):
    tables = run_full_of_markup()
    print_run(tables, None)
    printed = capsys.readouterr().out
    assert printed == run_summary(tables, None) + "\n"
    print_sweep(concat([tables, sample_run()]), None)
    for text in (printed, capsys.readouterr().out):
        assert "[/bold][red]" in text
        assert "\x1b" not in text and "\x00" not in text


def test_an_ascii_terminal_gets_escapes(tmp_path):
    write_tables(sample_run(summary="café"), tmp_path)
    program = "import sys; from parity_runner.cli.stored import main; main(['report', sys.argv[1]])"
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment)


def test_a_sweep_is_one_table_over_the_swept_keys(capsys):
    print_sweep(sample_sweep({("vgg16", 1): "mismatch", ("vgg16", 4): "mismatch"}, batch_sizes=(1, 4)), None)
    culprit = "features.2 backward, error 1.0e-02"
    assert capsys.readouterr().out.splitlines() == [
        "model    batch_size  verdict    output abs diff  overall abs diff  distinct values  culprit",
        "alexnet  1           round_off  2.5e-06          3.5e-04           1",
        "alexnet  4           round_off  2.5e-06          3.5e-04           1",
        f"vgg16    1           mismatch   2.5e-06          3.5e-04           1                {culprit}",
        f"vgg16    4           mismatch   2.5e-06          3.5e-04           1                {culprit}",
        "",
        "mismatch at model=vgg16 batch_size=1 and 1 more: The reason for mismatch.",
        "",
        "4 jobs: 2 mismatch, 2 round_off",
    ]


def test_swept_keys_are_found_in_the_config_when_no_override_varies(capsys):
    runs = [sample_run(settings={"compile": {"mode": mode}}, overrides=[]) for mode in ("fast", None)]
    assert [row[0] for row in printed_table(capsys, *runs)] == ["compile.mode", "fast", "null"]


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (["/envs/torch1/python", "/envs/torch2/python", "null"], ["torch1/python", "torch2/python", "null"]),
        (["/nope", "/usr/bin/python"], ["/nope", "/usr/bin/python"]),
        (["/nope", "null"], ["/nope", "null"]),
        (["old/python", "python"], ["old/python", "python"]),
    ],
)
def test_swept_paths_lose_only_the_folder_they_share(capsys, values, shown):
    runs = [sample_run(settings={"python": value}) for value in values]
    assert [row[0] for row in printed_table(capsys, *runs)] == ["python", *shown]


def test_piped_progress_is_silent_until_its_interval_has_passed(capsys):
    with progress(log_every_s=3600) as show:
        show("recording")
    assert capsys.readouterr() == ("", "")
    with progress(log_every_s=0) as show:
        show("recording [red]\nfc")
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.endswith(" s] recording [red] fc\n")


def test_progress_on_a_terminal_is_one_line_that_is_erased():
    pty = pytest.importorskip("pty")
    program = """
from parity_runner.views.progress import progress
with progress() as show:
    show("recording")
    show("x" * 500)
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "40"}
    subprocess.run([sys.executable, "-c", program], stderr=theirs, env=environment, check=True)
    drawn = os.read(ours, 4096).decode().split("\r\x1b[K")
    os.close(ours)
    os.close(theirs)
    assert drawn[1].endswith("recording")
    assert [len(line) for line in drawn[2:]] == [39, 0]
