"""The command line, as a whole process."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import yaml

# Runs the command line, then tells which heavy packages its own process had imported.
SPY = """
import json, pathlib, runpy, sys
try:
    runpy.run_module("parity_runner", run_name="__main__")
finally:
    heavy = sorted({"torch", "torchvision", "pandas", "pyarrow"} & set(sys.modules))
    pathlib.Path("imported.json").write_text(json.dumps(heavy))
"""


@pytest.fixture
def command(tmp_path):
    def run(*words):
        done = subprocess.run(
            [sys.executable, "-c", SPY, *words], cwd=tmp_path, capture_output=True, text=True
        )
        assert "Traceback" not in done.stdout + done.stderr
        return done, json.loads((tmp_path / "imported.json").read_text())

    return run


def test_help_lists_the_presets_without_a_heavy_import(command):
    done, imported = command("--help")
    assert (done.returncode, imported) == (0, [])
    assert all(word in done.stdout for word in ("efficientnet_b0", "small_net", "bring_up", "memory_format"))


def test_the_config_is_printed_without_a_heavy_import(command):
    done, imported = command("model=vit_b_16", "--cfg", "job", "reference.dtype=float32")
    config = yaml.safe_load(done.stdout)
    assert (done.returncode, imported) == (0, [])
    assert (config["model"]["name"], config["reference"]["dtype"]) == ("vit_b_16", "float32")


@pytest.mark.parametrize(
    ("words", "meant"), [(["bacth_size=2"], "batch_size"), (["-m", "model=mnist_mlp,resnt18"], "resnet18")]
)
def test_a_misspelling_is_one_line_with_status_2_and_no_tables(command, tmp_path, words, meant):
    done, imported = command(*words)
    assert (done.returncode, done.stdout, imported) == (2, "", [])
    assert done.stderr.endswith(f"Did you mean {meant}?\n")
    assert done.stderr.count("\n") == 1
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("word", ["batch_size=0", "dtype=flaot32", f"seed={10**30}"])
def test_a_bad_value_is_an_error_with_tables(command, tmp_path, word):
    done, _ = command(word)
    (table,) = tmp_path.glob("outputs/runs/*/runs.parquet")
    (run,) = pq.read_table(table).to_pylist()
    assert (done.returncode, run["verdict"], run["overrides"]) == (2, "error", [word])
    assert f"{word} is not valid" in done.stdout


def test_a_reader_that_leaves_does_not_change_the_status(tmp_path):
    words = [sys.executable, "-m", "parity_runner", "batch_size=0"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 2


def test_an_output_folder_that_cannot_be_made_is_named(command, tmp_path):
    (tmp_path / "taken").touch()
    done, _ = command("model=mnist_mlp", "hydra.run.dir=taken/run")
    assert done.returncode == 2
    assert "Cannot make the output folder" in done.stderr


def test_a_run_writes_its_report_and_the_driver_never_imports_torch(command, tmp_path):
    done, imported = command("model=mnist_mlp", "dtype=fp32", "hydra.run.dir=résultats (1)")
    folder = tmp_path / "résultats (1)"
    (run,) = pq.read_table(folder / "runs.parquet").to_pylist()
    assert (done.returncode, run["verdict"], run["dtype"]) == (0, "round_off", "float32")
    assert run["overrides"] == ["model=mnist_mlp", "dtype=fp32"]
    assert run["fingerprint"]
    assert "torch" not in imported
    assert "round_off" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr

    (folder / "report.html").unlink()
    assert command("report", str(folder))[0].returncode == 0
    assert (folder / "report.html").exists()
