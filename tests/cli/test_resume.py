"""A job is run again if, and only if, a file that its real workers imported has changed."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from sweeps import Sweep

from parity_runner.cli import imported_files
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.launch.imported import Imported, gathering_imports
from parity_runner.worker.protocol.schema import Job, Model, Reference

NET = """
import ctypes, importlib.util, os, pathlib, sys, tempfile
import torch

HERE = pathlib.Path(__file__).parent
{at_import}

def by_path(path):
    spec = importlib.util.spec_from_file_location("unlisted", str(path))
    spec.loader.exec_module(importlib.util.module_from_spec(spec))

def forward(x):
    {in_forward}
    return x.tanh()

def build():
    return forward

def inputs():
    return torch.randn(4, 8)
"""
NINJA = """
rule compile
  command = cc -MMD -MF $out.d -fPIC -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = cc -shared $in -o $out -Wl,--no-as-needed -L{home} -lhelper -Wl,-rpath,{home}
build kernel.o: compile {home}/kernel.c
build kernel.so: link kernel.o
"""


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)


def net(home, at_import="", in_forward="", name="net.py"):
    write(home, {name: NET.format(at_import=at_import, in_forward=in_forward)})
    return Model(source="file", path=str(home / name))


def ran(home, model, verdict="round_off", **keys):
    """Returns a function that says whether the job would now be skipped."""
    with gathering_imports() as imported:
        (run,) = run_job(checked(Job(model=model, **keys)), home / "out").runs.to_pylist()
    assert run["verdict"] == verdict, run["summary"]
    imported_files.store(imported.stamps(), home / "out", run["run_id"])
    return lambda: imported_files.are_unchanged(imported_files.stored(home / "out", run["run_id"]))


def assert_each_counts(home, names, is_skipped):
    for name in names:
        assert is_skipped(), name
        before = (home / name).read_bytes()
        (home / name).write_bytes(before + b"\n")
        assert not is_skipped(), name
        (home / name).write_bytes(before)  # with another time, as after a checkout
    assert is_skipped()


def test_every_way_to_import_counts_and_no_other_file(tmp_path):
    names = ["ops/act.py", "lazy.py", "odd/by_path.py", "far/on_path.py", "far/backend.py", "plain/theirs.py"]
    write(tmp_path, dict.fromkeys([*names, "unused.py", "ops/unused.py"], "") | {"broken.py": "1 / 0"})
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        archive.writestr("zipped.py", "")
    at_import = (
        "sys.path.append(str(HERE / 'packed.zip'))\nimport ops.act, on_path, zipped\n"
        "try: import broken\nexcept ZeroDivisionError: pass"
    )
    model = net(tmp_path, at_import, "import lazy; by_path(HERE / 'odd/by_path.py')")
    reference = Reference(model=net(tmp_path, "import theirs", name="plain/net.py"))
    env = {"PYTHONPATH": str(tmp_path / "far")}
    is_skipped = ran(tmp_path, model, reference=reference, env=env, imports=["backend"])
    write(tmp_path, dict.fromkeys(["unused.py", "ops/unused.py", "new.py"], "# changed"))
    assert_each_counts(tmp_path, [*names, "broken.py", "packed.zip"], is_skipped)
    (tmp_path / "lazy.py").unlink()
    assert not is_skipped()


def test_an_installed_file_counts(tmp_path):
    write(tmp_path, {"site-packages/library.py": "SCALE = 1"})
    is_skipped = ran(tmp_path, net(tmp_path, "sys.path.append(str(HERE / 'site-packages')); import library"))
    assert is_skipped()
    write(tmp_path, {"site-packages/library.py": "SCALE = 2"})
    assert not is_skipped()


@pytest.mark.parametrize("name", ["fast.py", "fast/__init__.py", "far_away.py"])
def test_a_new_module_counts_where_one_was_looked_for(tmp_path, name):
    write(tmp_path, {"far/far_away.py": ""})
    code = "sys.path.append(str(HERE / 'far')); import far_away\ntry: import fast\nexcept ImportError: pass"
    is_skipped = ran(tmp_path, net(tmp_path, code))
    assert is_skipped()
    write(tmp_path, {name: ""})
    assert not is_skipped()


def test_a_compiled_kernel_counts_with_its_sources_and_the_libraries_that_it_links(tmp_path):
    ninja = shutil.which("ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if not (ninja and shutil.which("cc") and sys.platform == "linux"):
        pytest.skip("needs ninja and a C compiler, on Linux")
    sources = {"kernel.c": '#include "kernel.h"\n', "kernel.h": "int scale = 1;\n", "helper.c": "int one;\n"}
    write(tmp_path, {**sources, "build/build.ninja": NINJA.format(home=tmp_path)})
    subprocess.run(["cc", "-shared", "-fPIC", "helper.c", "-o", "libhelper.so"], cwd=tmp_path, check=True)
    subprocess.run([ninja], cwd=tmp_path / "build", check=True)
    is_skipped = ran(tmp_path, net(tmp_path, "torch.ops.load_library(str(HERE / 'build/kernel.so'))"))
    assert_each_counts(tmp_path, ["build/kernel.so", "libhelper.so", "kernel.c", "kernel.h"], is_skipped)


def test_the_import_that_kills_a_worker_counts(tmp_path):
    write(tmp_path, {"fatal.py": "import os; os.kill(os.getpid(), 9)"})
    model = net(tmp_path, in_forward="if x.dtype == torch.float32: import fatal")
    assert_each_counts(tmp_path, ["fatal.py"], ran(tmp_path, model, "crash"))


def test_a_file_that_is_edited_while_the_job_runs_has_changed(tmp_path):
    write(tmp_path, {"act.py": ""})
    assert not ran(tmp_path, net(tmp_path, "import act", "(HERE / 'act.py').write_text('# edited')"))()


def test_code_that_comes_and_goes_with_the_job_is_no_change(tmp_path):
    code = "with tempfile.NamedTemporaryFile(suffix='.py') as file: by_path(file.name)"
    assert ran(tmp_path, net(tmp_path, in_forward=code))()


def test_what_only_another_python_imports_counts(tmp_path, old_python):
    write(tmp_path, {"old.py": ""})
    model = net(tmp_path, "if sys.version_info < (3, 8): import old")
    assert_each_counts(tmp_path, ["old.py"], ran(tmp_path, model, python=old_python))


@pytest.mark.parametrize("text", [None, "", '["/a.py", "gone", false]\n["/b'])
def test_one_worker_without_a_whole_log_leaves_the_job_without_a_list(tmp_path, text):
    write(tmp_path, {"whole": '["/a.py", "gone", false]\n'} | ({} if text is None else {"torn": text}))
    imported = Imported()
    for name, stamps in (("whole", [("/a.py", "gone")]), ("torn", None)):
        imported.expect(tmp_path / name)
        imported.read(tmp_path / name)
        assert imported.stamps() == stamps


@pytest.mark.slow
def test_a_resume_skips_only_the_jobs_that_are_known_to_be_unchanged(tmp_path):
    write(tmp_path, {f"ops/{name}.py": "def act(x): return x.tanh()" for name in "abcd"})
    own = "def build(op): return importlib.import_module('ops.' + op).act"
    write(tmp_path, {"net.py": f"import importlib, torch\n{own}\ndef inputs(): return torch.randn(4, 8)"})
    first = Sweep(tmp_path, "model.args.op=a,b,c,d").finished()
    write(tmp_path, {"ops/b.py": "def act(x): return x.tanh() * (2 if x.element_size() == 4 else 1)"})
    shutil.rmtree(first.folder / "2/imported")  # as an earlier release left it
    (damaged,) = (first.folder / "3/imported").iterdir()
    damaged.write_bytes(damaged.read_bytes()[:100])

    second = Sweep(tmp_path, "model.args.op=a,b,c,d", "resume=out", out="second").finished()
    assert second.column("verdict") == ["round_off", "mismatch", "round_off", "round_off"]
    assert "Skipped 1 of 4 jobs" in second.output
    third = Sweep(tmp_path, "model.args.op=d,c,b,a", "resume=second", out="third").finished()
    assert third.column("run_id") == second.column("run_id")[::-1]
