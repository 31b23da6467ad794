"""`experiment=kernel` and `experiment=operators`: their jobs, and their reports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity_runner import load_report
from parity_runner.cli.hydra_adapter.compose import rehearse
from parity_runner.cli.hydra_adapter.plan import Plan
from parity_runner.config.validate import ConfigError, checked
from parity_runner.worker.protocol.schema import Model

KERNEL = """
import torch

def build():
    return lambda x: x.as_strided(x.shape, (x.size(1), 1)).sin()

def inputs({arguments}):
    return torch.randn(6, 8)
"""
WIDE = """
import torch

def build(wrong=False):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: g.mul_(2) if wrong else 2 * g)

    def kernel(x, scale, others):
        assert scale.max() <= 1
        y = others["y"].as_strided(x.shape, (8, 1)) if wrong else others["y"]
        return Twice.apply(x * scale + y)

    return kernel

def inputs():
    return torch.randn(6, 8), torch.rand(8), {"y": torch.randn(6, 8)}
"""
TOY = ["device=toy", "imports=[toy_backend]", f"env.PYTHONPATH={Path(__file__).parents[1] / 'backends'}"]


def sweep(folder, *words):
    command = [sys.executable, "-m", "parity_runner", *words, f"hydra.sweep.dir={folder}"]
    return subprocess.run(command, capture_output=True, text=True)


def kernel_file(folder, arguments=""):
    (folder / "kernel.py").write_text(KERNEL.format(arguments=arguments))
    return f"model.path={folder / 'kernel.py'}"


@pytest.mark.parametrize(("arguments", "jobs"), [("batch_size", 3 * 19), ("", 3 * 13)])
def test_a_kernel_gets_one_odd_input_at_a_time_and_only_batch_sizes_that_it_takes(tmp_path, arguments, jobs):
    plan = Plan.of(["experiment=kernel", kernel_file(tmp_path, arguments)])
    usual = {"input_scale=1", "input_layout=as_given", "batch_size=null"}
    usual |= {"gradient_layout=as_given", "check_overwrites=False"}
    assert len(plan.jobs) == jobs and all(len(usual - set(job)) <= 1 for job in plan.jobs)


def test_each_model_gets_a_job_for_each_of_its_own_inputs_and_none_for_idle_gradients(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    paths = f"{kernel_file(tmp_path)},{tmp_path / 'wide.py'}"
    plan = Plan.of(["experiment=kernel", paths, "dtype=float32", "backward=false"])
    layouts = [rehearse(plan.composer.compose(job)).input_layout for job in plan.jobs if "@" in str(job)]
    assert layouts == ["transposed@0", "transposed@2.y", "sliced@0", "sliced@1", "sliced@2.y"]
    assert len(plan.jobs) == 2 * 8 + 5


def test_the_limit_on_jobs_counts_only_those_that_run(tmp_path):
    words = ["experiment=kernel", kernel_file(tmp_path), "input_layout=as_given,sliced", "seed=range(10)"]
    assert len(Plan.of(words).jobs) == 3 * 10 * 10


@pytest.mark.slow
def test_the_sentence_names_an_input_an_overwritten_gradient_and_a_refusal(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    words = ["experiment=kernel", f"model.path={tmp_path / 'wide.py'}", "dtype=float32", "input_scale=1,100"]
    words += ["gradient_layout=as_given"]
    done = sweep(tmp_path / "wrong", *words, "input_layout=as_given,transposed@*", "model.args.wrong=true")
    sentence = (
        "In float32, it is broken by input_layout=transposed@2.y; it overwrites its incoming gradient; "
        "both sides refuse input_scale=100."
    )
    assert done.returncode == 1 and sentence in " ".join(done.stdout.split()), done.stdout + done.stderr
    done = sweep(tmp_path / "right", *words, "input_layout=as_given")
    assert done.returncode == 0 and "no input breaks it; both sides refuse" in done.stdout


@pytest.mark.slow
def test_the_checks_for_kernels_run_in_an_old_release(run, old_python):
    wrong = WIDE.replace("wrong=False", "wrong=True")
    assert run(WIDE, python=old_python, check_overwrites=True, gradient_layout="expanded").passed
    assert run(WIDE, python=old_python, input_layout="padded", gradient_layout="sliced").passed
    assert run(wrong, python=old_python, check_overwrites=True).row.cause == "overwritten_gradient"


def test_a_config_is_printed_in_an_ascii_locale(tmp_path):
    (tmp_path / "job.yaml").write_text("keep: [caf\u00e9]\n", encoding="utf-8")
    command = [sys.executable, "-m", "parity_runner", str(tmp_path / "job.yaml"), "--cfg", "job"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and b"caf\\xe9" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_kernel_sweep_ends_in_a_sentence(tmp_path):
    done = sweep(
        tmp_path / "out", "experiment=kernel", kernel_file(tmp_path), "dtype=float32", "input_scale=1"
    )
    sentence = (
        "In float32, it is broken by input_layout=transposed, input_layout=sliced and input_layout=padded."
    )
    assert done.returncode == 1 and sentence in " ".join(done.stdout.split())
    assert sentence in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_the_coverage_table_has_each_state_and_is_resumed(tmp_path):
    words = ["experiment=operators", "model.name=tanh,sigmoid,mm,nn.functional.rel*u", "dtype=float32", *TOY]
    words += ["env.TOY_BACKEND_FAULT=sigmoid_backward", "env.TOY_BACKEND_ON_CPU=mm"]
    done = sweep(tmp_path, *words)
    rows = [line.split(None, 1) for line in done.stdout.splitlines()[1:4]]
    assert rows == [["tanh", "missing"], ["sigmoid", "wrong"], ["mm", "on the CPU"]], (
        done.stdout + done.stderr
    )
    assert list(load_report(tmp_path).runs.verdict) == ["crash", "mismatch", "round_off", "round_off"]
    assert "Skipped 4 of 4 jobs" in sweep(tmp_path, *words, "resume=true").stdout


def test_a_pattern_that_matches_no_op_is_refused():
    with pytest.raises(ConfigError, match="matches none of torch's ops"):
        Plan.of(["experiment=operators", "model.name=nn.fnctional.*"])


@pytest.mark.parametrize(
    "name",
    [
        "nn.functional.conv2d",
        "svd",  # the signs of its vectors are arbitrary
        "ceil",  # its gradient is zero
        "contiguous",  # it returns its input
        "linspace",  # it takes no tensor
        "special.bessel_y0",  # half of its samples' values are outside its domain
        "fft.ifft",  # its result is a conjugate view
    ],
)
def test_a_healthy_op_passes(run, name):
    report = run(Model(source="op", name=name))
    assert report.passed, report


def test_a_backward_formula_that_refuses_the_dtype_is_missing(run):
    report = run(Model(source="op", name="special.i1"), dtype="bfloat16")
    assert (report.verdict, report.row.cause) == ("crash", "unsupported_op"), report


def test_an_unknown_op_gets_the_nearest_name(run):
    report = run(Model(source="op", name="nn.functional.geul"))
    assert report.verdict == "error" and "'nn.functional.gelu'?" in report.row.summary


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_layers_pass(run, dtype):
    report = run("layers", dtype=dtype)
    assert report.verdict == "round_off", report


def job_of(*words, file=None):
    return checked(rehearse(Plan.of(words, file=file).config))


def test_variables_stay_text_and_options_keep_their_types(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "env: {A: 010, B: true, C: none}\ncompile:\n  options: {x.y: 2, z: false}\n"
    )
    typed = job_of("env.A=010", "env.B=true", "env.C=none", "env.D=null", "compile.options={z:false}")
    saved = job_of(file=tmp_path / "job.yaml")
    assert typed.env == saved.env == {"A": "010", "B": "true", "C": "none"}
    assert (saved.compile.options, typed.compile.options) == ({"x.y": 2, "z": False}, {"z": False})


def test_a_variable_is_set_before_torch_is_imported_and_on_its_own_side_alone(run):
    report = run("mnist_mlp", env={"ATEN_CPU_CAPABILITY": "default"}, backward=False)
    assert '"cpu_capability": "DEFAULT"' in report.row.candidate_environment
    assert "DEFAULT" not in report.row.reference_environment


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["env.A-B=1"], "a variable's name"),
        (["compile.mode=default", "compile.options.x=1"], "not both"),
        (["input_scale=0"], "above 0"),
        (["input_layout=transpose"], "Did you mean transposed"),
        (["input_layout=slice@1"], "Did you mean sliced"),
        (["gradient_layout=expand"], "Did you mean expanded"),
    ],
)
def test_bad_values_are_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        job_of(*words)
